"""Asks a job's `Drafter` for drafts on behalf of the generator, and counts how the job's drafts fare."""

from array import array
from collections.abc import Sequence
from typing import Any

import torch

from tabby_core.api import Draft, Drafter, Output
from tabby_core.stepping.guarded_drafter import GuardedDrafter


class JobDrafts:
    """One job's drafter and counts. `JobBridge` makes it, and it runs on the engine's thread.

    It is the `identifier` of the library's job, because the library keeps that when it requeues the job.
    """

    def __init__(self, drafter: Drafter | None, output: Output, prompt_length: int, vocab_size: int) -> None:
        self._drafter = GuardedDrafter(drafter, vocab_size)
        self._output = output
        self._prompt_length = prompt_length

    def propose(self, library_job: Any, most: int) -> Draft:
        most = min(most, library_job.max_new_tokens - library_job.new_tokens - 1)
        if not self._drafter.is_working or most < 1:
            return Draft()
        generated = library_job.sequences[0].sequence_ids.torch()[0, self._prompt_length :]
        return self._drafter.propose(array("i", generated.to(torch.int32).numpy().tobytes()), most)

    def count(self, drafted: int, accepted: int) -> None:
        self._output.drafted_tokens += drafted
        self._output.accepted_tokens += min(accepted, drafted)  # The padding after a draft can be right by chance.

    def finish(self, generated: Sequence[int]) -> None:
        self._drafter.finish(generated)
