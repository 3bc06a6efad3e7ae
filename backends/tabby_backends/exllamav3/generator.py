"""Extends the library's generator so that one forward pass reads several of the tokens that a grammar forces.

The library can verify a draft: it runs the drafted tokens through the model in one pass, samples at each position, and
stops at the first sample that differs from the draft. A job's forced tokens make a draft that its mask then confirms.
Every token is still sampled under the mask, so a wrong draft costs time and never changes the output.
"""

from typing import Any

import torch
from exllamav3 import Generator

from tabby_backends.exllamav3.mask_filter import MaskFilter

FORCED_DRAFT_LENGTH = 7
# Every job in a pass gets as many rows as the longest draft needs, so drafts are shortened in a large batch.
MOST_ROWS = 32


class FastForwardGenerator(Generator):  # type: ignore[misc]
    """A generator that drafts forced tokens. `LoadedModel.new_generator` makes it, on the engine's thread."""

    def __init__(self, *arguments: Any, forced_draft_length: int, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._forced_draft_length = forced_draft_length
        # Each job reserves cache for this many tokens past its end, because a pass writes the whole draft there.
        self.max_draft_tokens: int = max(self.max_draft_tokens, forced_draft_length)

    def iterate_gen(self, results: list[Any], draft_tokens: torch.Tensor | None = None) -> None:
        super().iterate_gen(results, self._with_forced_tokens(draft_tokens))

    def _with_forced_tokens(self, draft: torch.Tensor | None) -> torch.Tensor | None:
        """Return a (jobs, width) draft in which forced tokens replace the start of the library's own draft."""
        jobs = [job for job in self.active_jobs if job.is_prefill_done()]
        draft_width = 0 if draft is None else draft.shape[-1]
        most = min(self._forced_draft_length, max(draft_width, MOST_ROWS // max(len(jobs), 1) - 1))
        if most < 1:
            return draft
        forced = [_forced_tokens(job)[:most] for job in jobs]
        if not any(forced):
            return draft

        width = max(draft_width, *map(len, forced))
        rows = []
        for index, tokens in enumerate(forced):
            drafted = [] if draft is None else draft[index].tolist()
            row = drafted if drafted[: len(tokens)] == tokens else tokens
            # Any valid id can pad a row, because verification stops at the first token that the job does not sample.
            rows.append(row + [0] * (width - len(row)))
        self._draft_conf_round = None  # The draft model's confidence scores do not describe this draft.
        return torch.tensor(rows, dtype=torch.long)


def _forced_tokens(job: Any) -> list[int]:
    return next((filter_.forced() for filter_ in job.filters if isinstance(filter_, MaskFilter)), [])
