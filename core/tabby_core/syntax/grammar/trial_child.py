"""The child process of `trial`. It imports little, so that it starts quickly."""

import math
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

from tabby_core.child_process import Channel

MAX_SECONDS = 5  # of processor time
MAX_BYTES = 256 * 2**20
STACK_BYTES = 8 * 2**20  # the server's own threads have several times as much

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
    with ThreadPoolExecutor(1) as thread:
        while True:
            result = thread.submit(*channel.receive()).result()
            channel.send((result, max(_renew_limits() - at_start, 0)))


def compile_grammar(source: str) -> None:
    LLMatcher(LLTokenizer("byte"), source, log_level=0, limits=LIMITS).compute_bitmask()


def convert_to_lark(grammar: str) -> tuple[str, str]:
    """Return a client's grammar in Lark, or else an error message in second place."""
    try:
        return any_to_lark(grammar), ""
    except Exception as error:  # the converter has no error type of its own
        return "", str(error)[:300] or type(error).__name__


def _renew_limits() -> int:
    """Allow for one more grammar, and return the most memory that the process has had. Only Linux has these limits."""
    if sys.platform != "linux":
        return 0
    import resource

    for kind, limit in (
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_DATA, MAX_BYTES),
        (resource.RLIMIT_CPU, math.ceil(time.process_time()) + MAX_SECONDS),
    ):
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (limit if hard == resource.RLIM_INFINITY else min(limit, hard), hard))
    # `ru_maxrss` would begin at the size of the parent.
    with open("/proc/self/status") as status:  # noqa: PTH123
        return next((int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM")), 0)
