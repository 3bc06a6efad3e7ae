"""Computes causal attention for several sequences that lie end to end in one row.

The row is cut into a segment for each sequence, which attends only to the keys and values that its own slot has stored.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import pad, scaled_dot_product_attention

BLOCK = 128  # A cache grows by this many tokens at a time, so that a step seldom has to copy it.

# A model may pass these arguments to its attention function, and they do not change the result.
IGNORABLE_OPTIONS = frozenset({"dropout", "position_ids", "use_cache", "output_router_logits", "output_attentions"})


@dataclass
class LayerCache:
    """One sequence's keys and values in one layer, each [1, heads, room, width]."""

    keys: Tensor
    values: Tensor

    def resized(self, keep: int, needed: int) -> "LayerCache":
        """Return a copy of the first `keep` tokens, with room for `needed` tokens in all."""
        room = (needed + BLOCK - 1) // BLOCK * BLOCK
        padding = (0, 0, 0, room - keep)  # `pad` takes the last axis first, so this pads only the tokens' axis.
        return LayerCache(pad(self.keys[:, :, :keep], padding), pad(self.values[:, :, :keep], padding))


class Segment:
    """One sequence's part of a forward pass."""

    def __init__(self, layers: list[LayerCache], position: int, length: int, device: torch.device) -> None:
        """`layers` is the sequence's cache, which holds `position` tokens. The pass adds `length` more."""
        self.length = length
        self._layers = layers
        self._position = position
        self._is_on_cuda = device.type == "cuda"
        # A single token sees every key, and a sequence's first tokens can use `is_causal`, so neither needs a mask.
        self._mask: Tensor | None = None
        if length > 1 and self._is_on_cuda:  # CUDA's kernels apply this mask without ever building it.
            self._mask = causal_lower_right(length, position + length)
        elif length > 1 and position > 0:
            self._mask = torch.ones(length, position + length, dtype=torch.bool, device=device).tril(position)

    def attend(self, depth: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Add to the cache of layer `depth`. Take [1, heads, length, width], and give [1, length, heads, width]."""
        start, end = self._position, self._position + self.length
        if depth == len(self._layers):
            self._layers.append(LayerCache(key, value).resized(0, end))
        elif self._layers[depth].keys.shape[2] < end:
            self._layers[depth] = self._layers[depth].resized(start, end)
        memory = self._layers[depth]
        memory.keys.narrow(2, start, self.length).copy_(key)
        memory.values.narrow(2, start, self.length).copy_(value)
        keys, values = memory.keys.narrow(2, 0, end), memory.values.narrow(2, 0, end)
        _, heads, _, width = query.shape
        key_heads = key.shape[1]  # These are fewer if the queries share them.
        if self.length == 1:
            # Heads that share keys are treated as positions of one head, so that the keys are read only once.
            grouped = query.reshape(1, key_heads, -1, width)
            return scaled_dot_product_attention(grouped, keys, values, scale=scale).reshape(1, 1, heads, -1)
        if self._is_on_cuda:
            # With `enable_gqa`, CUDA may fall back on a kernel that holds every score, which takes gigabytes. So the
            # heads that share keys become one row of a batch, and each gets a view of those keys.
            grouped = query.reshape(key_heads, -1, self.length, width)
            group_size = grouped.shape[1]
            keys = keys.transpose(0, 1).expand(-1, group_size, -1, -1)
            values = values.transpose(0, 1).expand(-1, group_size, -1, -1)
            attended = scaled_dot_product_attention(grouped, keys, values, self._mask, scale=scale)
            return attended.reshape(1, heads, self.length, -1).transpose(1, 2)
        return scaled_dot_product_attention(
            query, keys, values, self._mask, is_causal=start == 0, scale=scale, enable_gqa=True
        ).transpose(1, 2)


class PackedPass:
    """The segments of one forward pass. The model hands it to each attention layer as a keyword argument."""

    def __init__(self, segments: list[Segment]) -> None:
        self._segments = segments
        self._lengths = [segment.length for segment in segments]
        self._depth = -1  # This counts calls and not layers, because a layer may attend twice.

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Attend in the next layer: cut the row along axis 2, the tokens, and join the segments' results again."""
        self._depth += 1
        if len(self._segments) == 1:
            return self._segments[0].attend(self._depth, query, key, value, scale).contiguous()
        queries, keys, values = (states.split_with_sizes(self._lengths, 2) for states in (query, key, value))
        results = [
            segment.attend(self._depth, queries[index], keys[index], values[index], scale)
            for index, segment in enumerate(self._segments)
        ]
        return torch.cat(results, 1)


def packed_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    packed_pass: PackedPass,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Attend within each segment. The signature is the one that transformers gives its attention functions."""
    unknown = [name for name, option in options.items() if name not in IGNORABLE_OPTIONS and option is not None]
    if unknown or attention_mask is not None:
        raise NotImplementedError(", ".join(unknown) or "attention_mask")  # It would silently be left out.
    return packed_pass.attend(query, key, value, scaling), None
