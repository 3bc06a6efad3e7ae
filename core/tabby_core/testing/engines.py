"""Runs jobs on an engine from an ordinary synchronous test, without a server."""

import asyncio
from collections.abc import Coroutine, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from tabby_core.api import (
    ApiError,
    Backend,
    Chunk,
    Done,
    Engine,
    IdLogprob,
    Job,
    ModelFacts,
    ModelSource,
    Output,
    Tokenizer,
    TokenLogprob,
)
from tabby_core.models.files.folder import local_source, read_facts
from tabby_core.models.files.tokenizer import tokenizer_for

T = TypeVar("T")
TIMEOUT_SECONDS = 120


class Outcome(Struct):
    """Everything that an engine sent for one job: its chunks, and then `Done` or an error."""

    chunks: list[Chunk]
    end: Done | ApiError
    drafted_tokens: int = 0

    @property
    def done(self) -> Done:
        """The job's `Done`. If the job failed, this raises its error."""
        if isinstance(self.end, ApiError):
            raise self.end
        return self.end

    @property
    def token_ids(self) -> list[int]:
        return [token_id for chunk in self.chunks for token_id in chunk.token_ids]

    @property
    def logprobs(self) -> list[IdLogprob | TokenLogprob]:
        return [logprob for chunk in self.chunks for logprob in chunk.logprobs]

    @property
    def completion_tokens(self) -> int:
        reported = self.done.completion_tokens
        return len(self.token_ids) if reported is None else reported

    @property
    def said(self) -> str | list[int]:
        """The output as text if the engine sends text, and otherwise as token ids."""
        texts = [chunk.text for chunk in self.chunks if chunk.text is not None]
        return "".join(texts) if texts else self.token_ids


class PlanController:
    """A `Controller` that allows only the ids in `plan[i]` at step `i`, and any id after the plan ends.

    The engine calls it on its own thread. With `forces`, a step that allows only one id is also a forced token.
    """

    def __init__(self, plan: Sequence[Sequence[int]], *, forces: bool = False) -> None:
        self.accepted: list[int] = []
        self._plan = plan
        self._forces = forces

    def mask(self) -> bytes | None:
        if len(self.accepted) >= len(self._plan):
            return None
        bits = sum(1 << token_id for token_id in set(self._plan[len(self.accepted)]))  # one bit for each token id
        return bits.to_bytes(bits.bit_length() // 8 + 1, "little")

    def forced(self) -> list[int]:
        certain = takewhile(lambda allowed: len(allowed) == 1, self._plan[len(self.accepted) :])
        return [token_id for (token_id,) in certain] if self._forces else []

    def accept(self, token_id: int) -> None:
        self.accepted.append(token_id)

    def rewind(self, count: int) -> None:
        del self.accepted[len(self.accepted) - count :]


async def collect(output: Output) -> Outcome:
    """Read an output to its end."""
    chunks: list[Chunk] = []
    while True:
        items = await output.take()
        for index, item in enumerate(items):
            if not isinstance(item, Chunk):
                assert index == len(items) - 1, f"the engine sent more output after the job had ended with {item!r}"
                return Outcome(chunks, item, output.drafted_tokens)
            chunks.append(item)


class EngineDriver:
    """Holds a loaded engine and its event loop. `drive` makes it, and the loop runs on the test's own thread."""

    def __init__(self, runner: asyncio.Runner, engine: Engine, facts: ModelFacts, tokenizer: Tokenizer | None) -> None:
        self.engine = engine
        self.facts = facts
        self.tokenizer = tokenizer
        self.closed = False
        self._runner = runner

    def prompt(self, text: str) -> list[int] | str:
        """Return the prompt as the core would send it: as token ids if there is a tokenizer, and otherwise as text."""
        if self.tokenizer is None:
            return text
        bos = [] if self.tokenizer.bos_id is None else [self.tokenizer.bos_id]
        return bos + self.tokenizer.encode(text)

    def run(self, job: Job) -> Outcome:
        return self.run_together([job])[0]

    def run_together(self, jobs: Sequence[Job]) -> list[Outcome]:
        async def run_all() -> list[Outcome]:
            return await asyncio.gather(*map(self.outcome, jobs))

        return self.wait(run_all())

    def wait(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the engine's loop. A time-out fails the test if the engine hangs."""
        return self._runner.run(asyncio.wait_for(coroutine, TIMEOUT_SECONDS))

    async def outcome(self, job: Job) -> Outcome:
        output = Output()
        try:
            await self.engine.submit(job, output)
        except ApiError as error:
            return Outcome([], error)
        return await collect(output)

    async def close(self) -> None:
        if not self.closed:
            self.closed = True
            await self.engine.close()


def parse_settings(backend: Backend[Any], source: ModelSource, settings: Mapping[str, object]) -> Any:
    """Return the backend's settings as the core passes them, with `task: auto` resolved."""
    parsed = msgspec.convert(settings, backend.settings, strict=False)
    return msgspec.structs.replace(parsed, task=backend.task_of(source, parsed)) if parsed.task == "auto" else parsed


@contextmanager
def drive(backend: Backend[Any], model: Path, settings: Mapping[str, object] | None = None) -> Iterator[EngineDriver]:
    """Load a model as the core does, and close its engine when the block ends."""
    source = local_source(Path(model))
    parsed = parse_settings(backend, source, settings or {})
    facts = backend.read_facts(source) or read_facts(source.folder)
    tokenizer = tokenizer_for(backend, source, parsed.task)
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        engine = runner.run(asyncio.to_thread(backend.load, source, facts, parsed, lambda _done, _total: None))
        driver = EngineDriver(runner, engine, facts, tokenizer)
        try:
            yield driver
        finally:
            driver.wait(driver.close())
