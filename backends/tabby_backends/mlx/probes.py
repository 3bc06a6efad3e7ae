"""Finds out whether a model can be batched and saved.

An unsuited architecture may give wrong logits and no error, so each probe runs a few tokens both ways and compares.
"""

import logging
from collections.abc import Callable

import numpy as np

from tabby_backends.mlx.runner import MlxRunner
from tabby_core.stepping.runner import Feed, Logits

logger = logging.getLogger(__name__)

_TOLERANCE = 0.05  # Rounding in bfloat16 moves a row of logits by less than this share of its norm.
_LENGTHS = (1, 8)  # of the sequences in slots 0 and 1, which differ so that a batch of them has padding


def probe(runner: MlxRunner) -> None:
    """Turn off what does not work on the runner's model, and raise if a plain pass fails. The slots end up empty."""
    tokens = [runner.vocab_size * step // 11 for step in range(1, 10)]  # arbitrary ids across the vocabulary
    steps = [Feed(slot, length, tokens[-1:], wants_logits=True) for slot, length in enumerate(_LENGTHS)]

    def logits_of(go_on: Callable[[], list[Logits]]) -> Logits:
        """Fill both slots, let `go_on` decode one more token in each, and return the logits that it got."""
        try:
            runner.forward([Feed(slot, 0, tokens[:length], wants_logits=False) for slot, length in enumerate(_LENGTHS)])
            return np.stack(go_on())
        finally:
            runner.discard_slots()

    def alone() -> list[Logits]:
        return [row for step in steps for row in runner.forward([step])]

    def batched() -> list[Logits]:
        rows = runner.forward(steps)
        runner.truncate(0, 0)  # This splits the batch, which must work too.
        return rows

    def restored() -> list[Logits]:
        for step in steps:
            state = runner.save(step.slot)
            runner.truncate(step.slot, 0)
            runner.restore(step.slot, state)
        return alone()

    def works(go_on: Callable[[], list[Logits]]) -> bool:
        try:
            difference = np.linalg.norm(logits_of(go_on) - expected, axis=1)
        except Exception as error:
            logger.debug("This model cannot be %s: %r", go_on.__name__, error)
            return False
        return bool(np.all(difference <= _TOLERANCE * np.linalg.norm(expected, axis=1)))

    expected = logits_of(alone)
    runner.can_batch, runner.can_save = works(batched), works(restored)
