"""Finds out which shortcuts are safe for a model.

An unsafe shortcut gives wrong logits and no error, so each probe runs a few tokens both ways and compares the logits.
"""

import logging
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache, DynamicLayer

from tabby_backends.transformers.interleaved import InterleavedRunner
from tabby_backends.transformers.packed import PackedRunner
from tabby_core.stepping.runner import Feed, Logits, Runner
from tabby_core.stepping.settings import Sizes

log = logging.getLogger(__name__)

SIZES = Sizes(context=8, cache=16, chunk=8, batch=2)

# These kinds of RoPE choose their frequencies by the longest sequence in a pass, which a short probe cannot show.
LENGTH_DEPENDENT_ROPE = {"dynamic", "longrope"}


def can_pack(model: Any) -> bool:
    """Return whether `PackedRunner` gives this model's own logits."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    ropes = [rope, *(nested for nested in rope.values() if isinstance(nested, dict))]
    return (
        model.is_backend_compatible()
        and all(type(layer) is DynamicLayer for layer in DynamicCache(config=model.config).layers)
        and not any(entry.get("rope_type") in LENGTH_DEPENDENT_ROPE for entry in ropes)
        and _packed_logits_agree(model)
    )


def forgets_between_chunks(model: Any) -> bool:
    """Return whether the model loses its state when it is given several tokens at once, as Mamba's layers do."""
    one_by_one = _probe(InterleavedRunner(model, SIZES, token_by_token=True))
    return not _agree(model, _probe(InterleavedRunner(model, SIZES)), one_by_one)


def _packed_logits_agree(model: Any) -> bool:
    config = model.config.get_text_config()
    own_attention = config._attn_implementation
    expected = _probe(InterleavedRunner(model, SIZES))
    try:
        return _agree(model, _probe(PackedRunner(model, SIZES)), expected)
    except Exception as error:
        log.debug("Packed attention does not suit this model: %r", error)
        return False
    finally:
        config._attn_implementation = own_attention


def _probe(runner: Runner) -> Logits:
    """Start two sequences of unequal length, continue both, and return their logits."""
    tokens = [runner.vocab_size * step // 11 for step in range(1, 9)]
    runner.forward([Feed(0, 0, tokens[:2], False), Feed(1, 0, tokens[2:5], False)])
    return np.stack(runner.forward([Feed(0, 2, tokens[5:6], True), Feed(1, 3, tokens[6:], True)]))


def _agree(model: Any, actual: Logits, expected: Logits) -> bool:
    tolerance = 1e-3 if model.dtype == torch.float32 else 5e-2
    return bool(np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected))
