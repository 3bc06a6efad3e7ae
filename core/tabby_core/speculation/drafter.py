"""Finds the longest suffix of a reply in its sources, and proposes the text that follows it there.

The search is over bytes and not tokens, because the same text has other tokens once it is escaped or indented. It uses
`bytes.rfind`, which needs no index to be built for each request. While a long copy goes on, there is no search at all.
"""

import re
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import NamedTuple

from tabby_core.api import Draft, Tokenizer
from tabby_core.speculation.chances import AcceptanceRates, Doubt, Situation
from tabby_core.speculation.renames import Departure
from tabby_core.speculation.sources import Source, escaped

_SUFFIX_LENGTHS = (3, 4, 6, 8, 10, 13, 16, 24, 32, 48, 64)  # in bytes; a search tries these in turn
_LENGTH_OF_A_COPY = 13  # a shorter match may be a coincidence
_PROMISING_LENGTH = 10  # after a shorter match, only a few tokens are worth encoding
_FEW_TOKENS = 5
_LOWEST_CHANCE = 0.05
_BYTES_PER_TOKEN = 6  # more than most tokens have
_DIFFERS_BY_FORM = re.compile(rb'[\\"\n\t\r\d]')
_OPENS_STRING = re.compile(rb'(?:"\s?:|\w=)\s?"')  # such as `"path": "` or `path="`
_OPENS_OBJECT_IN_STRING = re.compile(rb'"\s?:\s?"\{(?:\\n| )*\\"')  # such as `"arguments": "{\"`
_BEFORE_VALUE = re.compile(rb"""(?:"\s?:\s?"?|\w=["']|\w"?>\n?)$""")  # such as `": `, `a="` or `key>`
_LOOKBACK = 8  # how many bytes before a token are searched for `_BEFORE_VALUE`


class _Match(NamedTuple):
    source: Source
    end: int  # where the copy goes on
    length: int  # how many bytes before that agree with the reply


class CopyingDrafter:
    """The `Drafter` of one job. `ModelDrafting` makes it on a worker, and the engine's thread calls it."""

    def __init__(
        self,
        prompt: str,
        sources: Sequence[Source],
        tokenizer: Tokenizer,
        rates: AcceptanceRates,
        on_finish: Callable[[bytes], None],
    ) -> None:
        self._tokenizer = tokenizer
        self._rates = AcceptanceRates(rates)
        self._on_finish = on_finish
        self._prompt_end = prompt[-_SUFFIX_LENGTHS[-1] :].encode()
        self._reply, self._escaped_reply = bytearray(), bytearray()
        sources = [Source("reply", self._reply), Source("reply", self._escaped_reply, is_escaped=True), *sources]
        # Of equally long matches the first wins, so there is one order for inside a JSON string and one for outside.
        self._sources = {
            in_string: sorted(sources, key=lambda source: (source.kind != "syntax", source.is_escaped != in_string))
            for in_string in (False, True)
        }
        self._in_string = False  # the reply seems to be inside a quoted string
        self._escapes_twice = False
        self._tokens_read = 0
        self._match: _Match | None = None
        self._last_long_match: _Match | None = None
        self._departure: Departure | None = None  # the word in which the reply left its copy, until that word ends
        self._renamed: Source | None = None  # the text being copied, with the words that the reply has replaced
        self._proposed: list[tuple[int, Situation]] = []  # the last draft, from which `_read` learns what was right
        self._has_split_token = False  # the last token was not the drafted one, although its text follows the copy

    def propose(self, output: Sequence[int], most: int) -> Draft:
        """Draft the text after the best match, as far as the chance that all of it is right stays high enough."""
        self._read(output)
        if self._match is None or self._match.length < _SUFFIX_LENGTHS[-1]:  # a longer match may exist
            self._match = self._search()
        if self._match is None:
            return Draft()
        source, copy_start, matched_bytes = self._match
        is_promising = matched_bytes >= _PROMISING_LENGTH or source.kind == "syntax"
        size = _BYTES_PER_TOKEN * (most + 1 if is_promising else _FEW_TOKENS)
        text, _, _ = bytes(source.text[copy_start : copy_start + size]).partition(b"\0")  # a zero byte ends a copy
        tokens = self._encode(text)
        if len(text) == size:
            tokens = tokens[:-1]  # the last one may have been cut short

        chance = 1.0  # that every token so far is right
        chances = []
        position = copy_start  # the token's offset in the source
        preceding_text = self._ending(_LOOKBACK)
        for token in tokens[:most]:
            piece = self._tokenizer.pieces[token]
            doubt: Doubt | None = None
            if position == copy_start and self._has_split_token:
                doubt = "split"
            elif not source.call_ends.isdisjoint(range(position, position + len(piece))):
                doubt = "next call"
            elif _BEFORE_VALUE.search(preceding_text):
                doubt = "value"
            situation = Situation.of(source.kind, matched_bytes, doubt)
            # A token too unlikely to draft is recorded too, or else a rate that is too low could never rise again.
            self._proposed.append((token, situation))
            chance *= self._rates.chance(situation)
            if chance < _LOWEST_CHANCE:
                break
            chances.append(chance)
            position += len(piece)
            matched_bytes += len(piece)  # the next token counts only if this one is right, which lengthens the match
            preceding_text = (preceding_text + piece)[-_LOOKBACK:]
        return Draft(tokens[: len(chances)], chances)

    def finish(self, output: Sequence[int]) -> None:
        self._read(output)
        self._on_finish(bytes(self._reply))

    def _read(self, output: Sequence[int]) -> None:
        """Add the new tokens to the reply, and see how far the last proposal was right."""
        if len(output) < self._tokens_read:  # the engine has taken tokens back
            del self._reply[:], self._escaped_reply[:]
            self._tokens_read, self._match, self._departure, self._proposed = 0, None, None, []
        new = output[self._tokens_read :]
        self._tokens_read = len(output)
        ends_in_a_miss = self._judge_proposal(new) == len(new) - 1
        pieces = self._tokenizer.pieces
        text = b"".join(pieces[token] for token in new if token < len(pieces))
        self._reply += text
        self._escaped_reply += escaped(text)
        # A quoted string has no raw line break, so one ends it. The extra bytes find an opening that began earlier.
        _, newline, line = self._ending(len(text) + 4).rpartition(b"\n")
        self._in_string = bool(_OPENS_STRING.search(line)) or (self._in_string and not newline)
        if not self._escapes_twice and _OPENS_OBJECT_IN_STRING.search(self._ending(len(text) + 24)):
            self._add_twice_escaped_prompt()
        if self._match:
            self._follow(self._match, text)
        self._has_split_token = ends_in_a_miss and self._match is not None
        if self._departure and self._departure.is_decided(self._reply):
            self._renamed, self._departure = self._departure.renamed_source(self._reply) or self._renamed, None

    def _judge_proposal(self, written: Sequence[int]) -> int | None:
        """Learn from the tokens that followed the last draft. Return the index of the first that differs, if any."""
        proposal, self._proposed = self._proposed, []
        for index, (token, (proposed, situation)) in enumerate(zip(written, proposal, strict=False)):
            self._rates.record(situation, token == proposed)
            if token != proposed:
                return index
        return None

    def _add_twice_escaped_prompt(self) -> None:
        """Some models write a call's arguments as JSON inside a string, so a copy in them is escaped twice."""
        self._escapes_twice = True
        sources = self._sources[True]  # those for inside a string
        once = [source for source in sources if source.kind == "prompt" and source.is_escaped]
        twice = [source._replace(text=escaped(bytes(source.text))) for source in once]
        self._sources[True] = sorted(twice + sources, key=lambda source: source.kind != "syntax")

    def _follow(self, match: _Match, text: bytes) -> None:
        """Extend the match over the reply's new text, or take note of where the reply left it."""
        source, end, length = match
        pairs = zip_longest(text, source.text[end : end + len(text)])
        same = next((index for index, (written, copied) in enumerate(pairs) if written != copied), len(text))
        match = _Match(source, end + same, length + same)
        self._match = match if same == len(text) else None
        if match.length >= _SUFFIX_LENGTHS[-1]:
            self._last_long_match = match
        if self._match is None and match.length >= _LENGTH_OF_A_COPY and source.kind == "prompt":
            self._departure = Departure.find(source, match.end, self._reply, len(self._reply) - len(text) + same)

    def _ending(self, length: int) -> bytes:
        return (self._prompt_end + self._reply[-length:])[-length:]

    def _search(self) -> _Match | None:
        """Return the longest match for the reply's end that has more text after it. Of equal ones, the first wins."""
        ending = self._ending(_SUFFIX_LENGTHS[-1])
        best = self._match if self._match and _goes_on(self._match.source, self._match.end) else None
        if self._renamed:
            best = _longer_match(self._renamed, ending, best)
        # After a small change, a copy usually resumes close to where it broke off.
        if last := self._last_long_match:
            best = _longer_match(last.source, ending, best, resume_at=last.end)
        has_searched_prompt = False
        for source in self._sources[self._in_string]:
            if source.kind == "prompt":
                # A search that fails reads the whole text, and would fail in the prompt's other forms too.
                if has_searched_prompt and _is_alike_in_all_forms(ending, best):
                    continue
                has_searched_prompt = True
            best = _longer_match(source, ending, best)
        return best

    def _encode(self, data: bytes) -> list[int]:
        """Return tokens that spell this text or a start of it, or none if the tokenizer would change the text."""
        tokenizer, text = self._tokenizer, data.decode(errors="ignore")
        for encode in (tokenizer.encode, tokenizer.encode_plain):  # the first knows markers, but may add a space
            tokens = encode(text)
            if data.startswith(b"".join(tokenizer.pieces[token] for token in tokens)):
                return tokens
        return []


def _longer_match(source: Source, ending: bytes, best: _Match | None, resume_at: int | None = None) -> _Match | None:
    """Return a match in this source that beats `best`, or else that. `resume_at` starts a search of 2,000 bytes."""
    text, stop = source.text, len(source.text) - 1  # something must follow a match, which rules out the reply's own end
    for length in _SUFFIX_LENGTHS:
        if best and length <= best.length:
            continue
        suffix = ending[-length:]
        start = text.rfind(suffix, 0, stop) if resume_at is None else text.find(suffix, resume_at, resume_at + 2000)
        if start < 0 or len(suffix) < length:
            break
        if _goes_on(source, start + length):
            best = _Match(source, start + length, length)
    return best


def _is_alike_in_all_forms(ending: bytes, best: _Match | None) -> bool:
    """Return whether the shortest suffix that could beat the best match is free of escapes and line numbers."""
    length = next((length for length in _SUFFIX_LENGTHS if not best or length > best.length), _SUFFIX_LENGTHS[-1])
    return not _DIFFERS_BY_FORM.search(ending[-length:])


def _goes_on(source: Source, position: int) -> bool:
    return source.text[position : position + 1] not in (b"", b"\0")
