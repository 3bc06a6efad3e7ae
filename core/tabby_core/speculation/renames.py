"""Notices when a copy has one word in place of another, so that the rest can be drafted with the new word."""

import re
from typing import NamedTuple

from tabby_core.speculation.sources import Source

_REACH = 16_000  # the bytes on each side of the change in which the word is replaced
_WORD_AT_END = re.compile(rb"\w*\Z")
_WORD_AND_NEXT = re.compile(rb"(\w{1,60})(\W)")  # a word of at most 60 bytes, and the byte after it


class Departure(NamedTuple):
    """The start of the word in which a reply left the text that it was copying."""

    source: Source
    in_source: int
    in_reply: int

    @classmethod
    def find(cls, source: Source, in_source: int, reply: bytearray, in_reply: int) -> "Departure":
        """The two places are those of the first byte in which the reply differs from the source."""
        word = _WORD_AT_END.search(reply[max(in_reply - 60, 0) : in_reply])
        back = len(word[0] if word else b"")
        return cls(source, max(in_source - back, 0), in_reply - back)

    def is_decided(self, reply: bytearray) -> bool:
        """Return whether the reply has finished the word."""
        return not _WORD_AT_END.fullmatch(reply, self.in_reply)

    def renamed_source(self, reply: bytearray) -> Source | None:
        """Return the source with the reply's word throughout, if the reply only replaced one word by another."""
        old, new = _WORD_AND_NEXT.match(self.source.text, self.in_source), _WORD_AND_NEXT.match(reply, self.in_reply)
        if not (old and new and old[1] != new[1] and old[2] == new[2]):
            return None
        nearby = bytes(self.source.text[max(self.in_source - _REACH, 0) : self.in_source + _REACH])
        return self.source._replace(text=re.sub(rb"\b%b\b" % old[1], bytes(new[1]), nearby))
