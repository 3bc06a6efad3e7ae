"""Imports MLX and mlx-lm for the other modules."""

import resource
from unittest.mock import patch

import mlx.core as mx

# On import, mlx-lm sets the limit of open files to 2,048 for good, and fails where that is not allowed. With
# `isolate: false`, that would limit the server's connections.
with patch.object(resource, "setrlimit"):
    import mlx_lm
    from mlx_lm import utils
    from mlx_lm.models import cache

__all__ = ["VERSIONS", "cache", "describe_device", "device_name", "mx", "utils"]

VERSIONS = f"mlx {mx.__version__} with mlx-lm {mlx_lm.__version__}"

# On a CPU, MLX would run a C++ compiler to fuse small operations, which take next to none of the time there.
if mx.default_device() == mx.cpu:
    mx.disable_compile()


def device_name() -> str:
    if mx.default_device() == mx.cpu:
        return "cpu"
    return "metal" if mx.metal.is_available() else "cuda"


def describe_device() -> str:
    """Compute something, since a broken installation can still be imported, and return a line for `doctor`."""
    mx.eval(mx.ones((2, 2)) @ mx.ones((2, 2)))
    kind = "the CPU" if device_name() == "cpu" else "the GPU"
    return f"{VERSIONS} will use {kind}, {mx.device_info()['device_name']}"
