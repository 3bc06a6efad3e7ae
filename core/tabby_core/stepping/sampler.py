"""Chooses a token from a row of logits.

The order is: bias and penalties, the mask and bans, temperature, top-k, top-p, min-p, typical. Each stage after the
first only narrows the candidates and leaves at least one, so no setting can lead outside the mask.
"""

import math
from collections.abc import Collection, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from tabby_core.api import ApiError, EngineError, IdLogprob, Sampling
from tabby_core.stepping.runner import Logits

Ids = NDArray[np.intp]
Flags = NDArray[np.bool_]
Scores = NDArray[np.float64]

SAMPLERS = frozenset(
    {"temperature", "temperature_last", "top_k", "top_p", "min_p", "typical", "seed"}
    | {"frequency_penalty", "presence_penalty", "repetition_penalty", "penalty_range"}
    | {"logit_bias", "banned_tokens", "allowed_tokens", "banned_strings", "min_tokens", "ban_eos_token"}
)


class Sampler:
    """The sampler of one job. `JobState` makes it, and uses it on the engine's thread."""

    def __init__(self, sampling: Sampling, stop_token_ids: Iterable[int], vocab_size: int) -> None:
        self._sampling = sampling
        self._vocab_size = vocab_size
        self._random = np.random.default_rng(sampling.seed)
        self._temperature = 1.0 if sampling.temperature is None else sampling.temperature
        self._penalises = bool(sampling.repetition_penalty or sampling.frequency_penalty or sampling.presence_penalty)

        bias = sampling.logit_bias or {}
        self._biased = self._known(bias)
        self._bias = np.array([bias[token_id] for token_id in self._biased], np.float32)

        self._permitted: Flags | None = None
        if sampling.allowed_tokens or sampling.banned_tokens:
            self._permitted = ~self._flags(sampling.banned_tokens or ())
            if sampling.allowed_tokens:
                self._permitted &= self._flags(sampling.allowed_tokens)
            if not self._permitted.any():
                raise ApiError("allowed_tokens and banned_tokens leave no token to choose", param="banned_tokens")
        self._stop_token_ids = frozenset(stop_token_ids)
        self._not_stops = ~self._flags(self._stop_token_ids) if sampling.ban_eos_token or sampling.min_tokens else None

    def permits(self, token_id: int) -> bool:
        """Return whether a grammar may force this token. It may always end the reply."""
        return self._permitted is None or bool(self._permitted[token_id]) or token_id in self._stop_token_ids

    def sample(
        self, logits: Logits, history: Sequence[int], generated: int, mask: bytes | None, refused: Collection[int] = ()
    ) -> int:
        """Choose what follows `history`, whose last `generated` tokens are output. `refused` are the last resort."""
        logits = self._adjusted(logits, history, generated)
        restrictions = self._restrictions(generated, refused)
        if not self._temperature:
            # The likeliest token is usually allowed, and testing one bit costs much less than applying the whole mask.
            best = int(logits.argmax())
            is_allowed = _is_in_mask(best, mask) and all(restriction[best] for restriction in restrictions)
            if is_allowed and math.isfinite(logits[best]):
                return best
        ids = self._candidates(mask, restrictions)
        if ids is not None:
            logits = logits[ids]
        best = int(logits.argmax())  # a NaN counts as the largest
        if not math.isfinite(logits[best]):
            raise EngineError(f"the model gave {logits[best]} as the best logit: its weights or its dtype are at fault")
        index = self._draw(logits, best) if self._temperature else best
        token = index if ids is None else int(ids[index])
        if not self.permits(token):
            raise ApiError("allowed_tokens and banned_tokens leave the grammar no token", param="banned_tokens")
        return token

    def _adjusted(self, logits: Logits, history: Sequence[int], generated: int) -> Logits:
        if not self._penalises and not len(self._biased):
            return logits
        sampling = self._sampling
        logits = logits.copy()
        logits[self._biased] += self._bias
        recent = history[-(sampling.penalty_range or len(history)) :] if self._penalises else ()
        if factor := sampling.repetition_penalty:
            seen = np.unique(recent)
            logits[seen] *= np.where(logits[seen] > 0, 1 / factor, factor)
        if generated and (sampling.frequency_penalty or sampling.presence_penalty):  # as at OpenAI, not of the prompt
            seen, counts = np.unique(recent[-generated:], return_counts=True)
            logits[seen] -= counts * (sampling.frequency_penalty or 0) + (sampling.presence_penalty or 0)
        return logits

    def _restrictions(self, generated: int, refused: Collection[int]) -> list[Flags]:
        may_stop = not self._sampling.ban_eos_token and generated >= (self._sampling.min_tokens or 0)
        given = self._permitted, None if may_stop else self._not_stops, ~self._flags(refused) if refused else None
        return [restriction for restriction in given if restriction is not None]

    def _candidates(self, mask: bytes | None, restrictions: list[Flags]) -> Ids | None:
        """Return the ids that may be chosen, or None for all. A restriction that would leave none is passed over."""
        allowed: Flags | None = None
        if mask is not None:
            bits = np.frombuffer(mask or b"\0", np.uint8)  # numpy pads with zeros only where there is a first byte
            allowed = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)
            if not allowed.any():
                raise EngineError("the constraint allows no token that the model can write")
        for restriction in restrictions:
            narrowed = restriction if allowed is None else restriction & allowed
            if allowed is not None and restriction is self._permitted and not narrowed.any():
                narrowed = allowed & self._flags(self._stop_token_ids)
            allowed = narrowed if narrowed.any() else allowed
        return None if allowed is None else np.flatnonzero(allowed)

    def _draw(self, logits: Logits, best: int) -> int:
        sampling = self._sampling
        early, late = (1.0, self._temperature) if sampling.temperature_last else (self._temperature, 1.0)
        indices = _largest(logits, sampling.top_k) if sampling.top_k else np.arange(len(logits))
        scores = _cooled((logits[indices] if sampling.top_k else logits).astype(np.float64) - logits[best], early)
        for truncation, setting in ((_top_p, sampling.top_p), (_min_p, sampling.min_p), (_typical, sampling.typical)):
            if setting is not None:
                kept = truncation(scores, setting)
                indices, scores = indices[kept], scores[kept]
        cumulative = np.exp(_cooled(scores - scores.max(), late)).cumsum()
        return int(indices[cumulative.searchsorted((1 - self._random.random()) * cumulative[-1])])

    def _known(self, token_ids: Iterable[int]) -> Ids:
        """Return those of the ids that the model has a logit for. A tokenizer may have more."""
        return np.array([token_id for token_id in token_ids if 0 <= token_id < self._vocab_size], np.intp)

    def _flags(self, token_ids: Iterable[int]) -> Flags:
        flags = np.zeros(self._vocab_size, np.bool_)
        flags[self._known(token_ids)] = True
        return flags


def _is_in_mask(token_id: int, mask: bytes | None) -> bool:
    byte, bit = divmod(token_id, 8)
    return mask is None or (byte < len(mask) and bool(mask[byte] >> bit & 1))


def logprob_of(logits: Logits, token_id: int, alternatives: int) -> IdLogprob:
    """Return the model's own log probabilities, before any sampler or mask."""
    scores = logits - logits.max()
    logprobs = np.maximum(scores - np.log(np.exp(scores).sum()), -9999.0)  # JSON has no infinity
    top = _largest(logprobs, alternatives).tolist() if alternatives else []
    ranked = sorted(((index, float(logprobs[index])) for index in top), key=lambda pair: -pair[1])
    return IdLogprob(token_id, float(logprobs[token_id]), tuple(ranked))


def _largest(values: Logits, count: int) -> Ids:
    """Return the indexes of the largest values. They are sorted, so that a seed does not depend on numpy's order."""
    count = min(count, len(values))
    return np.sort(values.argpartition(-count)[-count:])


def _cooled(scores: Scores, temperature: float) -> Scores:
    with np.errstate(over="ignore"):
        return scores / temperature


def _probabilities(scores: Scores) -> Scores:
    weights = np.exp(scores)
    return weights / float(weights.sum())


def _top_p(scores: Scores, mass: float) -> Ids:
    probabilities = _probabilities(scores)
    # Tokens under this bound hold less than 1 - mass between them, so most of the vocabulary needs no sorting.
    likely = np.flatnonzero(probabilities >= min((1 - mass) / len(scores), probabilities.max()))
    return _first_holding(likely[np.argsort(-probabilities[likely])], probabilities, mass)


def _min_p(scores: Scores, share: float) -> Ids:
    return np.flatnonzero(np.exp(scores) >= share)  # the best score is 0


def _typical(scores: Scores, mass: float) -> Ids:
    probabilities = _probabilities(scores)
    possible = np.flatnonzero(probabilities)
    surprise = -np.log(probabilities[possible])
    entropy = (probabilities[possible] * surprise).sum()
    return _first_holding(possible[np.argsort(np.abs(surprise - entropy))], probabilities, mass)


def _first_holding(order: Ids, probabilities: Scores, mass: float) -> Ids:
    """Return the shortest start of `order` whose probabilities reach `mass`."""
    return np.sort(order[: probabilities[order].cumsum().searchsorted(mass) + 1])
