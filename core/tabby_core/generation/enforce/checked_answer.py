"""Enforcement of an answer's constraint by checking what comes back, whatever the engine was told.

An answer that the engine writes freely is held back until it has ended. If it does not fit, it is generated once more,
and after that the request fails with status 502. An answer that the engine was told to constrain streams for as long as
it fits.
"""

from tabby_core.api import CallStart, Content, Done, Engine, EngineError, Event, Job
from tabby_core.generation.enforce.grammars import answer_checker, field_of
from tabby_core.generation.enforce.job_chain import JobChain, NextJob
from tabby_core.generation.enforce.openings import Opening, answer_opening, has_begun_answer
from tabby_core.generation.requirements import ReplyRequirements
from tabby_core.models.token_tables import TokenTables


class _AnswerCheck:
    """Follows the answer's text through its constraint."""

    def __init__(self, needs: ReplyRequirements, *, streams: bool) -> None:
        assert needs.constraint
        self.streams = streams  # the engine was told the constraint
        self.constraint = needs.constraint
        self.fits = True  # so far
        # Text that has streamed cannot be taken back, and an engine cannot constrain an answer that the client began.
        self.can_retry = not (streams or has_begun_answer(needs))
        self.matcher = answer_checker(needs.constraint).matcher()

    def add(self, text: str) -> None:
        is_trailing_space = text.isspace() and self.matcher.is_complete and self.constraint.kind == "json_schema"
        self.fits = self.fits and (is_trailing_space or self.matcher.consume(text.encode()))


class CheckedChain(JobChain):
    """The jobs of a reply whose answer is checked."""

    def __init__(
        self, needs: ReplyRequirements, opening: Opening, engine: Engine, token_tables: TokenTables | None, job: Job
    ) -> None:
        super().__init__(needs, opening, engine, token_tables, job)
        # The job may be under a grammar, the engine's own constraint or the server's masks.
        is_told = bool(job.grammar or job.constraint or job.controller)
        self._answer: _AnswerCheck | None = _AnswerCheck(needs, streams=is_told)  # None once a call has begun
        self._check(self.first_events)  # of the reply's start, which is in the prompt

    async def read(self, text: str) -> NextJob | None:
        """Check more text. Hold it back only if it is an answer that does not stream, or that no longer fits."""
        self._check(self.parser.feed(text))
        answer = self._answer
        if answer and not answer.fits and not self.needs.tools:  # with tools, text may precede a call
            return await self._answer_again(answer)
        must_wait = answer and not (answer.streams and answer.fits)
        holds_answer = must_wait and not self.parser.in_reasoning
        if not (holds_answer or self.may_end_reasoning()):
            self.release()
        return None

    async def finish(self, done: Done) -> NextJob | None:
        """Generate the answer again unless it fits and is whole. One that the token limit cut off need only fit."""
        is_cut_off = done.reason == "length"
        self._check(self.parser.finish(cut_off=is_cut_off))
        answer = self._answer
        if answer and not (answer.fits and (is_cut_off or answer.matcher.is_complete)):
            return await self._answer_again(answer)
        return await super().finish(done)

    def _check(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, CallStart):
                self._answer = None  # a reply that makes a call needs no answer
            elif isinstance(event, Content) and self._answer:
                self._answer.add(event.text)

    async def _answer_again(self, answer: _AnswerCheck) -> NextJob:
        """Drop the held answer, and return a job that writes it under the engine's constraint. Failing that, raise."""
        if not (answer.can_retry and answer.constraint.kind in self.engine.constraints):
            field = field_of(answer.constraint)
            raise EngineError(f"the answer does not fit {field}, and the engine did not enforce it", status=502)
        closer, held = self.needs.closer, self.held_text()
        thought = held.partition(closer)[0] if closer and closer in held else ""
        if thought and not (await self.parse_sent(thought)).in_reasoning:  # an answer may mention </think> too
            thought = ""
        await self.replace_held(thought)
        self._answer = _AnswerCheck(self.needs, streams=True)
        self.budget = None
        return NextJob(answer_opening(self.needs, self.parser), answer.constraint)
