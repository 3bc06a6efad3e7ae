"""Asks a job's `Drafter` for drafts on behalf of the generator, and counts how the job's drafts fare."""

import logging
from array import array
from collections.abc import Sequence
from typing import Any

import torch

from tabby_core.api import Draft, Drafter, Output

logger = logging.getLogger(__name__)


class JobDrafts:
    """One job's drafter and counts. `JobAdapter` makes it, and it runs on the engine's thread.

    It is the `identifier` of the library's job, because the library keeps that when it requeues the job.
    """

    def __init__(self, drafter: Drafter | None, output: Output, prompt_length: int, vocab_size: int) -> None:
        self._drafter = drafter
        self._output = output
        self._prompt_length = prompt_length
        self._vocab_size = vocab_size

    def propose(self, library_job: Any, most: int) -> Draft:
        most = min(most, library_job.max_new_tokens - library_job.new_tokens - 1)
        if self._drafter is None or most < 1:
            return Draft()
        generated = library_job.sequences[0].sequence_ids.torch()[0, self._prompt_length :]
        try:
            draft = self._drafter.propose(array("i", generated.to(torch.int32).numpy().tobytes()), most)
        except Exception:
            logger.exception("Drafting failed, so this request goes on without it")
            self._drafter = None
            return Draft()
        return draft if all(0 <= token < self._vocab_size for token in draft.tokens) else Draft()

    def count(self, drafted: int, accepted: int) -> None:
        self._output.drafted_tokens += drafted
        self._output.accepted_tokens += min(accepted, drafted)  # The padding after a draft can be right by chance.

    def finish(self, generated: Sequence[int]) -> None:
        try:
            if self._drafter is not None:
                self._drafter.finish(generated)
        except Exception:
            logger.exception("A reply could not be kept for later drafts")
