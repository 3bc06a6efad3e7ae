"""Chooses a token from a row of logits.

The order is: bias and penalties, the mask and bans, temperature, top-k, top-p, min-p, typical. Each stage after the
first only narrows the candidates and leaves at least one, so no setting can lead outside the mask.

Narrowing is the costly part, so the sampler draws first, from the whole row. If that token is among those that are
left, it stands, and a glance at it usually shows so. If not, a second draw is made among those that are left. Each of
them then has its chance from the first draw, plus a part of the rest in proportion to that, which is exactly its chance
in the narrowed distribution.
"""

import math
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from tabby_core.api import EngineError, Sampling
from tabby_core.stepping.runner import Logits
from tabby_core.stepping.sampling.penalties import Penalties
from tabby_core.stepping.sampling.restrictions import NextMask, Restrictions
from tabby_core.stepping.sampling.row import Row
from tabby_core.stepping.sampling.truncation import Truncation

SAMPLERS = frozenset(
    {"temperature", "temperature_last", "top_k", "top_p", "min_p", "typical", "seed"}
    | {"frequency_penalty", "presence_penalty", "repetition_penalty", "penalty_range"}
    | {"logit_bias", "banned_tokens", "allowed_tokens", "banned_strings", "min_tokens", "ban_eos_token"}
)


class Sampler:
    """The sampler of one job. `JobState` makes it, and uses it on the engine's thread."""

    def __init__(self, sampling: Sampling, stop_token_ids: Iterable[int], vocab_size: int) -> None:
        self._penalties = Penalties(sampling, vocab_size)
        self.restrictions = Restrictions(sampling, stop_token_ids, vocab_size)
        self._truncation = Truncation(sampling)
        self._temperature = 1.0 if sampling.temperature is None else sampling.temperature
        self._truncation_temperature = 1.0 if sampling.temperature_last else self._temperature
        self._random = np.random.default_rng(sampling.seed)

    @np.errstate(over="ignore")  # a score that overflows is `-inf`, which is right
    def sample(
        self, logits: Logits, history: Sequence[int], generated: int, mask: NextMask, refused: Collection[int] = ()
    ) -> int:
        """Choose what follows `history`, whose last `generated` tokens are output. The `refused` are a last resort."""
        logits = self._penalties.applied_to(logits, history, generated)
        choose = self._draw if self._temperature else self._take_best
        return choose(logits, generated, mask, refused)

    def _take_best(self, logits: Logits, generated: int, mask: NextMask, refused: Collection[int]) -> int:
        token = int(logits.argmax())  # a NaN counts as the largest
        if not (math.isfinite(logits[token]) and self.restrictions.surely_allow(token, generated, mask, refused)):
            logits = self.restrictions.applied_to(logits, generated, mask, refused)
            token = int(logits.argmax())
            _check_best(float(logits[token]))
        return token

    def _draw(self, logits: Logits, generated: int, mask: NextMask, refused: Collection[int]) -> int:
        """Draw from the whole row, and go on to the masked and then the truncated row only while in doubt."""
        restrictions, truncation = self.restrictions, self._truncation
        row = Row(logits, self._truncation_temperature)
        token = None
        if math.isfinite(row.best):  # if it is not, the mask may yet remove the token that is at fault
            token = row.draw(self._random, self._temperature)
            is_allowed = restrictions.surely_allow(token, generated, mask, refused)
            if is_allowed and truncation.surely_keeps(row, token, is_masked=False):
                return token

        masked = restrictions.applied_to(logits, generated, mask, refused)
        if masked is not logits:  # the same array comes back if all tokens are allowed
            row = Row(masked, row.temperature)
        _check_best(row.best)
        if token is None or masked[token] == -np.inf:
            token = row.draw(self._random, self._temperature)
        if truncation.surely_keeps(row, token, is_masked=True):
            return token

        kept = truncation.kept(row)
        if token in kept:
            return token
        place = Row(masked[kept]).draw(self._random, self._temperature)
        return int(kept[place])


def _check_best(logit: float) -> None:
    if not math.isfinite(logit):
        raise EngineError(f"the model gave {logit} as the best logit: its weights or its dtype are at fault")
