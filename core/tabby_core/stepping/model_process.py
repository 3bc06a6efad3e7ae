"""Loads a model in a child process and calls its methods there, so that a crash in native code spares the server.

The calls and their results go through a pipe. The child's log records and its progress in loading are passed on.
"""

import logging
import pkgutil
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from tabby_core.api import ApiError, EngineError, ModelSource, Progress, SetupError
from tabby_core.runtime.child_process import Channel, ChildLostError, ChildProcess, die_with_parent_thread
from tabby_core.stepping.runner import RunnerLostError

logger = logging.getLogger(__name__)

# A function or class at the top of a module, or its name as "module:name". With a name, only the process that runs the
# model imports that module.
Loader = str | Callable[..., Any]

Answer = Callable[[Any, Callable[[object], None]], None]  # It takes a question, and a function that sends the reply.


class Questions(NamedTuple):
    """Lets a method of the model ask its caller something, and go on working until it needs the reply."""

    ask: Callable[[object], None]
    reply: Callable[[], Any]  # waits for the reply; call it before the next question, and before the method returns


class ModelProcess:
    """The process of the model that `load(*arguments, progress)` makes. The arguments must be picklable.

    The thread that makes it also calls it, and must outlive it. `shared_files` are descriptors that the child inherits.
    """

    def __init__(
        self, load: Loader, arguments: Sequence[object], progress: Progress, shared_files: Sequence[int] = ()
    ) -> None:
        self._progress = progress
        self._ending = "was closed"  # how the process ended, in words for an error
        name = _process_name(arguments)
        self._child: ChildProcess | None = ChildProcess(_serve, shared_files, name)
        self.pid = self._child.pid
        try:
            self.call(load, arguments, _log_levels(), name)  # `_serve` takes the first message as what to load
        except BaseException as error:
            self.close()
            if isinstance(error, RunnerLostError):
                raise SetupError(f"the engine's process {self._ending} while it loaded the model") from None
            raise
        logger.info("The model runs in process %d", self.pid)

    def call(self, *message: object, answer: Answer | None = None) -> Any:
        """Return the result of a method, given its name and its arguments.

        With `answer`, the method gets `Questions` as a last argument. Raise `ApiError` if the method fails, and
        `RunnerLostError` if the process has ended.
        """
        if answer:
            message = (*message, Questions)  # the child puts an object in place of this class
        self.start_call(*message)
        return self.result(answer)

    def start_call(self, *message: object) -> None:
        """Do the first half of `call`. The caller is then free for other work, until it calls `result`."""
        with suppress(ChildLostError):  # `result` will find the same, and report it
            if self._child:
                self._child.send(message)

    def is_working(self) -> bool:
        """Return whether the child has sent nothing since `start_call`, not even a log record."""
        return self._child is not None and not self._child.has_message()

    def result(self, answer: Answer | None = None) -> Any:
        """Do the second half of `call`: pass on what the child says until its method ends."""
        try:
            if self._child is None:
                raise ChildLostError
            while True:
                match self._child.receive():
                    case ("result", result):
                        return result
                    case ("error", error):
                        raise error
                    case ("question", question) if answer:
                        answer(question, self._child.send)
                    case ("progress", done, total):
                        self._progress(done, total)
                    case ("log", name, level, text):
                        logging.getLogger(name).log(level, "%s", text)
        except ChildLostError:
            self.close()
            raise RunnerLostError(f"the engine's process {self._ending}") from None

    def abort(self) -> None:
        """Make a call that hangs raise `RunnerLostError`. Any thread may call this."""
        if child := self._child:
            child.kill()

    def close(self) -> None:
        """The child is simply killed, since it holds nothing that must be saved."""
        child, self._child = self._child, None
        if child:
            self._ending = child.end()


class LocalModel:
    """Does what `ModelProcess` does, with the model in this process."""

    pid = None

    def __init__(self, load: Loader, arguments: Sequence[object], progress: Progress) -> None:
        self._model = call_loader(load, arguments, progress)

    def call(self, *message: object, answer: Answer | None = None) -> Any:
        if answer:
            replies: list[object] = []
            message = (*message, Questions(lambda question: answer(question, replies.append), replies.pop))
        return _call_method(self._model, message)

    def abort(self) -> None:
        """Do nothing, because a thread cannot be stopped from outside."""

    def close(self) -> None:
        self._model.close()


def host_model(
    load: Loader, arguments: Sequence[object], progress: Progress, *, isolate: bool
) -> ModelProcess | LocalModel:
    """Load a model, in a child process if `isolate` is set. On Windows it always runs in this process."""
    host = ModelProcess if isolate and sys.platform != "win32" else LocalModel
    return host(load, arguments, progress)


def call_loader(load: Loader, arguments: Sequence[object], progress: Progress) -> Any:
    return (pkgutil.resolve_name(load) if isinstance(load, str) else load)(*arguments, progress)


def _process_name(arguments: Sequence[object]) -> str:
    """Return a name, for `ps` and `top`, of the model that a loader's arguments point to."""
    for argument in arguments:
        path = argument.folder if isinstance(argument, ModelSource) else argument
        if isinstance(path, Path):
            # In the hub's cache, a model's files are in models--OWNER--NAME/snapshots/COMMIT.
            return path.parent.parent.name.rsplit("--", 1)[-1] if path.parent.name == "snapshots" else path.name
    return "tabby-model"


class _LogForwarder(logging.Handler):
    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        self._channel.send(("log", record.name, record.levelno, self.format(record)))


def _log_levels() -> dict[str, int]:
    loggers = [logging.root, *list(logging.root.manager.loggerDict.values())]
    return {logger.name: logger.level for logger in loggers if isinstance(logger, logging.Logger) and logger.level}


def _serve(channel: Channel) -> None:
    """Run in the child: load the model, and then answer calls until the server goes."""
    die_with_parent_thread()
    load, arguments, levels, name_for_ps = channel.receive()
    with suppress(OSError):  # only Linux has this file, which keeps 15 bytes
        Path("/proc/self/comm").write_text(name_for_ps)
    logging.root.addHandler(_LogForwarder(channel))
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)
    try:
        model = call_loader(load, arguments, lambda done, total: channel.send(("progress", done, total)))
    except Exception as error:
        reason = str(error) if isinstance(error, SetupError) else f"{type(error).__name__}: {error}"
        channel.send(("error", SetupError(reason)))
        return
    with suppress(OSError):  # when memory runs out, Linux is to end this process and not the server
        Path("/proc/self/oom_score_adj").write_text("500")
    channel.send(("result", None))
    while True:
        *message, last = channel.receive()  # a method's name and its arguments, of which the last may be `Questions`
        if last is Questions:
            last = Questions(lambda question: channel.send(("question", question)), channel.receive)
        try:
            result = _call_method(model, (*message, last))
        except ApiError as error:  # A subclass may not survive pickling, so its fields are copied.
            channel.send(("error", ApiError(error.message, status=error.status, code=error.code, param=error.param)))
        else:
            channel.send(("result", result))


def _call_method(model: object, message: Sequence[Any]) -> Any:
    method, *arguments = message
    try:
        return getattr(model, method)(*arguments)
    except ApiError:
        raise
    except Exception as error:
        if method == "forward":  # the scheduler gets only the message below, so the traceback is logged here
            logger.exception("A forward pass failed")
        raise EngineError(f"the model failed: {type(error).__name__}: {error}") from error
