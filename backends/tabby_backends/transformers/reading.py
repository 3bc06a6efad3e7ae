"""Reads a model's config and weights onto a device.

No code from the folder ever runs: the architecture must be one that transformers has, and the weights safetensors.
"""

import json
from importlib.util import find_spec
from itertools import chain
from typing import Any

import torch
import transformers

from tabby_backends.transformers.errors import first_line
from tabby_core.api import ModelSource, SetupError
from tabby_core.stepping.machine import cpu_quota


def set_threads(threads: int | None) -> None:
    if threads:
        torch.set_num_threads(threads)
    elif quota := cpu_quota():  # torch counts the host's cores, and does not see a container's quota.
        torch.set_num_threads(min(quota, torch.get_num_threads()))


def choose_device(name: str) -> torch.device:
    if name == "auto" and torch.cuda.is_available():
        name = "cuda"
    elif name == "auto":
        name = "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name.lower()).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise SetupError(f"device {name!r} cannot be used: {first_line(error)}") from error


def read_config(source: ModelSource) -> Any:
    """Return transformers' config for a model, or raise `ValueError` if loading it would run the model's own code."""
    _check_weight_files(source)
    model_type = str(source.config.get("model_type"))
    if model_type not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"transformers {transformers.__version__} has no architecture {model_type!r}, "
            "and a model's own code is never run: upgrade transformers, or use another backend"
        )
    config = transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
    # These two keys are cleared because they can name a hub repository, whose code transformers would import.
    config._attn_implementation = config._experts_implementation = None
    return config


def read_weights(
    auto: Any, source: ModelSource, config: Any, dtype: str, device: torch.device, *, unused: tuple[str, ...] = ()
) -> Any:
    """Return the model that the class `auto` makes. It may lack the tensors whose names begin with one of `unused`."""
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    model, report = auto.from_pretrained(
        source.folder,
        config=config,
        dtype=dtype,
        # A device map sends each tensor straight to the device. Without one, the whole model passes through RAM.
        device_map=device if find_spec("accelerate") else None,
        trust_remote_code=False,
        # On a GPU, transformers would otherwise download code from the hub and run it, and fail without a network.
        use_kernels=False,
        use_safetensors=True,
        local_files_only=True,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    # transformers fills such tensors with random numbers, and the model would then give nonsense.
    mismatched = {name for name, *_ in report["mismatched_keys"]}
    if unfit := sorted(name for name in mismatched.union(report["missing_keys"]) if not name.startswith(unused)):
        raise ValueError(
            f"{len(unfit)} tensors are missing or not of the config's shape, such as {unfit[0]}; "
            "check the model's files and its `task`"
        )
    if model.device != device:
        model.to(device)
    return model.eval().requires_grad_(False)


def _check_weight_files(source: ModelSource) -> None:
    """Refuse other formats named in an index or in the config, which `use_safetensors` does not rule out."""
    indexes = [json.loads(index.read_bytes()) for index in source.folder.glob("*.safetensors.index.json")]
    shards = chain.from_iterable(index["weight_map"].values() for index in indexes)
    for name in {*shards, source.config.get("transformers_weights") or "model.safetensors"}:
        if not name.endswith((".safetensors", ".safetensors.index.json")):
            raise ValueError(f"it keeps weights in {name}, and only safetensors are read")
