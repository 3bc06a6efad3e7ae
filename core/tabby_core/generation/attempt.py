"""Turns the chunks that an engine puts out for one try of a reply into events, and counts their tokens."""

import time
from collections.abc import Iterable
from itertools import starmap

from tabby_core.api import (
    CallEnd,
    CallStart,
    Chunk,
    Content,
    Done,
    EngineError,
    Event,
    GenerationRequest,
    IdLogprob,
    Logprobs,
    RawOutput,
    RawPrompt,
    TokenLogprob,
    Trace,
    Usage,
)
from tabby_core.generation.decoder import Decoder
from tabby_core.generation.preparation import PreparedRequest
from tabby_core.generation.raw_output import RawOutputReporter
from tabby_core.generation.submitting import Submission
from tabby_core.models.engine_queue import WatchedOutput

# An engine without masks may write on after the one call that the request has forced. It gets this many more chunks in
# which to stop by itself, because only then does it report its usage.
_CHUNKS_OF_GRACE = 16
_LOWEST_LOGPROB = -9999.0  # stands for minus infinity, which JSON lacks


class Attempt:
    """One try. It is made on a worker, where its parser reads the reply's start, and then used on the event loop."""

    def __init__(self, request: GenerationRequest, prepared: PreparedRequest, submission: Submission) -> None:
        self.prepared = prepared
        self.submission = submission
        self.parser = prepared.needs.new_parser() if prepared.chat else None  # a raw prompt's output is not parsed
        self.written = prepared.needs.reply_prefix + prepared.enforcer.opening  # the reply's start, in the prompt
        self.first_token: float | None = None  # the time at which it came
        self.done: Done | None = None
        self.texts: list[str] = []  # the raw output, if it is kept
        self.call_ids: list[str] = []
        self._traces = request.trace
        token_tables = prepared.token_tables
        shows_all = isinstance(request.prompt, RawPrompt) and request.prompt.show_special_tokens
        self._pieces = token_tables.tokenizer.pieces if token_tables else ()
        parsed_pieces = token_tables.visible_pieces if token_tables and not shows_all else self._pieces
        self._decoder = Decoder(parsed_pieces)
        self._stem = prepared.enforcer.stem  # the end of a healed prompt, as far as the output has yet to repeat it
        self._tokens = self._reasoning_tokens = 0
        self._grace_chunks_left: int | None = None  # None until the one forced call has ended
        self._raw = RawOutputReporter(self._pieces, parsed_pieces, self._stem) if request.raw_output else None
        self.first_events = self._note_calls(self.parser.prime(self.written)) if self.parser and self.written else []
        if self._raw and self.written:
            self.first_events.insert(0, RawOutput("supplied", self.written))

    def open(self, output: WatchedOutput, *, keeps_output: bool) -> None:
        """Take the queue into which the engine will write. `keeps_output` fills `texts` and `call_ids`."""
        self.output = output
        self._keeps_output = keeps_output

    @property
    def is_over(self) -> bool:
        """Whether nothing more is wanted from the engine."""
        return self._grace_chunks_left == 0 or (self.parser is not None and self.parser.stopped)

    @property
    def has_its_call(self) -> bool:
        """Whether its one forced call has ended, so that further text is not parsed."""
        return self._grace_chunks_left is not None

    @property
    def usage(self) -> Usage:
        output, ids = self.output, self.prepared.prompt.token_ids
        done = self.done or Done("stop", output.cached_tokens)  # a stand-in while the try is still running
        reported_tokens = done.prompt_tokens or output.prompt_tokens or 0
        # A remote engine may be the only one that knows how many tokens an image takes.
        has_counted_images = self.prepared.media and reported_tokens
        prompt_tokens = reported_tokens if ids is None or has_counted_images else len(ids)
        completion_tokens = self._tokens if done.completion_tokens is None else done.completion_tokens
        # Some counts are the engine's and some the server's, so a part could exceed its whole.
        cached = min(done.cached_tokens, prompt_tokens)
        reasoning = min(self._reasoning_tokens, completion_tokens)
        return Usage(prompt_tokens, completion_tokens, cached, reasoning, output.drafted_tokens, output.accepted_tokens)

    def read(self, chunk: Chunk) -> list[Event]:
        return self._raw.report(chunk) + self._parse(chunk) if self._raw else self._parse(chunk)

    def unparsed_events(self, items: Iterable[object]) -> list[Event]:
        """Return the events for what the engine has put out beyond the text that was read, such as its stop token."""
        if self._raw is None:
            return []
        chunks = (Chunk(text=item.stop_token) if isinstance(item, Done) else item for item in items)
        return [event for chunk in chunks if type(chunk) is Chunk for event in self._raw.report(chunk, is_parsed=False)]

    def end(self, done: Done, *, was_stopped: bool) -> list[Event]:
        """Return the last events. With `was_stopped`, the server has ended the try, and wants no more of its text."""
        # The server already had all that it wanted, so it does not matter if the engine then ended with "length".
        if self.is_over or self.has_its_call or was_stopped:
            done = Done("stop", done.cached_tokens, done.prompt_tokens, done.completion_tokens)
        self.done = done
        if self.parser is None:
            return []
        last = self.parser.finish(cut_off=done.reason == "length" or was_stopped)
        return _traces_of(last) if self.has_its_call or was_stopped else self._note_calls(last)

    def _parse(self, chunk: Chunk) -> list[Event]:
        text = self._decoder.decode(chunk.token_ids) if chunk.text is None else chunk.text
        count = len(chunk.token_ids) or (1 if text else 0)  # text without ids counts as one token
        if self.first_token is None and count:
            self.first_token = time.monotonic()
        self._tokens += count
        if self._stem:
            text = self._after_stem(text)
        if self._grace_chunks_left is not None:  # the forced call has ended, so this text is only kept and traced
            self._grace_chunks_left -= 1
            self.texts.append(text)
            return _traces_of(self.parser.feed(text)) if self._traces and self.parser else []
        parser = self.parser
        if parser is not None:
            if parser.in_reasoning:
                self._reasoning_tokens += count
            events = parser.feed(text)
        elif not text:
            events = []
        else:
            events = [Content(text), Trace("content", text)] if self._traces else [Content(text)]
        if self._keeps_output:
            self.texts.append(text)
            events = self._note_calls(events)
        return [Logprobs(list(map(self._logprob, chunk.logprobs))), *events] if chunk.logprobs else events

    def _after_stem(self, text: str) -> str:
        stem = self._stem
        if not (stem.startswith(text) or text.startswith(stem)):
            raise EngineError("the engine ignored the grammar that holds the model to the end of its prompt")
        self._stem = stem[len(text) :]
        return text[len(stem) :]

    def _note_calls(self, events: list[Event]) -> list[Event]:
        """Record the calls' ids. If the reply must end with its first call, keep only the traces after that call."""
        for index, event in enumerate(events):
            if type(event) is CallStart:
                self.call_ids.append(event.id)
            elif type(event) is CallEnd and event.status != "abandoned" and self.prepared.enforcer.stop_after_call:
                self._grace_chunks_left = _CHUNKS_OF_GRACE
                return events[: index + 1] + _traces_of(events[index + 1 :])
        return events

    def _logprob(self, entry: IdLogprob | TokenLogprob) -> TokenLogprob:
        """Return the entry with bytes in place of token ids, and with numbers that JSON can hold."""
        piece = Decoder(self._pieces).piece

        def scored(token: int | bytes, logprob: float) -> tuple[bytes, float]:
            token_bytes = token if isinstance(token, bytes) else piece(token)
            return token_bytes, max(_LOWEST_LOGPROB, logprob)

        chosen = entry.token if isinstance(entry, TokenLogprob) else entry.token_id
        return TokenLogprob(*scored(chosen, entry.logprob), tuple(starmap(scored, entry.alternatives)))


def _traces_of(events: list[Event]) -> list[Event]:
    return [event for event in events if type(event) is Trace]
