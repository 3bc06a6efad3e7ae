"""Says which tokens may be chosen: those of the grammar's mask, less those that the request bans.

Testing one token is cheap. The whole set is built only when a token fails that test, because a mask can take a
millisecond to compute. A set is an array of bytes with one bit for each token, as a mask is.
"""

from collections.abc import Collection, Iterable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tabby_core.api import ApiError, Controller, EngineError, Sampling
from tabby_core.stepping.runner import Logits

Bits = NDArray[np.uint8]

# For each byte of a set, the ceilings of its eight logits. `fmin` takes a NaN to mean that there is none.
_CEILINGS = np.array([[np.nan if byte >> bit & 1 else -np.inf for bit in range(8)] for byte in range(256)], np.float32)


class NextMask:
    """The mask for one token of a job. It is computed once at most: when it is needed, or ahead of that."""

    def __init__(self, controller: Controller | None) -> None:
        self._controller = controller
        self._bits: bytes | None = None
        self._is_computed = False
        self.was_needed = False

    @property
    def bits(self) -> bytes | None:
        self.was_needed = True
        self.compute()
        return self._bits

    def compute(self) -> None:
        # In Python 3.11 a `cached_property` holds one lock for all objects, so a slow mask would stall other models.
        if self._controller is not None and not self._is_computed:
            self._bits, self._is_computed = self._controller.mask(), True

    def surely_allows(self, token: int) -> bool:
        """Return True only if the mask has this token. A controller may have a method that tells without the mask."""
        if self._controller is None:
            return True
        shortcut = getattr(self._controller, "surely_allows", None)
        if shortcut and shortcut(token):
            return True
        byte, bit = divmod(token, 8)
        return self.bits is None or (byte < len(self.bits) and bool(self.bits[byte] >> bit & 1))


class Restrictions:
    """One job's `allowed_tokens`, `banned_tokens`, `min_tokens` and `ban_eos_token`."""

    def __init__(self, sampling: Sampling, stop_token_ids: Iterable[int], vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._allowed = frozenset(sampling.allowed_tokens or ())
        self._banned = frozenset(sampling.banned_tokens or ())
        self._stops = frozenset(stop_token_ids)
        self._tokens_before_stop = np.inf if sampling.ban_eos_token else sampling.min_tokens or 0
        if (self._allowed or self._banned) and not self._listed_bits.any():
            raise ApiError("allowed_tokens and banned_tokens leave no token to choose", param="banned_tokens")

    def permit(self, token: int) -> bool:
        """Return whether a grammar may force this token. It may always end the reply."""
        return self._is_listed(token) or token in self._stops

    def surely_allow(self, token: int, generated: int, mask: NextMask, refused: Collection[int]) -> bool:
        """Return True if nothing is against this token. `applied_to` may leave others too, as a last resort."""
        is_early_stop = generated < self._tokens_before_stop and token in self._stops
        return self._is_listed(token) and not is_early_stop and token not in refused and mask.surely_allows(token)

    def applied_to(self, logits: Logits, generated: int, mask: NextMask, refused: Collection[int]) -> Logits:
        """Return the logits with `-inf` for each token that may not be chosen, or the same array if all may be."""
        wishes = []  # sets to stay within, of which each is passed over if it would leave no token
        if generated < self._tokens_before_stop:
            wishes.append(~self._stop_bits)
        if refused:
            wishes.append(~self._bits_of(refused))
        if mask.bits is None and not (self._allowed or self._banned or wishes):
            return logits
        bits = self._listed_bits if mask.bits is None else self._listed_within(mask.bits)
        for wish in wishes:
            narrowed = bits & wish
            if narrowed.any():
                bits = narrowed
        ceilings = _CEILINGS.take(bits, axis=0).ravel()[: len(logits)]
        return np.fmin(logits, ceilings, out=ceilings)

    def _listed_within(self, mask: bytes) -> Bits:
        """Return the mask's listed tokens. If it has none, return its stop tokens, since a reply may always end."""
        size = len(self._all_bits)
        bits = np.frombuffer(mask[:size].ljust(size, b"\0"), np.uint8) & self._all_bits
        listed = bits & self._listed_bits
        if listed.any():
            return listed
        if not bits.any():
            raise EngineError("the constraint allows no token that the model can write")
        stops = bits & self._stop_bits
        if not stops.any():
            raise ApiError("allowed_tokens and banned_tokens leave the grammar no token", param="banned_tokens")
        return stops

    def _is_listed(self, token: int) -> bool:
        return token not in self._banned and (not self._allowed or token in self._allowed)

    @cached_property
    def _all_bits(self) -> Bits:
        return np.packbits(np.ones(self._vocab_size, np.bool_), bitorder="little")

    @cached_property
    def _listed_bits(self) -> Bits:
        return (self._bits_of(self._allowed) if self._allowed else self._all_bits) & ~self._bits_of(self._banned)

    @cached_property
    def _stop_bits(self) -> Bits:
        return self._bits_of(self._stops)

    def _bits_of(self, tokens: Iterable[int]) -> Bits:
        flags = np.zeros(self._vocab_size, np.bool_)
        flags[[token for token in tokens if 0 <= token < self._vocab_size]] = True  # a tokenizer may have more ids
        return np.packbits(flags, bitorder="little")
