"""Runs an encoder on inputs that lie end to end in one row, so that inputs of unequal lengths need no padding.

That is correct only if tokens affect each other through plain two-way attention alone. Other architectures are padded,
because they can differ from BERT in ways that a short probe does not show, such as a window that only long inputs fill.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from tabby_backends.common.embedding.inputs import Item

ATTENTION = "tabby_packed_encoder"
MODEL_TYPES = ("bert", "distilbert", "roberta", "xlm-roberta")


def start_packing(model: Any) -> bool:
    """Return whether a bare encoder can take packed inputs. If so, it runs only through `run_packed` from now on."""
    can_pack = model.config.model_type in MODEL_TYPES and not getattr(model.config, "is_decoder", False)
    if can_pack:
        model.config._attn_implementation = ATTENTION
    return can_pack


def run_packed(model: Any, items: Sequence[Item]) -> Sequence[Tensor]:
    """Return the vectors of each item's tokens, of shape [1, length, width]."""
    lengths = [len(item.ids) for item in items]
    ids = torch.tensor([list(chain.from_iterable(item.ids for item in items))])
    positions = torch.cat([_positions(model.embeddings, part) for part in ids.split_with_sizes(lengths, 1)], 1)
    tokens: Tensor = model(input_ids=ids, position_ids=positions, input_lengths=lengths).last_hidden_state
    return tokens.split_with_sizes(lengths, 1)


def _positions(embeddings: Any, ids: Tensor) -> Any:
    """BERT numbers an input's tokens from zero. RoBERTa has a rule of its own, which skips padding tokens."""
    if hasattr(embeddings, "create_position_ids_from_input_ids"):
        return embeddings.create_position_ids_from_input_ids(ids, embeddings.padding_idx)
    return torch.arange(ids.shape[1])[None]


def _attend(
    _module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: None, *, input_lengths: list[int], **options: Any
) -> tuple[Tensor, None]:
    """Attend within each input. The signature is the one that transformers gives its attention functions."""
    queries, keys, values = (states.split_with_sizes(input_lengths, 2) for states in (query, key, value))
    inputs = zip(queries, keys, values, strict=True)
    attended = [scaled_dot_product_attention(*states, scale=options["scaling"]).transpose(1, 2) for states in inputs]
    return torch.cat(attended, 1), None


AttentionInterface.register(ATTENTION, _attend)
