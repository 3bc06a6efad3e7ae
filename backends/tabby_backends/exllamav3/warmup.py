"""Runs passes at the end of a load, so that kernels are compiled and a model that cannot serve fails to load."""

import logging
from typing import Any
from unittest.mock import patch

import torch
from exllamav3 import ArgmaxSampler, Job

from tabby_backends.exllamav3.generator import JobDrafts
from tabby_backends.exllamav3.lock import LIBRARY_LOCK
from tabby_backends.exllamav3.messages import Outlook

logger = logging.getLogger(__name__)

# The library records a graph of a pass only when it has seen that shape before, so each length comes twice.
TRIAL_DRAFT_LENGTHS = (0, 0, 1, 1, 3, 3, 7, 7, 15, 15)


def warm_up(model: Any, cache: Any, **pass_limits: int) -> None:
    """Raise `RuntimeError` if a pass lacks memory, or if one fails that every request needs."""
    causes: list[str] = []
    forward = model.forward

    def recording_forward(*arguments: Any, **options: Any) -> Any:
        try:
            return forward(*arguments, **options)
        except Exception as error:
            causes.append(f"{type(error).__name__}: {error}")
            raise

    # The library catches each pass's exception and returns only the pass's label, so the causes are recorded here.
    with patch.object(model, "forward", recording_forward):
        labels = model.warmup(cache, callback=lambda *_: LIBRARY_LOCK.yield_to_waiter(), **pass_limits)

    failures = dict(zip(labels, causes, strict=False))
    for label, cause in failures.items():
        logger.warning("The warm-up pass '%s' failed: %s", label, cause)
    for label, cause in failures.items():
        # These are the library's labels for a pass of one token, and for decoding.
        if label.startswith("rows 1,") or " decode," in label or is_out_of_memory(cause):
            raise RuntimeError(f"the warm-up pass '{label}' failed, so requests would fail too: {cause}")


def try_generating(generator: Any) -> None:
    """Decode with drafts of each length, and close the generator. The library's warm-up leaves out all drafting."""
    drafts = JobDrafts()
    try:
        generator.enqueue(Job(torch.tensor([[0, 1, 2]]), sampler=ArgmaxSampler(), identifier=drafts))
        for length in TRIAL_DRAFT_LENGTHS:
            # The generator verifies forced tokens as a draft, so this makes it run a pass of that width.
            drafts.outlook = Outlook(forced=[0] * length)
            for result in generator.iterate():
                if result["stage"] == "error":
                    raise RuntimeError(f"a trial request failed: {result['error']}")
    finally:
        generator.close()


def is_out_of_memory(cause: Exception | str) -> bool:
    """Judge by the message too, because the library and `warm_up` report a lack of memory in a `RuntimeError`."""
    phrases = ("Insufficient VRAM", "OutOfMemoryError", "out of memory")
    return isinstance(cause, torch.OutOfMemoryError) or any(phrase in str(cause) for phrase in phrases)
