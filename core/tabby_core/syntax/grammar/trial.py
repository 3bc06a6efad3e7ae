"""Compiles each new grammar in a child process first, where time, memory and the stack are limited.

llguidance recurses over a grammar's rules, so a large one can overflow the native stack, which would end the server. A
compiled grammar cannot leave its process, so the server compiles a grammar that has passed a second time. The children
are started when first needed, and are used again. Only Linux limits their memory.
"""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from tabby_core.runtime.child_process import ChildLostError, ChildProcess
from tabby_core.runtime.worker_task import checkpoint, on_cancel
from tabby_core.syntax.grammar.rules import GrammarError, GrammarTooLargeError
from tabby_core.syntax.grammar.trial_child import MAX_BYTES, MAX_SECONDS, compile_grammar, convert_to_lark, serve

T = TypeVar("T")

MAX_SOURCE_CHARACTERS = 4_000_000

_RETIRED_AFTER_BYTES = 8 * 2**20  # a child that has grown would measure the next grammar too low
_child_permits = threading.Semaphore(4)
_idle: deque[ChildProcess] = deque()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_idle.clear)


def try_in_child(source: str) -> int:
    """Return about how many bytes the compiled grammar takes, or raise `GrammarTooLargeError`. This blocks."""
    if len(source) > MAX_SOURCE_CHARACTERS:
        raise GrammarTooLargeError(f"its grammar has more than {MAX_SOURCE_CHARACTERS} characters: send a smaller one")
    _, grown_bytes = _run(compile_grammar, source)
    return grown_bytes


def to_lark(grammar: str) -> str:
    """Return a client's grammar in Lark. The conversion from GBNF runs in a child, as it may take minutes."""
    (lark, error), _ = _run(convert_to_lark, grammar)
    if error:
        raise GrammarError(f"it is not valid GBNF: {error}")
    return lark


def _run(function: Callable[[str], T], text: str) -> tuple[T, int]:
    while not _child_permits.acquire(timeout=0.1):
        checkpoint()
    try:
        return _ask(_child(), function, text)
    finally:
        _child_permits.release()


def _child() -> ChildProcess:
    while True:
        try:
            child = _idle.pop()
        except IndexError:
            return ChildProcess(serve)
        if child.is_alive:
            return child
        child.end()


def _ask(child: ChildProcess, function: Callable[[str], T], text: str) -> tuple[T, int]:
    """Run the function in the child. Return its result, and the bytes by which the child has grown in its life."""
    grown = _RETIRED_AFTER_BYTES  # so that a child which gives no answer is ended
    try:
        with on_cancel(child.kill):
            child.send((function, text))
            result, measured = child.receive()
        checkpoint()  # a child that was killed just now must not be used again
        grown = int(measured)
    except ChildLostError:
        checkpoint()  # raises if the child was killed because the request was cancelled
        limits = f"{MAX_SECONDS} s, {MAX_BYTES // 2**20} MB or the stack"
        raise GrammarTooLargeError(f"compiling it takes more than {limits}: send a smaller or flatter one") from None
    finally:
        if grown < _RETIRED_AFTER_BYTES:
            _idle.append(child)
        else:
            child.end()
    return result, grown
