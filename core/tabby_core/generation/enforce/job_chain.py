"""Joins several jobs into one reply, on an engine that takes no masks.

Such an engine cannot change its constraint in the middle of a job. So where the reply must change course, the chain
stops the job and submits another, whose prompt ends with the reply so far. That happens once a tool is chosen, when the
reasoning passes its budget, and when a subclass finds that the answer is wrong.

The chain reads each job from `_inner`, and writes to `output`, where the request sees a single job. It holds chunks
back until `read` (after each chunk) or `finish` (after each job) releases them. Either may also return a `NextJob`.
"""

import asyncio
from dataclasses import dataclass
from functools import partial

from msgspec import structs

from tabby_core.api import ApiError, Chunk, Constraint, Done, Engine, EngineError, Job, Output
from tabby_core.generation.decoder import Decoder
from tabby_core.generation.enforce.openings import Opening
from tabby_core.generation.raw_output import SuppliedText
from tabby_core.generation.requirements import ReplyRequirements
from tabby_core.models.token_tables import TokenTables
from tabby_core.runtime.threads import run_in_worker
from tabby_core.syntax.markers import markers
from tabby_core.syntax.parser.reply import Parser


@dataclass(frozen=True)
class NextJob:
    """The decision to stop the present job and go on with another."""

    text: str = ""  # the server adds this to the reply first
    constraint: Constraint | None = None


class JobChain:
    """The jobs of one reply. An enforcer makes it on a worker thread, and it then runs on the event loop."""

    def __init__(
        self, needs: ReplyRequirements, opening: Opening, engine: Engine, token_tables: TokenTables | None, job: Job
    ) -> None:
        self.needs = needs
        self.engine = engine
        self._in_prompt = needs.reply_prefix + opening.text  # the part of the reply that the first prompt holds
        self.parser = needs.new_parser()
        self.first_events = self.parser.feed(self._in_prompt)
        self.budget = needs.budget
        self.held: list[Chunk] = []  # output that is not yet passed on
        self._sent: list[str] = []
        self._job = job
        self._whole_reply_grammar = opening.whole_reply
        self._choices = opening.choices
        self._token_tables = token_tables
        self._decoder = Decoder(token_tables.visible_pieces if token_tables else ())
        self._reasoning_tokens = 0
        self._sent_tokens = 0
        self._earlier_tokens = 0  # the tokens of earlier jobs, which the present job has in its prompt
        self._earlier_drafted = self._earlier_accepted = 0  # their counts of speculative decoding

    async def submit(self, output: Output) -> None:
        """Submit the first job, and start the task that follows it. Cancelling `output` stops both."""
        self.output = output
        self._inner = Output()
        output.on_cancel = self._inner.cancel
        await self.engine.submit(self._job, self._inner)
        task = asyncio.create_task(self._run())
        task.add_done_callback(lambda _task: self._inner.cancel())
        output.on_cancel = task.cancel

    async def read(self, text: str) -> NextJob | None:
        """Follow the text of the last held chunk, and release what may go out."""
        self.parser.feed(text)
        if not self.may_end_reasoning():
            self.release()
        return None

    async def finish(self, done: Done) -> NextJob | None:
        """Decide whether the reply goes on after the present job has ended."""
        self.release()
        choices, self._choices = self._choices, {}
        output = "".join(self._sent)
        if done.reason == "stop" and output in choices:  # the job only chose the tool
            return NextJob(constraint=choices[output])
        return None

    def may_end_reasoning(self) -> bool:
        """Return whether the held text may begin a call or the closer. It stays held, so the budget cannot cut it."""
        if not self.parser.in_reasoning:
            return False
        return bool(self.parser.tentative_call or markers(self.needs.closer).find(self.held_text()))

    def held_text(self) -> str:
        return "".join(chunk.text or "" for chunk in self.held)

    def release(self) -> None:
        for chunk in self.held:
            self._sent.append(chunk.text or "")
            self._sent_tokens += len(chunk.token_ids) or bool(chunk.text)  # text without ids counts as one token
            self.output.put(chunk)
        self.held = []

    async def replace_held(self, text: str) -> None:
        """Pass on this text in place of the held output, and let the parser read the reply as it then stands."""
        self.held = [Chunk(text=text)] if text else []
        self.release()
        self.parser = await self.parse_sent()

    async def parse_sent(self, more: str = "") -> Parser:
        """Return a new parser that has read the reply as far as it was passed on, and then `more`."""
        parser = self.needs.new_parser()
        await run_in_worker(lambda: parser.feed(self._in_prompt + "".join(self._sent) + more))
        return parser

    async def _run(self) -> None:
        """Pass output on, as fast as the client takes it, until the reply has ended or failed."""
        try:
            while (done := await self._take()) is None:
                await self.output.room()
            self.output.put(done)
        except ApiError as error:
            self.output.put(error)
        except Exception as error:
            self.output.put(EngineError(f"{type(error).__name__}: {error}"))

    async def _take(self) -> Done | None:
        """Handle what the present job has put out. Return the end of the whole reply, if it has come."""
        items = await self._inner.take()
        self._note_prompt(self._inner.prompt_tokens, self._inner.cached_tokens)
        self.output.drafted_tokens = self._earlier_drafted + self._inner.drafted_tokens
        self.output.accepted_tokens = self._earlier_accepted + self._inner.accepted_tokens
        for item in items:
            if isinstance(item, ApiError):
                raise item
            if isinstance(item, Done):
                self._note_prompt(item.prompt_tokens, item.cached_tokens)
                next_job = await self.finish(item)
                return await self._go_on(next_job) if next_job else self._whole_reply(item)
            text = self._decoder.decode(item.token_ids) if item.text is None else item.text
            self.held.append(Chunk(item.token_ids, text, item.logprobs))
            if self.parser.in_reasoning:
                self._reasoning_tokens += len(item.token_ids) or 1
            if next_job := await self.read(text) or self._keep_budget():
                return await self._go_on(next_job)
            if self.held:
                self.output.put(Chunk())  # an empty chunk shows that the engine is alive
        return None

    def _note_prompt(self, prompt_tokens: int | None, cached_tokens: int) -> None:
        """Record the counts of the first job's prompt, which are those that the reply's usage reports."""
        if not self._earlier_tokens:
            self.output.prompt_tokens = prompt_tokens or self.output.prompt_tokens
            self.output.cached_tokens = cached_tokens or self.output.cached_tokens

    def _keep_budget(self) -> NextJob | None:
        """Return a job that goes on after the closer, if the reasoning is over its budget and nothing is held."""
        if self.budget is None or self._reasoning_tokens < self.budget or not self.parser.in_reasoning or self.held:
            return None
        self.budget = None
        return NextJob(self.needs.budget_message + self.needs.end_of_reasoning(answer_next=not self.needs.tools))

    def _whole_reply(self, last: Done) -> Done:
        """Return the last job's end with the counts of the whole reply. Earlier output was in that job's prompt."""
        earlier = self._earlier_tokens
        if not earlier:
            return last
        without_earlier = last.prompt_tokens and max(last.prompt_tokens - earlier, 0)
        prompt_tokens = self.output.prompt_tokens or without_earlier  # the first job may have counted its prompt
        completion_tokens = last.completion_tokens and last.completion_tokens + earlier
        return Done(last.reason, self.output.cached_tokens, prompt_tokens, completion_tokens, last.stop_token)

    async def _go_on(self, next_job: NextJob) -> Done | None:
        """Stop the present job, and submit one that goes on from the reply so far. Return `Done` if out of tokens."""
        self._inner.cancel()
        self.held.append(Chunk(text=SuppliedText(next_job.text)))  # the class tells the server's text from the model's
        await self.read(next_job.text)
        self.release()
        job, token_tables = self._job, self._token_tables
        so_far = "".join(self._sent)
        ids = await run_in_worker(lambda: token_tables.encode(so_far)) if token_tables else []
        self._earlier_tokens = len(ids) or self._sent_tokens
        self._earlier_drafted, self._earlier_accepted = self.output.drafted_tokens, self.output.accepted_tokens
        tokens_left = None if job.max_tokens is None else job.max_tokens - self._earlier_tokens
        if tokens_left is not None and tokens_left < 1:
            return Done("length")
        prompt = job.prompt + so_far if isinstance(job.prompt, str) else job.prompt + ids
        grammar = None
        if self._whole_reply_grammar:
            work = partial(self._whole_reply_grammar.after, self._in_prompt + so_far)
            grammar = await run_in_worker(work, compiles_grammars=True)
        self._inner = Output()
        job = structs.replace(
            job, prompt=prompt, max_tokens=tokens_left, constraint=next_job.constraint, grammar=grammar
        )
        await self.engine.submit(job, self._inner)
        return None
