"""The child process of `trial`. It imports little, so that it starts quickly."""

import faulthandler
import math
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

from tabby_core.runtime.child_process import Channel

MAX_SECONDS = 5  # of processor time
MAX_BYTES = 256 * 2**20
STACK_BYTES = 8 * 2**20  # the server's own threads have several times as much
_CLOCK_SECONDS_PER_PROCESSOR_SECOND = 3  # allows for a busy machine

# With llguidance's default fuel for one step, the lexer fails at the first tool name among 175 tools.
LIMITS = LLParserLimits(
    max_items_in_row=20_000,
    initial_lexer_fuel=10_000_000,
    step_lexer_fuel=10_000_000,
    step_max_items=200_000,
    verbose_errors=False,
)


def serve(channel: Channel) -> None:
    """Run each function that arrives. Answer with its result, and the bytes by which the process has grown in all."""
    threading.stack_size(STACK_BYTES)
    at_start = _renew_limits()
    with ThreadPoolExecutor(1) as thread:  # only a new thread gets the stack size that was set
        while True:
            function, text = channel.receive()
            if sys.platform == "win32":
                # Windows cannot limit processor time. This timer works even while native code holds Python's lock.
                faulthandler.dump_traceback_later(MAX_SECONDS * _CLOCK_SECONDS_PER_PROCESSOR_SECOND, exit=True)
            result = thread.submit(function, text).result()
            faulthandler.cancel_dump_traceback_later()
            channel.send((result, max(_renew_limits() - at_start, 0)))


def compile_grammar(source: str) -> None:
    LLMatcher(LLTokenizer("byte"), source, log_level=0, limits=LIMITS).compute_bitmask()


def convert_to_lark(grammar: str) -> tuple[str, str]:
    """Return a client's grammar in Lark, and an error message. Only one of the two is filled in."""
    try:
        return any_to_lark(grammar), ""
    except Exception as error:  # the converter has no error type of its own
        return "", str(error)[:300] or type(error).__name__


def _renew_limits() -> int:
    """Allow for one more grammar, and return the most memory that the process has had, or 0 if that is unknown."""
    if sys.platform == "win32":
        return 0
    import resource  # Windows has no such module

    # A crash leaves no core file. The limit on time counts from the process's start, so it moves on for each grammar.
    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_CPU: math.ceil(time.process_time()) + MAX_SECONDS}
    if sys.platform == "linux":  # macOS refuses a limit this low
        limits[resource.RLIMIT_DATA] = MAX_BYTES
    for kind, limit in limits.items():
        _, hard = resource.getrlimit(kind)
        soft = limit if hard == resource.RLIM_INFINITY else min(limit, hard)
        resource.setrlimit(kind, (soft, hard))
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, `ru_maxrss` would begin at the size of the parent. VmHWM is this process's own peak, in KiB.
    with suppress(OSError), open("/proc/self/status", "rb") as status:  # noqa: PTH123
        for line in status:
            if line.startswith(b"VmHWM"):
                return int(line.split()[1]) * 1024
    return 0
