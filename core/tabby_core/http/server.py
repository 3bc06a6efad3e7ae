"""Runs the app: it listens at once, loads the models, reloads on SIGHUP, and drains when it is stopped."""

import asyncio
import contextlib
import gc
import logging
import math
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from types import FrameType

import uvicorn

from tabby_core.api import Progress, Route, SetupError
from tabby_core.config.layers import Configuration
from tabby_core.http.app import App
from tabby_core.http.connection import connection_class
from tabby_core.http.keys.file import KEYS_FILE
from tabby_core.http.reloading import Reloader
from tabby_core.http.sending import shutdown_error
from tabby_core.http.terminal import Terminal
from tabby_core.runtime.logs import configure_log
from tabby_core.services.server import ServerServices

logger = logging.getLogger(__name__)

_SECONDS_TO_SEND_ERRORS = 1
_SECONDS_BEFORE_FORCED_EXIT = 15  # past `shutdown_seconds`; lifespans and engines need time to close
_THREAD_STACK_BYTES = 32 * 2**20  # llguidance recurs deeply, and a grammar is tried with a quarter of this


class _Uvicorn(uvicorn.Server):
    """Ends on time: open requests get `shutdown_seconds` to finish, and then an error."""

    def __init__(self, config: uvicorn.Config, services: ServerServices) -> None:
        super().__init__(config)
        self._services = services

    @property
    def _shutdown_seconds(self) -> float:
        return self._services.config.network.shutdown_seconds

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Uvicorn's own method raises the signal again after draining, so a clean exit would look like a kill."""
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, self.handle_exit)
        yield

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        super().handle_exit(sig, frame)
        # A backend or a plugin may hang in a thread that Python would wait for.
        timer = threading.Timer(self._shutdown_seconds + _SECONDS_BEFORE_FORCED_EXIT, _force_exit)
        timer.daemon = True
        timer.start()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # A generation that fails gives its protocol's own error events, which a cancelled request cannot.
        fail_generations = self._services.registry.fail_generations
        asyncio.get_running_loop().call_later(self._shutdown_seconds, fail_generations, shutdown_error())
        self.config.timeout_graceful_shutdown = math.ceil(self._shutdown_seconds) + _SECONDS_TO_SEND_ERRORS
        await super().shutdown(sockets)
        if cancelled := self.server_state.tasks:  # uvicorn has cancelled these, and they still send their errors
            await asyncio.wait(cancelled, timeout=_SECONDS_TO_SEND_ERRORS)


class Server:
    """The whole server. Making it opens its socket, and `run` serves on the calling thread's own event loop."""

    def __init__(self, config: Configuration, keys_file: Path = KEYS_FILE) -> None:
        network = config.network
        configure_log(config.logging)
        self.services = ServerServices(config)
        # The socket comes first, because the app makes and prints the keys, and a busy port should be the only news.
        self._socket = _listen(network.host, network.port)
        try:
            self._app = App(self.services, keys_file)
        except BaseException:
            self._socket.close()
            raise
        self.reloader = Reloader(self.services, self._app)
        host = f"[{network.host}]" if ":" in network.host else network.host
        self.url = f"http://{host}:{self._socket.getsockname()[1]}"
        settings = uvicorn.Config(
            self._app,
            interface="asgi3",
            http=connection_class(config),
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=75,  # longer than clients keep an idle connection
        )
        self._uvicorn = _Uvicorn(settings, self.services)

    @property
    def routes(self) -> list[Route]:
        return self._app.routes

    def run(self, show_progress: Callable[[str], Progress], on_ready: Callable[[], object]) -> None:
        """Block until `stop` or a signal. Raises `SetupError` if a start-up model fails to load."""
        gc.set_threshold(20_000)  # a large request makes many objects, and hardly a cycle
        threading.stack_size(_THREAD_STACK_BYTES)
        with self._socket, asyncio.Runner(loop_factory=self._uvicorn.config.get_loop_factory()) as runner:
            runner.run(self._serve(show_progress, on_ready))

    @contextlib.contextmanager
    def on_a_thread(self, show_progress: Callable[[str], Progress]) -> Iterator[None]:
        """Serve while the block runs. It begins once the start-up models are loaded."""
        ready: Future[None] = Future()

        def run() -> None:
            try:
                self.run(show_progress, lambda: ready.set_result(None))
            except Exception as error:
                ready.set_exception(error)

        thread = threading.Thread(target=run, name="server", daemon=True)
        thread.start()
        try:
            ready.result()
            yield
        finally:
            self.stop()
            thread.join()

    def stop(self) -> None:
        self._uvicorn.should_exit = True

    def _on_hangup(self, terminal: Terminal) -> None:
        if terminal.has_just_closed():
            logger.info("The terminal has closed, so the server stops")
            self._uvicorn.handle_exit(signal.SIGTERM, None)
        else:
            self.reloader.request()

    async def _serve(self, show_progress: Callable[[str], Progress], on_ready: Callable[[], object]) -> None:
        """Serve while a second task loads the models and then looks after them. If either ends, so does the other."""
        if hasattr(signal, "SIGHUP") and threading.current_thread() is threading.main_thread():  # Windows has none
            terminal = Terminal()
            self._terminal_watch = asyncio.create_task(terminal.watch())  # the loop holds its tasks only weakly
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._on_hangup, terminal)

        async def keep_models() -> None:
            await self.services.registry.start(show_progress)
            on_ready()
            await asyncio.gather(self.services.registry.watch(), self.reloader.run())

        async with self.services.running():
            self._app.build()
            keeper = asyncio.create_task(keep_models())
            keeper.add_done_callback(lambda _task: self.stop())
            try:
                await self._uvicorn.serve([self._socket])
            finally:
                keeper.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await keeper  # raises the error of a start-up model that failed to load


def _force_exit() -> None:
    logger.error("A backend or a plugin has not stopped in time, so the server exits without it")
    os._exit(1)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=4096)
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (while")[0]  # the rest repeats the address
        raise SetupError(f"cannot listen on {host}:{port}: {reason}") from None
