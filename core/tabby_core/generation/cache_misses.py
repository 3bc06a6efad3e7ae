"""Says in the log why much of a long prompt was read again."""

import logging

from tabby_core.generation.attempt import Attempt
from tabby_core.generation.decoder import text_of
from tabby_core.models.model import Model
from tabby_core.models.recent_prompts import LONG_MISS
from tabby_core.runtime.request_context import RequestContext

logger = logging.getLogger(__name__)

_TOKENS_SHOWN = 16  # of each of two prompts, from where they part


def log_cache_miss(attempt: Attempt, model: Model, context: RequestContext | None, *, shows_text: bool) -> None:
    """Either the cache lost tokens that the prompt shares with the closest earlier one, or the two differ early."""
    prepared, tokenizer = attempt.prepared, model.tokenizer
    cached = attempt.usage.cached_tokens
    ids = prepared.prompt.token_ids
    # Without a first token the prompt may not have been read. With images, equal ids do not mean equal prompts.
    if not (ids and context and tokenizer and attempt.first_token) or prepared.media:
        return
    parting = model.recent_prompts.add(ids, context.cache_scope, context.id, attempt.submission.start.at)
    if parting is None or len(ids) - cached < LONG_MISS:
        return
    request_id, earlier, common = parting  # the two prompts share their first `common` tokens
    if common - cached >= LONG_MISS and model.engine.takes_controller:  # a remote engine may not say what it reused
        reason = f"it shares {common} tokens with that of request {request_id}, of which the cache still had {cached}"
    elif min(len(earlier), len(ids)) - common >= LONG_MISS:
        line = text_of(ids[:common], tokenizer.pieces).count("\n") + 1
        reason = f"it parts from that of request {request_id} after {common} of its {len(ids)} tokens, in line {line}"
        if common < prepared.preamble_length:
            reason += ", within the instructions or the tools"
        if shows_text:
            new = text_of(ids[common : common + _TOKENS_SHOWN], tokenizer.pieces)
            old = text_of(earlier[common : common + _TOKENS_SHOWN], tokenizer.pieces)
            reason += context.without_keys(f", where it has {new!r} in place of {old!r}")
    else:
        return
    logger.info("%s: the prompt missed the cache: %s", model.name, reason)
