"""Applies the adapters that `mlx_lm.lora` trains.

They are not merged into the weights, because rounding a merged layer to 4 bits again would lose a small change. Each
adapter wraps the layers that it changes, so the changes of several add up.
"""

from collections.abc import Sequence
from pathlib import Path
from textwrap import shorten
from typing import Any, Literal

import msgspec
from mlx.utils import tree_unflatten

from tabby_backends.mlx.library import mx, utils
from tabby_core.api import Adapter, SetupError

CONFIG, WEIGHTS = "adapter_config.json", "adapters.safetensors"


class _LoraParameters(msgspec.Struct):
    rank: int
    scale: float
    dropout: float


class _Config(msgspec.Struct):
    """The keys that mlx-lm reads from the config, without checking them."""

    fine_tune_type: Literal["lora", "dora", "full"] = "lora"
    num_layers: int | None = None
    lora_parameters: _LoraParameters | None = None

    def __post_init__(self) -> None:
        if self.fine_tune_type != "full" and None in (self.num_layers, self.lora_parameters):
            raise ValueError("it needs num_layers and lora_parameters")


def files_of(adapter: Adapter) -> list[Path]:
    return [adapter.path / CONFIG, adapter.path / WEIGHTS]


def apply_adapters(model: Any, adapters: Sequence[Adapter]) -> None:
    """Change the model in place, or raise `SetupError`."""
    plain = dict(model.named_modules())
    adapted: dict[str, Any] = {}
    for adapter in adapters:
        try:
            _check(adapter, is_alone=len(adapters) == 1)
            layers = _read_layers(model, adapter, plain)
        except Exception as error:  # MLX and mlx-lm have no exception of their own for a bad file.
            problem = shorten(str(error), 300)
            raise SetupError(f"cannot apply the LoRA adapter '{adapter.name}' ({adapter.path}): {problem}") from error
        for name, layer in layers.items():
            layer.scale *= adapter.scaling
            if name in adapted:  # Wrap the earlier adapter's layer, in place of the plain one.
                inner = next(key for key, child in layer.items() if child is plain[name])
                layer[inner] = adapted[name]
            adapted[name] = layer
    if adapted:
        model.update_modules(tree_unflatten(list(adapted.items())))
    model.eval()  # New layers are made for training, with dropout.


def _check(adapter: Adapter, *, is_alone: bool) -> None:
    if (adapter.path / "adapter_model.safetensors").is_file() and not (adapter.path / WEIGHTS).is_file():
        raise ValueError("it is in peft's format, and the mlx backend takes MLX's: set backend to transformers")
    if not all(file.is_file() for file in files_of(adapter)):
        raise ValueError(f"the mlx backend needs a folder with {CONFIG} and {WEIGHTS}")
    try:
        kind = msgspec.json.decode((adapter.path / CONFIG).read_bytes(), type=_Config).fine_tune_type
    except msgspec.DecodeError as error:
        raise ValueError(f"its {CONFIG} is not valid: {error}") from error
    if kind != "lora" and not (is_alone and adapter.scaling == 1):
        raise ValueError(f"its fine_tune_type is {kind}, so it can be neither scaled nor combined with another adapter")


def _read_layers(model: Any, adapter: Adapter, plain: dict[str, Any]) -> dict[str, Any]:
    """Return an adapter's layers by name, each as a wrapper around its `plain` layer. A full fine-tune has none."""
    tensors = mx.load(str(adapter.path / WEIGHTS)).keys()
    if not tensors:
        raise ValueError(f"its {WEIGHTS} has no tensors")
    utils.load_adapters(model, adapter.path)  # This checks the tensors, and puts the wrappers into the model.
    wrappers = {name: module for name, module in model.named_modules() if "lora_a" in module}
    if wrappers:  # They are taken out again, so that the next adapter finds plain layers.
        model.update_modules(tree_unflatten([(name, plain[name]) for name in wrappers]))
    trained = {tensor.rpartition(".")[0] for tensor in tensors} & wrappers.keys()
    needed = {f"{name}.{half}" for name in trained for half in ("lora_a", "lora_b")}
    if missing := needed - tensors:
        raise ValueError(f"it lacks the tensor {min(missing)}")
    return {name: wrappers[name] for name in trained}
