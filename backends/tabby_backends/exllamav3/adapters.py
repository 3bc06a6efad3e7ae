"""Applies LoRA adapters with the library's own loader, and makes sure that they take effect.

That loader skips what it cannot use, and only the plain forward pass of a linear layer adds an adapter. The fused
kernels that decode several layers at once ignore it. So they are switched off where an adapter applies, and a trial
then checks that every adapted layer runs in every kind of pass.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

from exllamav3.model.lora import LoRA
from exllamav3.modules import MLP, Attention, GatedMLP, SlidingAttention
from safetensors import safe_open

from tabby_backends.common.adapters import WEIGHTS, refusal
from tabby_core.api import Adapter, SetupError

# The library would wrongly apply an adapter whose config sets one of these.
UNSUPPORTED_KEYS = ("use_dora", "rank_pattern", "alpha_pattern", "modules_to_save", "fan_in_fan_out", "lora_bias")


class _NoFusedAttention(dict[int, bool]):
    """Stands in for a layer's table of fused kernels. False is the library's mark for one that cannot be built."""

    def get(self, key: int, default: object = None) -> bool:
        return False


def apply_adapters(model: Any, adapters: Sequence[Adapter], run_passes: Callable[[], None]) -> None:
    """Add the adapters to a loaded model. `run_passes` must run prompts and decoding passes through it."""
    layers: dict[str, Any] = {}
    for adapter in adapters:
        layers |= _load(model, adapter)
    for module in model:
        may_be_fused = isinstance(module, Attention | SlidingAttention | GatedMLP | MLP)
        if may_be_fused and any(submodule.key in layers for submodule in module):
            _unfuse(module)
    if bypassed := _bypassed_layers(model, layers, run_passes):
        raise SetupError(
            f"exllamav3 computes {min(bypassed)} in a way that ignores LoRA adapters. Merge the adapter into the model."
        )


def _load(model: Any, adapter: Adapter) -> dict[str, Any]:
    """Load one adapter, and return the linear layers that it changes, by their names."""
    lora = LoRA.from_directory(model, str(adapter.path), adapter.scaling)
    layers: dict[str, Any] = lora.target_modules
    with safe_open(adapter.path / WEIGHTS, "pt") as file:
        names = sorted(file.keys())
        shapes = {name: file.get_slice(name).get_shape() for name in names}
    names_by_layer = {key: [name for name in names if f".{key}.lora_" in f".{name}"] for key in layers}
    unused = set(names).difference(*names_by_layer.values())
    if unused or not names:
        raise refusal(adapter, f"the model has no linear layer for its tensor {min(unused, default='(it has none)')}")
    for key, layer in layers.items():
        # The shapes are the file's, because the library pads the tensors of a smaller model with zeros until they fit.
        given = [shapes[name] for name in names_by_layer[key]]  # lora_A and then lora_B
        rank = given[0][0]
        if given != [[rank, layer.in_features_unpadded], [layer.out_features_unpadded, rank]]:
            raise refusal(adapter, f"its tensors for {key} do not fit, so it was trained for another model")
    return layers


def _unfuse(module: Any) -> None:
    """Remove the fused kernels: `multi_*` for several projections, and `bc` or `bc_attn` for the whole module."""
    if isinstance(module, Attention | SlidingAttention):
        module.multi_qkv = module.multi_qg = module.multi_kv = None
        module.bc_attn = _NoFusedAttention()
        return
    module.bc = None
    if isinstance(module, GatedMLP):
        module.multi_gu = [None] * len(module.multi_gu)


def _bypassed_layers(model: Any, layers: dict[str, Any], run_passes: Callable[[], None]) -> set[str]:
    """Run the passes, and return the names of the layers whose adapter was left out of one."""
    bypassed: set[str] = set()
    waiting: set[str] = set()  # the layers that have not applied their adapter in this pass
    forward = model.forward

    def watched_forward(*arguments: Any, **options: Any) -> Any:
        waiting.update(layers)
        result = forward(*arguments, **options)
        bypassed.update(waiting)  # A pass that raises does not count, because it never reached its later layers.
        return result

    def watch(key: str, apply: Callable[..., None]) -> Callable[..., None]:
        def watched_apply(*arguments: Any) -> None:
            apply(*arguments)
            waiting.discard(key)

        return watched_apply

    with ExitStack() as patches:
        patches.enter_context(patch.object(model, "forward", watched_forward))
        for key, layer in layers.items():
            patches.enter_context(patch.object(layer, "apply_lora", watch(key, layer.apply_lora)))
        run_passes()
    return bypassed
