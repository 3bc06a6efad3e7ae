"""An engine that wants to write a given text, and obeys its controller as a real one does."""

import random
from functools import cache, lru_cache

import numpy as np
import tokenizers
from cachetools import LRUCache

from tabby_core.api import ApiError, Backend, Chunk, Done, Engine, hookimpl
from tabby_core.models.files.tokenizer import read_tokenizer
from tabby_core.syntax.literals import tags

_TOKENIZERS = LRUCache(2)  # most tests have the same one


def add_markers(folder, format_, reasoning=("<think>", "</think>")):
    """Make a format's markers tokens of the folder's tokenizer, every second one special."""
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    markers = [*tags(format_), *reasoning]
    if "DSML" in str(format_.call):
        markers = ["｜DSML｜", *reasoning]  # as in the real tokenizer, where a marker begins with an ordinary <
    for index, marker in enumerate(markers):
        tokenizer.add_tokens([tokenizers.AddedToken(marker, special=index % 2 == 0, normalized=False)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return markers


class PuppetBackend(Backend):
    """Once a mask forbids its text, or the text is used up and it may not stop, it goes on at random."""

    name = "puppet"

    def __init__(self):
        self.wish = ""
        self.later_wishes = []  # for the jobs after the next one; the last one stays
        self.fought = False  # whether the last job had to leave its text
        self.written = ""
        self.job = None

    def score(self, source, settings):
        return 1

    def read_tokenizer(self, source):
        content = hash((source.folder / "tokenizer.json").read_bytes())
        if content not in _TOKENIZERS:
            _TOKENIZERS[content] = read_tokenizer(source.folder)
        return _TOKENIZERS[content]

    def load(self, source, facts, settings, progress):
        return _Puppet(self, self.read_tokenizer(source))

    @hookimpl
    def tabby_backends(self):
        return [self]


@lru_cache(2)
def _vocabulary_of(tokenizer):
    """Return the id of each piece, and the ids of the single letters."""
    ids = {piece: id_ for id_, piece in enumerate(tokenizer.pieces)}
    return ids, [id_ for piece, id_ in ids.items() if len(piece) == 1 and piece.isascii() and piece not in b"\t\r"]


class _Puppet(Engine):
    takes_controller = True
    context_length = 10**6

    def __init__(self, backend, tokenizer):
        self.backend = backend
        self.tokenizer = tokenizer
        self.encode = cache(tokenizer.encode)  # it writes the same text for many requests
        self.ids, self.letters = _vocabulary_of(tokenizer)
        self.closers = [self.ids[piece] for piece in (b"<", b"/", b'"', b"}", b")", b"]") if piece in self.ids]

    async def submit(self, job, output):
        self.backend.job, self.backend.fought = job, False
        written = []
        try:
            output.put(self.write(job, written, output))
        except ApiError as error:
            output.put(error)
        self.backend.written = b"".join(self.tokenizer.pieces[id_] for id_ in written).decode(errors="replace")
        if self.backend.later_wishes:
            self.backend.wish = self.backend.later_wishes.pop(0)

    def write(self, job, written, output):
        rest, generator = self.backend.wish.encode(), random.Random(0)
        while len(written) < job.max_tokens:
            mask = job.controller.mask() if job.controller else None
            wished = self.wished(rest) if rest else sorted(job.stop_token_ids)
            token = next((id_ for id_ in wished if not mask or mask[id_ >> 3] >> (id_ & 7) & 1), None)
            if token is None:
                self.backend.fought, rest = True, b""
                token = self.any_of(mask, job, generator)
            if job.controller:
                job.controller.accept(token)
            if token in job.stop_token_ids:
                return Done("stop")
            rest = rest[len(self.tokenizer.pieces[token]) :]
            written.append(token)
            output.put(Chunk([token]))
        return Done("length")

    def wished(self, rest):
        """The tokenizer's own next token, and then any other that fits."""
        own = self.encode(rest[:80].decode(errors="ignore"))[:1]
        yield from (id_ for id_ in own if (piece := self.tokenizer.pieces[id_]) and rest.startswith(piece))
        yield from (self.ids[rest[:end]] for end in range(min(len(rest), 40), 0, -1) if rest[:end] in self.ids)

    def any_of(self, mask, job, generator):
        bits = np.frombuffer(mask or b"\xff" * len(self.tokenizer.pieces), np.uint8)
        allowed = np.unpackbits(bits, bitorder="little")
        closers = self.closers if generator.random() < 0.7 else []
        for candidates in (job.stop_token_ids, closers, self.letters):
            if options := [id_ for id_ in candidates if allowed[id_]]:
                return generator.choice(options)
        return generator.choice(np.flatnonzero(allowed).tolist())

    async def close(self):
        pass
