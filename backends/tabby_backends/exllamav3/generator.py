"""Extends the library's generator so that one forward pass verifies several forced or drafted tokens.

The library can verify a draft: it runs the drafted tokens through the model in one pass, samples at each position, and
stops at the first sample that differs from the draft. A job's forced tokens make a draft that its mask then confirms,
and its `Drafter` supplies others. Every token is still sampled under the mask, so a wrong draft costs time and never
changes the output.

The library may also draft by itself, with a draft model or n-grams. The `iterate_*` methods are the stages of its step.
"""

import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile, zip_longest
from typing import Any

import torch

from tabby_backends.exllamav3.messages import LONGEST_DRAFT, Outlook, padded_length, room_for_draft
from tabby_backends.exllamav3.settings import PAGE_SIZE
from tabby_backends.exllamav3.tiers import TieredGenerator
from tabby_core.api import Draft
from tabby_core.stepping.pass_times import PassTimes, expected_seconds
from tabby_core.stepping.speculation import choose_lengths

LIBRARY_DRAFT_SHARE = 0.5  # The library's drafts come without chances, so this share is assumed to be right.
CHEAPEST_PROMPT = 128  # A shorter prompt counts as this many tokens, because its pass takes about as long.

Row = list[int]  # one job's draft


class JobDrafts:
    """What may be drafted for a job in the next pass, and how its drafts have fared. It is the job's `identifier`."""

    outlook = Outlook()
    drafted = accepted = 0


class FastForwardGenerator(TieredGenerator):
    """A generator that adds drafts of its own."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # The times of passes, by their number of jobs. A pass's size is the rows of one job, since all have as many.
        self._times: defaultdict[int, PassTimes] = defaultdict(PassTimes)
        self._idle_steps_left = 0
        # Each job reserves cache for this many tokens past its end, because a pass writes the whole draft there.
        self.max_draft_tokens: int = max(self.max_draft_tokens, LONGEST_DRAFT)

    def iterate_start_jobs(self, results: list[Any]) -> None:
        """Start jobs, and read short prompts at once.

        While any job decodes, the library reads a piece of one prompt in every fifth step, however little is left of
        it. The last of 32 new requests would wait for 160 steps, and so would one whose long prompt is cached.
        """
        super().iterate_start_jobs(results)
        budget = self.shared_chunk_size  # the prompt tokens that the library reads in a step while jobs decode
        reading = [job for job in self.active_jobs if not job.is_prefill_done()]
        for job in sorted(reading, key=_unread_tokens):
            budget -= max(_unread_tokens(job), CHEAPEST_PROMPT)
            if budget < 0:
                return
            try:
                self._read_rest(job, results)
            except Exception as error:
                self.reap_failed_job(job, error, results)

    def _read_rest(self, job: Any, results: list[Any]) -> None:
        """Read a job's prompt to its end, or until that makes no progress. A call of `prefill` takes one chunk."""
        sequence = job.sequences[0]
        last_position = -1
        while not job.is_prefill_done() and sequence.kv_position > last_position:
            last_position = sequence.kv_position
            job.prefill(results)

    def iterate_gen(self, results: list[Any], draft_tokens: torch.Tensor | None = None) -> None:
        """Decode one step, with the best draft for each job. `draft_tokens` are the library's drafts, if it has any."""
        self._idle_steps_left = self.pagetable.max_pages  # See `has_idle_work`.
        jobs = [job for job in self.active_jobs if job.is_prefill_done()]
        if not jobs:
            super().iterate_gen(results, draft_tokens)
            return
        library_rows: list[Row] = [[] for _ in jobs] if draft_tokens is None else draft_tokens[: len(jobs)].tolist()
        rows, guessed_counts = self._choose_drafts(jobs, library_rows)
        width = len(library_rows[0])
        if rows != library_rows:
            if draft_tokens is not None:
                self._correct_draft_model(jobs, library_rows, rows)
            longest = max(map(len, rows))
            if longest > width:
                width = padded_length(longest)
            # Any valid id can pad a row, because verification stops at the first token that the job does not sample.
            draft_tokens = torch.tensor([row + [0] * (width - len(row)) for row in rows], dtype=torch.long)

        accepted_before = [job.accepted_draft_tokens for job in jobs]
        is_timed = all(job.time_first_token is not None for job in jobs)  # A first pass also waits for the prompt.
        started = time.perf_counter()
        super().iterate_gen(results, draft_tokens)
        if is_timed:
            self._times[len(jobs)].record(1 + width, time.perf_counter() - started)
        for job, guessed, before in zip(jobs, guessed_counts, accepted_before, strict=True):
            drafts: JobDrafts = job.identifier
            drafts.outlook = Outlook()  # It held only for this pass.
            drafts.drafted += guessed
            drafts.accepted += min(job.accepted_draft_tokens - before, guessed)  # Padding can be right by chance.

    def has_idle_work(self) -> bool:
        """Allow one idle step for each page, because with a full disk the library would ask for more for ever."""
        return self._idle_steps_left > 0 and bool(super().has_idle_work())

    def idle_work(self) -> None:
        disk = self.disk_page_cache
        if self.has_idle_work() and not disk.write_disabled and len(disk.pending_pages) > disk.cpu_tier.max_slots // 2:
            return  # With the RAM tier full of unwritten pages, the next request would wait for the disk.
        super().idle_work()
        self._idle_steps_left -= 1

    def _choose_drafts(self, jobs: list[Any], library_rows: list[Row]) -> tuple[list[Row], list[int]]:
        """Return each job's draft (forced, else the drafter's, else the library's) and its number of guessed tokens."""
        library_width = len(library_rows[0])
        room = max(library_width, room_for_draft(len(jobs)))
        forced_rows = [job.identifier.outlook.forced[:room] for job in jobs]
        proposals = [
            Draft() if forced else _proposal(job, room, library_width)
            for job, forced in zip(jobs, forced_rows, strict=True)
        ]
        width = max(library_width, *map(len, forced_rows), self._worthwhile_width(proposals, library_width))

        rows, guessed_counts = [], []
        for library_row, forced, proposal in zip(library_rows, forced_rows, proposals, strict=True):
            # If the library's draft begins with the forced tokens, it is kept, since it may go on beyond them.
            if forced and library_row[: len(forced)] != forced:
                rows.append(forced)
                guessed_counts.append(0)
            else:
                guess = list(proposal.tokens[:width]) or library_row
                rows.append(guess)
                guessed_counts.append(len(guess))
        return rows, guessed_counts

    def _worthwhile_width(self, proposals: Sequence[Draft], library_width: int) -> int:
        """Return the length of draft that gives the most tokens a second, by the times of earlier passes."""
        # All jobs in a pass have as many rows, so the choice is made for one job that has the average chances.
        columns = zip_longest(*(proposal.chances for proposal in proposals), fillvalue=0.0)
        chances = [sum(column) / len(proposals) for column in columns]
        if not chances:
            return 0
        seconds = self._times[len(proposals)].measured()  # by a job's rows: one, and one more for each drafted token
        if library_width and seconds:  # The library drafts in every pass, so the narrowest stands in for a plain one.
            seconds.setdefault(1, seconds[min(seconds)])
        if 1 not in seconds:
            return 0  # A plain pass must be timed first.
        # A draft costs as much as its padded length.
        longest = padded_length(len(chances))
        chances += [0.0] * (longest - len(chances))
        costs = {1 + length: expected_seconds(1 + padded_length(length), seconds) for length in range(longest + 1)}
        (best_length,) = choose_lengths([Draft(chances=chances)], 1, longest, costs)
        return best_length

    def _correct_draft_model(self, jobs: list[Any], library_rows: list[Row], rows: list[Row]) -> None:
        """Put the new drafts in the draft model's cache, where its own would stay and spoil drafts in later turns."""
        self._draft_conf_round = None  # Its confidence scores do not describe the new drafts.
        if self.draft_model is None or self.mtp_draft or self.dflash_draft:
            return  # The library fills the cache of these from the tokens that were accepted.
        for job, library_row, row in zip(jobs, library_rows, rows, strict=True):
            if row == library_row:
                continue
            if self.draft_recurrent:  # Undo its whole draft. The library later feeds it the tokens that it lacks.
                job.recurrent_state.draft.rewind(job.recurrent_state.draft.last_history)
                continue
            # The new draft overwrites the old one, which starts after the token that this pass begins with.
            sequence = job.sequences[0]
            params = {
                "attn_mode": "flash_attn",
                "cache": self.draft_cache,
                "block_table": sequence.block_index_tensor,
                "cache_seqlens": torch.tensor([sequence.kv_position + 1], dtype=torch.int32),
            }
            self.draft_model.prefill(torch.tensor([row]), params)


def _unread_tokens(job: Any) -> int:
    sequence = job.sequences[0]
    read: int = sequence.kv_position
    if job.recurrent_state is None:  # Cached pages will be skipped. A recurrent model has skipped all that it can.
        full_pages = takewhile(lambda page: page.kv_position == PAGE_SIZE, sequence.allocated_pages)
        read = max(read, PAGE_SIZE * len(list(full_pages)))
    return len(sequence.sequence_ids) - read


def _proposal(job: Any, most: int, library_width: int) -> Draft:
    """Return the drafter's draft, if it promises more than the library's own."""
    draft: Draft = job.identifier.outlook.draft
    # The library holds back a token that ends inside a character, so the drafter has not seen that one.
    if len(job.held_tokens) or sum(draft.chances[:most]) <= LIBRARY_DRAFT_SHARE * library_width:
        return Draft()
    return Draft(draft.tokens[:most], draft.chances[:most])
