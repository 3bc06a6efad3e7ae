"""Decides, between an engine's steps, which tokens one sequence may write next.

A sequence is always in one of two modes. In free text, which is reasoning or prose, a parser follows the output and
nearly every token is allowed. Under a grammar, matchers give the mask and the parser is not used. A grammar takes over
when free text can only be a call, or when reasoning ends and a reply is owed, which means that a forced call or a
constrained answer must follow. In either mode, a queue of tokens that the server writes itself comes first.

An engine may take tokens back. The parser is made of generators and cannot be copied, so the controller records restart
points where a new parser could take its place, and replays only the tokens since the last one.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass

from tabby_core.api import ApiError, EngineError
from tabby_core.generation.decoder import Decoder
from tabby_core.generation.enforce.call_start import CallStartDetector
from tabby_core.generation.enforce.grammars import Grammars
from tabby_core.generation.requirements import ReplyRequirements
from tabby_core.syntax.grammar.compiler import GrammarCompiler
from tabby_core.syntax.grammar.frame import calls_end_the_reply
from tabby_core.syntax.grammar.matcher import Matcher
from tabby_core.syntax.grammar.rules import GrammarError
from tabby_core.syntax.parser.reply import Parser

RESTART_INTERVAL = 16  # the fewest tokens between two restart points


@dataclass(slots=True)
class _State:
    """All that a controller knows of its sequence, apart from its parser and the matchers' positions."""

    matchers: tuple[Matcher, ...] = ()  # the grammars that the output still fits; none in free text
    reasoning_opener: Matcher | None = None  # one of the matchers, while the model may still begin to reason
    in_begun_call: bool = False  # the matcher covers one block of calls, and free text follows it
    in_reasoning: bool = False  # the last free text was reasoning
    owes_reply: bool = False  # a grammar must take over when the reasoning ends
    tail: str = ""  # the end of the reasoning, in which its closer may have begun
    reasoning_tokens: int = 0
    budget_spent: bool = False


@dataclass(frozen=True, slots=True)
class _RestartPoint:
    position: int  # how many tokens had been accepted
    state: _State
    matcher_lengths: tuple[int, ...]


@contextmanager
def _reporting_failures() -> Iterator[None]:
    try:
        yield
    except GrammarError as error:
        raise ApiError(f"the grammar failed during generation: {error}", code="grammar_error") from None


class MaskController:
    """The `Controller` of one job. `TokenMasks` makes it on a worker, and the engine's thread calls it."""

    def __init__(self, needs: ReplyRequirements, grammars: Grammars, compiler: GrammarCompiler) -> None:
        self._needs = needs
        self._grammars = grammars
        self._compiler = compiler
        self._masks = compiler.masks
        self._messages = needs.messages
        self._accepted: list[int] = []
        self._queue: deque[int] = deque()
        self._restart_points: list[_RestartPoint] = []
        self._start()

    @_reporting_failures()
    def mask(self) -> bytes | None:
        masks, matchers = self._masks, self._state.matchers
        if self._queue:
            allowed = masks.only([self._queue[0]])
        elif len(matchers) == 1:
            return matchers[0].mask()
        elif matchers:
            allowed = 0
            for matcher in matchers:
                allowed |= int.from_bytes(matcher.mask(), "little")
        elif self._state.owes_reply:
            allowed = masks.everything & ~self._banned_in_reasoning()
        else:
            return None
        return allowed.to_bytes(masks.size, "little")

    def surely_allows(self, token_id: int) -> bool:
        """Return True only if `mask` has this token. The step loop asks this first, as it can be far quicker."""
        pieces = self._compiler.tokenizer.pieces
        if self._queue or token_id >= len(pieces) or not pieces[token_id]:  # an unknown id would break a matcher
            return False
        # A matcher takes any spelling of the text that it forces, while its mask has only the usual one.
        return any(not matcher.forced() and matcher.allows(token_id) for matcher in self._state.matchers)

    def forced(self) -> list[int]:
        if self._queue:
            return list(self._queue)
        if len(self._state.matchers) != 1:
            return []
        (matcher,) = self._state.matchers
        return [self._compiler.stop_ids[0]] if matcher.is_finished else matcher.forced()

    @_reporting_failures()
    def accept(self, token_id: int) -> None:
        self._accepted.append(token_id)
        was_queued = bool(self._queue)
        if was_queued:
            self._queue.popleft()
        if token_id in self._compiler.stop_ids:
            return
        text = self._decoder.decode((token_id,))
        if not self._state.matchers:
            if self._parser.in_reasoning:
                self._state.reasoning_tokens += 1
            self._read_free_text(text)
        elif not was_queued:  # a queued token, such as the start of a message, comes before the grammar's text
            self._step_grammar(token_id)
        self._keep_budget()
        self._record_restart_point()

    def rewind(self, count: int) -> None:
        """Forget the last `count` tokens: go back to a restart point before them, and replay the tokens since."""
        length = len(self._accepted) - count
        points = self._restart_points
        while points and points[-1].position > length:
            points.pop()
        position = points[-1].position if points else 0
        replayed = self._accepted[position:length]
        del self._accepted[position:]
        self._queue.clear()
        if points:
            self._restore(points[-1])
        else:
            self._start()
        for token_id in replayed:
            self.accept(token_id)

    @_reporting_failures()
    def _start(self) -> None:
        """Go to the state before the first token, in which only the client's reply prefix has been read."""
        needs, grammars, prefix = self._needs, self._grammars, self._needs.reply_prefix
        state = self._state = _State(owes_reply=bool(grammars.replies))
        self._decoder = Decoder(self._compiler.tokenizer.pieces)
        self._use_parser(needs.new_parser())
        if not state.owes_reply:
            self._read_free_text(prefix)
        else:
            self._parser.feed(prefix)
            if not self._parser.in_reasoning:  # the grammars apply at once, to the prefix after any reasoning in it
                after_reasoning = prefix.rpartition(needs.closer)[2] if needs.closer else prefix
                self._begin_reply(after_reasoning)
                if grammars.reasoning_opener and not prefix.strip():  # the model may still choose to reason first
                    state.reasoning_opener = grammars.reasoning_opener.matcher()
                    state.matchers += (state.reasoning_opener,)
        self._keep_budget()

    def _use_parser(self, parser: Parser) -> None:
        grammar = self._grammars.begun_call
        self._parser = parser
        self._detector = CallStartDetector(self._needs, parser, grammar, self._compiler) if grammar else None

    def _banned_in_reasoning(self) -> int:
        """Return the bits of the tokens that reasoning may not have while a reply is owed.

        A stop token would end the output without that reply. A token that completes the closer and goes on would begin
        the reply before its grammar applies.
        """
        closer, tail = self._needs.closer, self._state.tail
        if not closer:
            return self._masks.stops
        # How much of the closer is written: 4, if the reasoning ends with `</th` and the closer is `</think>`.
        written = next(length for length in reversed(range(len(closer))) if tail.endswith(closer[:length]))
        return self._masks.stops | self._masks.running_past(closer[written:])

    def _read_free_text(self, text: str) -> None:
        """Follow free text, and hand over to a grammar where one must begin."""
        state, parser, closer = self._state, self._parser, self._needs.closer
        if self._detector is None:
            parser.feed(text)
        elif matcher := self._detector.feed(text):  # the detector feeds the parser, and has found that a call began
            self._begin_call(matcher)
            return
        if not state.owes_reply:
            return
        state.tail = (state.tail + text)[-(len(closer) + 1) :]
        if closer and state.tail.endswith(closer):
            self._begin_reply()
            if self._messages and not self._queue:  # the grammars begin at the next message's header
                self._force(self._messages.start)
        elif not (parser.in_reasoning or parser.tentative_call or parser.in_call or self._queue):
            # The model has left its reasoning without writing the closer.
            self._begin_reply(self._header_so_far())

    def _begin_call(self, matcher: Matcher) -> None:
        """Put the output under the grammar of a call that has begun in free text. `matcher` has read it so far."""
        state, format_ = self._state, self._needs.format
        assert format_
        state.matchers = (matcher,)
        state.in_begun_call = True
        state.in_reasoning = self._parser.reasoning_is_open
        self._queue.clear()
        # No free text follows if nothing marks the end of the calls, or if only one call is allowed.
        if calls_end_the_reply(format_) or not (self._needs.parallel and format_.parallel):
            state.in_begun_call = state.owes_reply = False  # the grammar holds up to the reply's end
        elif self._is_at_end(matcher):  # the text held the whole call
            self._end_call()

    def _begin_reply(self, written: str = "") -> None:
        """Put the rest of the output under the reply's grammars. `written` counts as its start, if it fits one."""
        state, replies = self._state, self._grammars.replies
        matchers = [self._compiler.after(reply, written) for reply in replies] if written.strip() else []
        begun = tuple(filter(None, matchers))
        state.matchers = begun or tuple(reply.matcher() for reply in replies)
        state.in_begun_call = state.owes_reply = False
        if self._messages and written and not begun:
            self._force(self._messages.end + self._messages.start)  # no grammar fits the message that has begun

    def _header_so_far(self) -> str:
        """Return the header that the model has begun. Past a header it is answering, so return the answer's."""
        if self._messages is None:
            return ""
        header = self._parser.header
        return self._messages.content + self._messages.body if header is None else header + self._parser.unread

    def _step_grammar(self, token_id: int) -> None:
        """Drop the matchers that refuse the token. Go back to free text once a call ends or reasoning opens."""
        state = self._state
        state.matchers = tuple(matcher for matcher in state.matchers if matcher.consume((token_id,)))
        if not state.matchers:
            raise EngineError("the engine chose a token that the grammar forbids")
        if state.in_begun_call:
            if self._is_at_end(state.matchers[0]):
                self._end_call()
        elif state.reasoning_opener in state.matchers and state.reasoning_opener.is_complete:
            state.matchers = ()
            state.reasoning_opener = None
            state.owes_reply = True
            self._use_parser(self._needs.parser_within(reasoning=True))

    def _is_at_end(self, matcher: Matcher) -> bool:
        """Return whether a block of calls has ended. Its grammar may also stop inside a value, where text can go on."""
        return matcher.is_complete and not matcher.allows(self._compiler.letter_id)

    def _end_call(self) -> None:
        state = self._state
        state.matchers = ()
        state.in_begun_call = state.owes_reply = False
        self._use_parser(self._needs.parser_within(reasoning=state.in_reasoning))

    def _keep_budget(self) -> None:
        """Queue the end of the reasoning, if it is over its budget and no character or marker is half written."""
        needs, state, parser = self._needs, self._state, self._parser
        if needs.budget is None or state.reasoning_tokens < needs.budget or state.matchers or not parser.in_reasoning:
            return
        if self._queue or parser.tentative_call or self._decoder.pending or (self._messages and parser.unread):
            return
        if not state.budget_spent:  # a model that reasons again does not get the message twice
            self._queue += self._compiler.tokenizer.encode_plain(needs.budget_message)
        # The answer is opened only if no grammar will do that. With tools, the model first gets one chance to call.
        answer_next = not state.owes_reply and (state.budget_spent or not needs.tools)
        self._force(needs.end_of_reasoning(answer_next=answer_next))
        state.budget_spent = True

    def _force(self, text: str) -> None:
        self._queue += self._compiler.encode(text)

    def _record_restart_point(self) -> None:
        state, points = self._state, self._restart_points
        position = len(self._accepted)
        last_position = points[-1].position if points else 0
        if position - last_position < RESTART_INTERVAL:
            return
        # `_restore` makes a new decoder and parser and has no queue, so none of them may be holding anything.
        if self._queue or self._decoder.pending or not (state.matchers or self._parser.is_idle):
            return
        if not state.matchers:
            state.in_reasoning = self._parser.in_reasoning
        points.append(_RestartPoint(position, copy(state), tuple(len(matcher.tokens) for matcher in state.matchers)))

    def _restore(self, point: _RestartPoint) -> None:
        self._state = copy(point.state)
        self._decoder = Decoder(self._compiler.tokenizer.pieces)
        self._use_parser(self._needs.parser_within(reasoning=point.state.in_reasoning))
        for matcher, length in zip(point.state.matchers, point.matcher_lengths, strict=True):
            matcher.rewind_to(length)
