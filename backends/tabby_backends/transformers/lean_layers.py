"""Replaces Llama's decoder layer with one that computes the same result in half as many torch operations.

When a CPU decodes one stream, starting each small operation costs about as much as the matrix products do. Other
architectures keep their own layers, because they can differ from Llama in ways that a short probe does not show.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from tabby_backends.transformers.attention import PackedPass
from tabby_backends.transformers.linear import FusedLinear


class LeanLayer(nn.Module):
    """Stands in for one `LlamaDecoderLayer`, and uses its weights."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        self._width = attention.head_dim
        self._scale = attention.scaling
        # These are the numbers of query, key and value heads, all of which `product.stacked` computes in one product.
        self._heads = [width // self._width for width in attention.q_proj.product.widths]
        # RoPE swaps a head's halves and negates the first. `forward` does that with a roll and these signs.
        self._signs = layer.input_layernorm.weight.new_tensor([-1, 1]).repeat_interleave(self._width // 2)
        norms = (layer.input_layernorm, layer.post_attention_layernorm)
        # These are kept in tuples, because a module is slow to look up its own submodules and parameters.
        self._norms = tuple((norm.weight.shape, norm.weight.detach(), norm.variance_epsilon) for norm in norms)
        self._steps = (
            attention.q_proj.product.stacked,
            attention.o_proj,
            mlp.gate_proj.product.stacked,
            mlp.act_fn.forward,
            mlp.down_proj,
        )

    def forward(
        self, hidden: Tensor, *, position_embeddings: tuple[Tensor, Tensor], packed_pass: PackedPass, **_: Any
    ) -> Tensor:
        """Compute attention and then the MLP, each added to its input. `hidden` is [1, tokens, width]."""
        project_in, project_out, widen, activate, narrow = self._steps
        cos, sin = position_embeddings
        attention_norm, mlp_norm = self._norms
        _query_heads, _key_heads, value_heads = self._heads
        length = hidden.shape[1]

        projected = project_in(torch.rms_norm(hidden, *attention_norm))
        heads = projected.view(1, length, -1, self._width).transpose(1, 2)
        # RoPE rotates all heads in one operation. The values must not be rotated, so they come from `heads`.
        rotated = torch.addcmul(heads * cos, heads.roll(self._width // 2, -1), sin * self._signs)
        query, key, _rotated_value = rotated.split_with_sizes(self._heads, 1)
        value = heads[:, -value_heads:]
        attended = packed_pass.attend(query, key, value, self._scale)
        hidden = project_out(attended.reshape(1, length, -1)).add_(hidden)

        gate, up = widen(torch.rms_norm(hidden, *mlp_norm)).chunk(2, -1)
        result: Tensor = narrow(activate(gate).mul_(up)).add_(hidden)
        return result

    __call__ = forward  # This skips `nn.Module`'s search for hooks.


def use_lean_layers(model: Any) -> None:
    """Replace the Llama layers that `tune_for_cpu` has fused. The model can then run only on `PackedRunner`."""
    for layers in [module for module in model.modules() if isinstance(module, nn.ModuleList)]:
        for index, layer in enumerate(layers):
            if type(layer) is LlamaDecoderLayer and _is_fused(layer):
                layers[index] = LeanLayer(layer)


def _is_fused(layer: Any) -> bool:
    return isinstance(layer.self_attn.q_proj, FusedLinear) and isinstance(layer.mlp.gate_proj, FusedLinear)
