"""Finds out which shortcuts are safe for a model.

An unsafe shortcut gives wrong logits and no error, so each probe runs a few tokens both ways and compares the logits.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache, DynamicLayer

from tabby_backends.transformers.interleaved import InterleavedRunner
from tabby_backends.transformers.packed import PackedRunner
from tabby_backends.transformers.runner import LOGIT_ROWS
from tabby_core.stepping.runner import Feed, Logits, Runner
from tabby_core.stepping.settings import Sizes

logger = logging.getLogger(__name__)

SIZES = Sizes(context=8, cache=16, chunk=8, batch=2)

# These kinds of RoPE choose their frequencies by the longest sequence in a pass, which a short probe cannot show.
LENGTH_DEPENDENT_ROPE = {"dynamic", "longrope"}

# A recurrent layer keeps a copy of its whole state for each drafted token, so its drafts are shorter.
RECURRENT_LOGIT_ROWS = 8


def can_pack(model: Any) -> bool:
    """Return whether `PackedRunner` gives this model's own logits."""
    if not model.is_backend_compatible() or _has_length_dependent_rope(model):
        return False  # Its attention function cannot be replaced, or the probe would miss the difference.
    if any(type(layer) is not DynamicLayer for layer in DynamicCache(config=model.config).layers):
        return False  # It has a sliding window or a recurrent state.
    expected = _probe(InterleavedRunner(model, SIZES))
    try:
        with own_attention_restored(model):
            return agree(model, _probe(PackedRunner(model, SIZES)), expected)
    except Exception as error:
        logger.debug("Packed attention does not suit this model: %r", error)
        return False


def forgets_between_chunks(model: Any) -> bool:
    """Return whether the model loses its state when it is given several tokens at once, as Mamba's layers do."""
    one_by_one = _probe(InterleavedRunner(model, SIZES, token_by_token=True))
    return not agree(model, _probe(InterleavedRunner(model, SIZES)), one_by_one)


def interleaved_logit_rows(model: Any) -> int:
    """Return `max_logit_rows` for an `InterleavedRunner`. It is 1 unless the model's cache can take a draft back."""
    if _has_length_dependent_rope(model):  # A draft would lengthen the pass, and so change the logits before it.
        return 1
    runner = InterleavedRunner(model, SIZES)
    tokens = _tokens(runner)
    try:
        runner.forward([Feed(slot, 0, tokens[:3], wants_logits=False) for slot in (0, 1)])
        # Slot 0 reads the next three tokens one by one.
        expected = [runner.forward([Feed(0, index, [tokens[index]], wants_logits=True)])[0] for index in (3, 4, 5)]
        # Slot 1 reads two of them and two wrong ones in one pass, takes the wrong ones back, and reads the third.
        right, wrong = tokens[3:5], tokens[6:]
        draft_rows = runner.forward([Feed(1, 3, right + wrong, wants_logits=True, logit_rows=4)])
        runner.truncate(1, 5)
        actual = [*draft_rows[: len(right)], *runner.forward([Feed(1, 5, tokens[5:6], wants_logits=True)])]
        cache = runner.slots[1]
        if not cache.is_croppable or not all(agree(model, *rows) for rows in zip(actual, expected, strict=True)):
            return 1
    except Exception as error:
        logger.debug("This model's cache cannot take a draft back: %r", error)
        return 1
    is_recurrent = any(any(getattr(layer, "is_recurrent_states_initialized", {}).values()) for layer in cache.layers)
    return RECURRENT_LOGIT_ROWS if is_recurrent else LOGIT_ROWS


def can_save_interleaved(model: Any) -> bool:
    """Return whether a slot of an `InterleavedRunner` gives the same logits after it is saved and restored."""
    runner = InterleavedRunner(model, SIZES)
    tokens = _tokens(runner)
    try:
        runner.forward([Feed(0, 0, tokens[:7], wants_logits=False)])
        runner.restore(1, runner.save(0))
        expected, actual = runner.forward([Feed(slot, 7, tokens[7:], wants_logits=True) for slot in (0, 1)])
    except Exception as error:
        logger.debug("This model's cache cannot be saved: %r", error)
        return False
    return agree(model, actual, expected)


@contextmanager
def own_attention_restored(model: Any) -> Iterator[None]:
    """Give the model its own attention function back after a `PackedRunner` has been tried on it."""
    config = model.config.get_text_config()
    own_attention = config._attn_implementation
    try:
        yield
    finally:
        config._attn_implementation = own_attention


def _has_length_dependent_rope(model: Any) -> bool:
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    ropes = [rope, *(nested for nested in rope.values() if isinstance(nested, dict))]
    return any(entry.get("rope_type") in LENGTH_DEPENDENT_ROPE for entry in ropes)


def _probe(runner: Runner) -> Logits:
    """Start two sequences of unequal length, continue both, and return their logits."""
    tokens = _tokens(runner)
    runner.forward([Feed(0, 0, tokens[:2], wants_logits=False), Feed(1, 0, tokens[2:5], wants_logits=False)])
    rows = runner.forward([Feed(0, 2, tokens[5:6], wants_logits=True), Feed(1, 3, tokens[6:], wants_logits=True)])
    return np.stack(rows)


def _tokens(runner: Runner) -> list[int]:
    """Return eight arbitrary ids from across the vocabulary."""
    return [runner.vocab_size * step // 11 for step in range(1, 9)]


def agree(model: Any, actual: Logits, expected: Logits) -> bool:
    """Return whether two rows of logits differ by no more than the rounding of the model's dtype explains."""
    tolerance = 1e-3 if model.dtype == torch.float32 else 5e-2
    return bool(np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected))
