"""Keeps phrases out of a job's output, in any letter case and however they are cut into tokens.

Tokens that may begin a phrase are held back. If the phrase is completed, the job goes back to the token in which it
began, and must choose another there. Banning only the last token would leave the start of the phrase as a broken word.
"""

import codecs
from bisect import bisect_left
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from tabby_core.api import ApiError

LONGEST_PHRASE = 256  # in characters; each token costs a look-up for each place at which a phrase may have begun
MOST_TRIES = 256  # in a row, without a token that is final


class _Reading(NamedTuple):
    """The state after some tokens. A position counts the tokens of the output."""

    begun: tuple[tuple[str, int], ...] = ()  # each start of a phrase that the text ends with, and its position
    undecoded: bytes = b""  # the first bytes of a character
    undecoded_at: int = 0  # the position at which they began


class BannedStrings:
    """Follows the output of one job. `JobState` makes it, and uses it on the engine's thread."""

    def __init__(self, phrases: Iterable[str], pieces: Sequence[bytes]) -> None:
        self.final = 0  # how many tokens can no longer be taken back
        self._phrases = sorted(phrase.casefold() for phrase in phrases if phrase)
        if any(len(phrase) > LONGEST_PHRASE for phrase in self._phrases):
            raise ApiError(f"a banned string may have at most {LONGEST_PHRASE} characters", param="banned_strings")
        self._pieces = pieces
        self._tokens: list[int] = []
        self._readings = [_Reading()]  # one for each position
        self._refused: dict[int, set[int]] = {}  # by position
        self._tries = 0

    @property
    def refused(self) -> Collection[int]:
        """The tokens that have led to a phrase from the present position."""
        return self._refused.get(len(self._tokens), ())

    def add(self, token: int) -> int | None:
        """Take the next token. If it completes a phrase, return how many tokens the job may keep, and else None."""
        position = len(self._tokens)
        is_last_resort = token in self.refused  # a grammar left no other, so the phrase must be avoided later
        reading = self._read(token)
        self._tokens.append(token)
        if isinstance(reading, int):  # a phrase is complete, and began at this position
            if is_last_resort or self._tries == MOST_TRIES:
                raise ApiError("banned_strings leave the model no way to go on", param="banned_strings")
            return self._go_back(max(reading, self.final))
        self._readings.append(reading)
        # The tokens before the earliest start of a phrase, or of an unfinished character, are safe to send.
        starts = [start for _, start in reading.begun]
        if reading.undecoded:
            starts.append(reading.undecoded_at)
        final = position + 1 if is_last_resort else min(starts, default=position + 1)
        if final > self.final:
            self.final, self._tries = final, 0
            self._refused = {at: tokens for at, tokens in self._refused.items() if at >= final}
        return None

    def _read(self, token: int) -> _Reading | int:
        """Return the state after this token, or the position at which a phrase began if the token completes one."""
        position = len(self._tokens)
        begun, undecoded, undecoded_at = self._readings[-1]
        data = undecoded + (self._pieces[token] if token < len(self._pieces) else b"")
        text, used = codecs.utf_8_decode(data, "replace")
        start = undecoded_at if undecoded else position  # of the token in which the next character began
        for character in text.casefold():
            still_begun = []
            for before, began_at in (*begun, ("", start)):  # the character may also begin a phrase
                seen = before + character
                # The phrases are sorted, so if any starts with `seen`, the first at or after `seen` does.
                index = bisect_left(self._phrases, seen)
                phrase = self._phrases[index] if index < len(self._phrases) else ""
                if phrase == seen:
                    return began_at
                if phrase.startswith(seen):
                    still_begun.append((seen, began_at))
            begun = tuple(still_begun)
            start = position
        return _Reading(begun, data[used:], start)

    def _go_back(self, position: int) -> int:
        self._tries += 1
        self._refused = {at: tokens for at, tokens in self._refused.items() if at <= position}
        self._refused.setdefault(position, set()).add(self._tokens[position])
        del self._tokens[position:], self._readings[position + 1 :]
        return position
