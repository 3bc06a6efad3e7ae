"""A backend for tests. It runs no model, and sends text that the test supplies as the model's output."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from tabby_core.api import (
    ApiError,
    Backend,
    BackendSettings,
    Chunk,
    Done,
    Engine,
    EngineError,
    Job,
    ModelFacts,
    ModelSource,
    Output,
    Progress,
    hookimpl,
)

Step = str | float | Done | Exception
Script = str | Iterable[Step]


class ScriptedBackend(Backend[BackendSettings]):
    """A backend whose output comes from scripts. A test makes it, and its jobs run on the server's event loop.

    Pass it to `serve` as a plugin, and name it in a model's config: `backend: scripted`.

    A script is a text, or a sequence of steps. A step is a text, a number of seconds to wait, an exception to fail
    with, or `Done`. Text is sent `chunk_size` characters at a time, and each chunk counts as one token. The engine
    takes no controller, so the server treats it like a remote engine.
    """

    name = "scripted"

    def __init__(
        self, script: Script | Callable[[Job], Script] = "", *, chunk_size: int = 4, max_batch_size: int = 4096
    ) -> None:
        self.script = script  # used when `play` has queued no script
        self.chunk_size = chunk_size
        self.max_batch_size = max_batch_size
        self.jobs: deque[Job] = deque(maxlen=64)  # the most recent jobs, for a test to inspect
        self.running: set[asyncio.Task[None]] = set()
        self._queue: deque[Script] = deque()

    def play(self, *scripts: Script) -> None:
        """Queue one script for each of the next jobs. Scripts that were still queued are discarded."""
        self._queue = deque(scripts)

    def next_script(self, job: Job) -> Script:
        self.jobs.append(job)
        if self._queue:
            return self._queue.popleft()
        return self.script(job) if callable(self.script) else self.script

    def score(self, source: ModelSource, settings: BackendSettings) -> int:
        return 1

    def load(self, source: ModelSource, facts: ModelFacts, settings: BackendSettings, progress: Progress) -> Engine:
        progress(1, 1)
        return _ScriptedEngine(self, settings.max_seq_len or facts.context_length)

    @hookimpl
    def tabby_backends(self) -> list["ScriptedBackend"]:
        return [self]


class _ScriptedEngine(Engine):
    def __init__(self, backend: ScriptedBackend, context_length: int | None) -> None:
        self.context_length = context_length
        self.max_batch_size = backend.max_batch_size
        self._backend = backend
        self._outputs: dict[asyncio.Task[None], Output] = {}

    async def submit(self, job: Job, output: Output) -> None:
        script = self._backend.next_script(job)
        task = asyncio.create_task(self._play(script, job, output))
        output.on_cancel = task.cancel
        self._outputs[task] = output
        self._backend.running.add(task)
        task.add_done_callback(self._backend.running.discard)
        task.add_done_callback(self._outputs.pop)

    async def close(self) -> None:
        for task, output in self._outputs.items():
            output.put(EngineError("the model was unloaded", status=503))
            task.cancel()

    async def _play(self, script: Script, job: Job, output: Output) -> None:
        tokens = 0
        prompt_tokens = len(job.prompt) if isinstance(job.prompt, list) else len(job.prompt) // 4 + 1  # an estimate
        output.prompt_tokens = prompt_tokens
        done = Done("stop")
        for step in self._chunked(script):
            if isinstance(step, str):
                if tokens == job.max_tokens:
                    done = Done("length")
                    break
                tokens += 1
                output.put(Chunk(text=step))
                await output.room()  # waits while the client is far behind
            elif isinstance(step, int | float):
                await asyncio.sleep(step)
            elif isinstance(step, Exception):
                output.put(step if isinstance(step, ApiError) else EngineError(str(step)))
                return
            elif isinstance(step, Done):
                done = step
                break
        output.put(Done(done.reason, done.cached_tokens, prompt_tokens, completion_tokens=tokens))

    def _chunked(self, script: Script) -> Iterator[Step]:
        size = self._backend.chunk_size
        for step in [script] if isinstance(script, str) else script:
            if isinstance(step, str):
                for start in range(0, len(step), size):
                    yield step[start : start + size]
            else:
                yield step
