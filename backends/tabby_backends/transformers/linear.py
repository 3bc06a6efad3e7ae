"""Replaces a model's linear layers with ones whose weights are laid out once for the CPU's kernels.

torch's own linear layer repeats that work at every call. A few architectures read a layer's `weight` directly, so each
class here unpacks it on demand.
"""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

FLOAT16_MAX = torch.finfo(torch.float16).max

# The layers of each group usually get the same input, and one wide product is faster than several narrow ones.
FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


class HalfLinear(nn.Module):
    """A linear layer that stores float16 and computes in float32, because reading weights limits decoding speed."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.bias = bias
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
        self._multiply = torch.ops.quantized.linear_dynamic_fp16.op  # `.op` skips torch's check for tracing objects.

    @cached_property
    def weight(self) -> Any:
        return torch.ops.quantized.linear_unpack_fp16(self._packed)[0]

    def forward(self, hidden: Tensor) -> Any:
        return self._multiply(hidden, self._packed)

    __call__ = forward  # The layer has no hooks, and looking for them takes as long as a small product.


class BlockedLinear(nn.Module):
    """A linear layer that keeps its dtype, and stores its weight in oneDNN's blocked layout."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.bias = bias
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight, 8)  # 8 is a hint at the batch size.
        self._multiply = torch.ops.mkldnn._linear_pointwise.default

    @cached_property
    def weight(self) -> Any:
        return self._packed.to_dense()

    def forward(self, hidden: Tensor) -> Any:
        return self._multiply(hidden, self._packed, self.bias, "none", [], "")  # No activation is fused in.

    __call__ = forward


class SharedProduct:
    """Multiplies an input by several stacked matrices at once, and keeps each part until it is asked for."""

    def __init__(self, stacked: HalfLinear | BlockedLinear, widths: list[int]) -> None:
        self.stacked = stacked
        self.widths = widths
        self._input: Tensor | None = None
        self._parts: dict[int, Tensor] = {}

    def take(self, index: int, hidden: Tensor) -> Tensor:
        """Return one matrix's part of the product, which is computed anew unless it is waiting for this very input."""
        if hidden is not self._input or index not in self._parts:
            self._input = hidden
            self._parts = dict(enumerate(self.stacked(hidden).split_with_sizes(self.widths, -1)))
        part = self._parts.pop(index)
        if not self._parts:
            self._input = None
        return part.contiguous()


class FusedLinear(nn.Module):
    """A linear layer whose output is one part of a `SharedProduct`."""

    def __init__(self, product: SharedProduct, index: int, bias: Tensor | None) -> None:
        super().__init__()
        self.bias = bias
        self.product = product
        self._index = index

    @cached_property
    def weight(self) -> Any:
        return self.product.stacked.weight.split(self.product.widths)[self._index]

    def forward(self, hidden: Tensor) -> Tensor:
        return self.product.take(self._index, hidden)

    __call__ = forward


def tune_for_cpu(model: Any, *, may_widen: bool) -> None:
    """Put the weights into the fastest form that keeps their precision. `may_widen` allows float32 arithmetic."""
    if not torch.backends.mkldnn.is_available() or torch.backends.quantized.engine not in {"x86", "fbgemm"}:  # type: ignore[no-untyped-call]
        return
    if _cpu_computes_in(model.dtype):
        _replace_linear_layers(model, BlockedLinear)
    elif may_widen and _is_dense(model):
        _replace_linear_layers(model, HalfLinear)
        model.float()  # The other layers must match the float32 in which `HalfLinear` computes.


def _cpu_computes_in(dtype: torch.dtype) -> bool:
    features = ("amx_bf16", "avx512_bf16") if dtype == torch.bfloat16 else ("amx_fp16",)
    return dtype == torch.float32 or any(map(torch.cpu.get_capabilities().get, features))


def _is_dense(model: Any) -> bool:
    """Return False for stacked experts and quantised weights, whose memory would multiply in float32."""
    # Stacked experts have three axes. So do small convolutions, which is why a tenth is let through.
    stacked = sum(parameter.numel() for parameter in model.parameters() if parameter.ndim > 2)
    return not getattr(model, "is_quantized", False) and stacked < 0.1 * model.num_parameters()


def _replace_linear_layers(model: nn.Module, kind: type[HalfLinear | BlockedLinear]) -> None:
    """Replace the layers a few at a time, so that the model is never in memory twice."""
    for parent in [module for module in model.modules() if type(module) is not nn.Linear]:
        for names in FUSED:
            if _can_fuse(parent, names):
                _pack(parent, names, kind)
        for name in [name for name, child in parent.named_children() if type(child) is nn.Linear]:
            _pack(parent, (name,), kind)


def _can_fuse(parent: nn.Module, names: tuple[str, ...]) -> bool:
    layers: list[Any] = [getattr(parent, name, None) for name in names]
    is_plain = all(type(layer) is nn.Linear for layer in layers)
    return is_plain and len({(layer.in_features, layer.bias is None) for layer in layers}) == 1


def _pack(parent: nn.Module, names: tuple[str, ...], kind: type[HalfLinear | BlockedLinear]) -> None:
    """Replace these layers of `parent` with one of this kind, or with views of one if there are several."""
    layers: list[Any] = [parent.get_submodule(name) for name in names]
    dtype = torch.float32 if kind is HalfLinear else layers[0].weight.dtype
    weight = torch.cat([layer.weight for layer in layers]).to(dtype)
    if kind is HalfLinear and max(map(abs, weight.aminmax())) > FLOAT16_MAX:
        return  # A bfloat16 weight can be too large for float16, and the layers then stay as they are.
    biases = [layer.bias.detach().to(dtype) for layer in layers if layer.bias is not None]
    packed = kind(weight, torch.cat(biases) if biases else None)
    if len(names) == 1:
        setattr(parent, names[0], packed)
        return
    product = SharedProduct(packed, [layer.out_features for layer in layers])
    for index, name in enumerate(names):
        setattr(parent, name, FusedLinear(product, index, biases[index] if biases else None))
