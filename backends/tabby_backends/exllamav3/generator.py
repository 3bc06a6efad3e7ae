"""Extends the library's generator so that one forward pass verifies several forced or drafted tokens.

The library can verify a draft: it runs the drafted tokens through the model in one pass, samples at each position, and
stops at the first sample that differs from the draft. A job's forced tokens make a draft that its mask then confirms,
and its `Drafter` supplies others. Every token is still sampled under the mask, so a wrong draft costs time and never
changes the output.
"""

import time
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import torch
from exllamav3 import Generator

from tabby_backends.exllamav3.drafts import JobDrafts
from tabby_backends.exllamav3.mask_filter import MaskFilter
from tabby_core.api import Draft
from tabby_core.stepping.pass_times import PassTimes
from tabby_core.stepping.speculation import choose_lengths

FORCED_DRAFT_LENGTH = 7
PROPOSED_DRAFT_LENGTH = 15  # the most tokens that are taken from a `Drafter`
# Every job in a pass gets as many rows as the longest draft needs, so drafts are shortened in a large batch.
MOST_ROWS = 32
LIBRARY_DRAFT_SHARE = 0.5  # The library's drafts come without chances, so this share is assumed to be right.


class FastForwardGenerator(Generator):  # type: ignore[misc]
    """A generator that adds drafts of its own. `LoadedModel.new_generator` makes it, on the engine's thread."""

    def __init__(self, *arguments: Any, forced_draft_length: int, proposed_draft_length: int, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._forced_draft_length = forced_draft_length
        self._proposed_draft_length = proposed_draft_length
        self._times = PassTimes()  # Its rows are those of one job, since all jobs in a pass have as many.
        self._idle_steps_left = 0
        # Each job reserves cache for this many tokens past its end, because a pass writes the whole draft there.
        self.max_draft_tokens: int = max(self.max_draft_tokens, forced_draft_length, proposed_draft_length)

    def iterate_gen(self, results: list[Any], draft_tokens: torch.Tensor | None = None) -> None:
        self._idle_steps_left = self.pagetable.max_pages
        jobs = [job for job in self.active_jobs if job.is_prefill_done()]
        if not jobs:
            super().iterate_gen(results, draft_tokens)
            return
        own: list[list[int]] = [[] for _ in jobs] if draft_tokens is None else draft_tokens[: len(jobs)].tolist()
        rows, guesses = self._choose_drafts(jobs, own)
        width = max(map(len, [*own, *rows]))
        if rows != own:
            # Any valid id can pad a row, because verification stops at the first token that the job does not sample.
            draft_tokens = torch.tensor([row + [0] * (width - len(row)) for row in rows], dtype=torch.long)
            self._draft_conf_round = None  # The draft model's confidence scores do not describe this draft.

        accepted_before = [job.accepted_draft_tokens for job in jobs]
        is_timed = all(job.time_first_token is not None for job in jobs)  # A first pass also waits for the prompt.
        started = time.perf_counter()
        super().iterate_gen(results, draft_tokens)
        if is_timed:
            self._times.record(len(jobs), 1 + width, time.perf_counter() - started)
        for job, guessed, before in zip(jobs, guesses, accepted_before, strict=True):
            if isinstance(job.identifier, JobDrafts):
                job.identifier.count(guessed, job.accepted_draft_tokens - before)

    def has_idle_work(self) -> bool:
        """Return whether pages are left to write to disk. The steps are counted, since a full disk takes none."""
        return self._idle_steps_left > 0 and bool(super().has_idle_work())

    def idle_work(self) -> None:
        super().idle_work()
        self._idle_steps_left -= 1

    def _choose_drafts(self, jobs: list[Any], own: list[list[int]]) -> tuple[list[list[int]], list[int]]:
        """Return each job's draft, and its length if it is a guess and not forced. `own` are the library's drafts."""
        own_width = len(own[0])
        room = max(own_width, MOST_ROWS // len(jobs) - 1)
        most_forced, most_proposed = min(room, self._forced_draft_length), min(room, self._proposed_draft_length)
        forced = [_forced_tokens(job)[:most_forced] if most_forced else [] for job in jobs]
        proposals = [
            Draft() if tokens else _proposal(job, most_proposed, own_width)
            for job, tokens in zip(jobs, forced, strict=True)
        ]
        width = max(own_width, *map(len, forced), self._worthwhile_width(proposals, own_width))

        rows, guesses = [], []
        for drafted, tokens, proposal in zip(own, forced, proposals, strict=True):
            is_forced = drafted[: len(tokens)] != tokens
            rows.append(tokens if is_forced else list(proposal.tokens[:width]) or drafted)
            guesses.append(0 if is_forced else len(rows[-1]))
        return rows, guesses

    def _worthwhile_width(self, proposals: Sequence[Draft], own_width: int) -> int:
        """Return the length of draft that gives the most tokens a second, by the times of earlier passes."""
        columns = zip_longest(*(proposal.chances for proposal in proposals), fillvalue=0.0)
        chances = [sum(column) / len(proposals) for column in columns]
        if not chances:
            return 0
        seconds = self._times.measured(len(proposals))
        if own_width and seconds:  # The library drafts in every pass, so the narrowest stands in for a plain one.
            seconds.setdefault(1, seconds[min(seconds)])
        return choose_lengths([Draft(chances=chances)], 1, len(chances), seconds)[0]


def _forced_tokens(job: Any) -> list[int]:
    return next((filter_.forced() for filter_ in job.filters if isinstance(filter_, MaskFilter)), [])


def _proposal(job: Any, most: int, own_width: int) -> Draft:
    """Return the drafter's draft, if it promises more than the library's own."""
    draft = job.identifier.propose(job, most) if isinstance(job.identifier, JobDrafts) else Draft()
    return draft if sum(draft.chances) > LIBRARY_DRAFT_SHARE * own_width else Draft()
