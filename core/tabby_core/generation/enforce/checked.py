"""Enforcement by checking what comes back, whatever the engine was told.

A block of calls that is forced, or may hold a strict call, is held back until it has ended. So is a constrained answer
that the engine writes freely. A part that is valid goes out. One that is not is generated once more, and after that the
request fails with status 502. An answer that the engine was told to constrain streams for as long as it fits.
"""

import json
from functools import partial

from tabby_core.api import (
    Arguments,
    CallEnd,
    CallStart,
    Content,
    Done,
    Engine,
    EngineError,
    Event,
    Job,
    Tool,
)
from tabby_core.generation.enforce.base import Submit
from tabby_core.generation.enforce.engine_grammar import EngineGrammar
from tabby_core.generation.enforce.grammars import answer_checker, field_of, is_loosened
from tabby_core.generation.enforce.job_chain import JobChain, NextJob
from tabby_core.generation.enforce.openings import (
    Opening,
    answer_opening,
    arguments_constraint,
    forced_call,
    has_begun_answer,
)
from tabby_core.generation.requirements import ReplyRequirements
from tabby_core.models.token_tables import TokenTables
from tabby_core.syntax.literals import lead_marker
from tabby_core.syntax.validation import fits_tool
from tabby_core.syntax.writer import WrittenCall, write_up_to_arguments
from tabby_core.threads import run_in_worker


class CheckAndRetry(EngineGrammar):
    """Tells the engine the same as `EngineGrammar` does, and checks its output."""

    def bind(self, job: Job) -> Submit:
        return _CheckedChain(self._needs, self._plan, self._engine, self._token_tables, job).submit


class _AnswerCheck:
    """Follows the answer's text through its constraint."""

    def __init__(self, needs: ReplyRequirements, *, streams: bool) -> None:
        assert needs.constraint
        self.streams = streams  # the engine was told the constraint
        self.constraint = needs.constraint
        self.fits = True  # so far
        self.can_retry = not (streams or has_begun_answer(needs))
        self.matcher = answer_checker(needs.constraint).matcher()

    def add(self, text: str) -> None:
        is_trailing_space = text.isspace() and self.matcher.is_complete and self.constraint.kind == "json_schema"
        self.fits = self.fits and (is_trailing_space or self.matcher.consume(text.encode()))


class _CallCheck:
    """Collects a block of calls, which is all the calls with no plain text between them."""

    def __init__(self, needs: ReplyRequirements) -> None:
        self.valid: list[WrittenCall] = []  # the block's calls that have passed
        self.length = 0  # how many characters the block has so far
        self.tool = Tool("")  # of the latest call
        self._needs = needs
        self._tools = {tool.name: tool for tool in needs.tools}
        self._arguments: list[str] = []

    def add(self, event: Event) -> None:
        if isinstance(event, CallStart):
            self.tool, self._arguments = self._tools.get(event.name, Tool(event.name)), []
        elif isinstance(event, Arguments):
            self._arguments.append(event.text)

    def passes(self, end: CallEnd) -> bool:
        """Judge the call that has just ended. This may block. A call that was cut off passes, as it is dropped."""
        tool, format_ = self.tool, self._needs.format
        assert format_
        is_promised = tool.strict or self._needs.call_required
        if end.status != "complete":
            return end.status == "abandoned" or not is_promised
        arguments = json.loads("".join(self._arguments))
        if is_promised and not fits_tool(arguments, tool) and not is_loosened(format_, tool):
            return False
        self.valid.append(WrittenCall(self.tool.name, arguments))
        return True


class _CheckedChain(JobChain):
    def __init__(
        self, needs: ReplyRequirements, opening: Opening, engine: Engine, token_tables: TokenTables | None, job: Job
    ):
        super().__init__(needs, opening, engine, token_tables, job)
        is_told = bool(opening.grammar or opening.constraint)
        self._answer = _AnswerCheck(needs, streams=is_told) if needs.constraint and not needs.call_required else None
        self._calls = _CallCheck(needs) if needs.call_required or any(tool.strict for tool in needs.tools) else None
        self._may_force_call = needs.call_required and opening.grammar is not None  # in case the engine ignores that
        self._block_began_in_prompt = bool(self.parser.tentative_call or self.parser.in_call or self.parser.header)
        self._opening = opening
        self._retried: set[int] = set()  # the number of each call that has been generated a second time
        self._passed = 0  # how many calls before the open block have passed
        self._resume_after_arguments = False
        self._has_text = False  # the model has written some of an answer
        for event in self.first_events:
            self._add(event)

    async def read(self, text: str) -> NextJob | None:
        calls, unread = self._calls, len(text)
        for piece in self.parser.pieces(text) if calls else [text]:
            unread -= len(piece)
            if calls:
                calls.length += len(piece)
            if not await self._check(self.parser.feed(piece)):
                return await self._call_again(unread)
            if calls and self.parser.in_plain_text:
                self._passed += len(calls.valid)
                calls.valid, calls.length, self._block_began_in_prompt = [], 0, False
        if self._has_text and self._owes_call():
            return await self._force_call()
        answer = self._answer
        if answer and not answer.fits and not self.needs.tools:  # with tools, text may precede a call
            return await self._answer_again()
        holds_answer = answer and not self.parser.in_reasoning and not (answer.streams and answer.fits)
        holds_block = calls and (calls.length or (self._owes_call() and not self.parser.in_reasoning))
        if not (holds_answer or holds_block or self.may_end_reasoning()):
            self.release()
        return None

    async def finish(self, done: Done) -> NextJob | None:
        if done.reason == "stop" and self._resume_after_arguments:
            # The engine stopped at the end of its constraint, and the model may have had more calls to make.
            self._resume_after_arguments = False
            return NextJob()
        if not self.sent and self.held_text() in self.choices:
            return await super().finish(done)
        is_cut_off = done.reason == "length"
        if not await self._check(self.parser.finish(cut_off=is_cut_off)):
            return await self._call_again(0)
        if self._owes_call() and not is_cut_off:
            return await self._force_call()
        if (answer := self._answer) and not (answer.fits and (is_cut_off or answer.matcher.is_complete)):
            return await self._answer_again()
        return await super().finish(done)

    async def _check(self, events: list[Event]) -> bool:
        """Return False at the first strict or forced call that is invalid."""
        for event in events:
            self._add(event)
            self._has_text = self._has_text or (isinstance(event, Content) and not event.text.isspace())
            calls = self._calls
            if (
                calls
                and isinstance(event, CallEnd)
                and not await run_in_worker(partial(calls.passes, event), compiles_grammars=True)
            ):
                return False
        return True

    def _add(self, event: Event) -> None:
        if isinstance(event, CallStart):
            self._answer = None  # a reply that makes a call needs no answer
        elif isinstance(event, Content) and self._answer:
            self._answer.add(event.text)
        if self._calls:
            self._calls.add(event)

    def _owes_call(self) -> bool:
        return self._may_force_call and not self.parser.calls

    async def _force_call(self) -> NextJob:
        """Drop what an engine that ignored its grammar wrote in place of a call, and write the call's opening."""
        await self._keep_only_reasoning()
        self._may_force_call = False
        self._calls = _CallCheck(self.needs)
        return NextJob(forced_call(self.needs, self.parser, frozenset()).text)

    async def _keep_only_reasoning(self) -> None:
        last_thought, closer, _ = self.held_text().partition(self.needs.closer or "\0")
        await self.replace_held(last_thought if closer else "")

    async def _call_again(self, unread: int) -> NextJob:
        """Drop the held block, and write it anew up to the arguments of the call that failed."""
        needs, calls = self.needs, self._calls
        assert calls
        assert needs.format
        number = self._passed + len(calls.valid)
        if number in self._retried:
            kind = "strict tool" if calls.tool.strict else "tool"
            message = f"the model's arguments for the {kind} '{calls.tool.name}' do not fit its schema"
            raise EngineError(f"{message}, and the engine did not enforce it", status=502)
        held, tool = self.held_text(), calls.tool
        block = write_up_to_arguments(needs.format, calls.valid, tool.name)
        await self.replace_held(held[: max(len(held) - unread - calls.length, 0)])
        self._retried.add(number)
        calls.valid, calls.length, self._may_force_call = [], 0, False
        if self._block_began_in_prompt:
            written = self.in_prompt + "".join(self.sent)
            overlap = next(size for size in range(len(block), -1, -1) if written.endswith(block[:size]))
            if not overlap:
                return NextJob()  # the client spelled the opening in its own way, so the job is simply repeated
            block = block[overlap:]
        elif (messages := needs.format.messages) and self.parser.header is None:
            if needs.format.named_by_header or self.parser.in_reasoning:
                block = needs.end_of_reasoning(answer_next=False) + block
            else:
                block = block.partition(messages.body)[2]  # the call's message is open already
        elif lead_marker(needs.format) and self.parser.has_answer:
            block = needs.format.lead + block
        constraint = arguments_constraint(needs, tool, self._opening.enforceable)
        self._resume_after_arguments = constraint is not None and needs.parallel and needs.format.parallel
        return NextJob(block, constraint)

    async def _answer_again(self) -> NextJob:
        """Drop the held answer, and generate it under the engine's constraint."""
        answer = self._answer
        assert answer
        if answer.constraint.kind not in self._opening.enforceable or not answer.can_retry:
            field = field_of(answer.constraint)
            raise EngineError(f"the answer does not fit {field}, and the engine did not enforce it", status=502)
        await self._keep_only_reasoning()
        self._answer, self._calls, self.budget = _AnswerCheck(self.needs, streams=True), None, None
        return NextJob(answer_opening(self.needs, self.parser), answer.constraint)
