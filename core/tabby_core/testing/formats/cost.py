"""Measures the CPU time that the parser needs for each chunk of output in a format."""

import time
from collections.abc import Callable

from tabby_core.api import Reply, Tool, ToolFormat
from tabby_core.syntax.literals import all_markers
from tabby_core.syntax.writer import WrittenCall, write_calls
from tabby_core.testing.formats.reading import new_parser

CHUNK = 4  # characters, which is about one token
MOST_RUNS = 20

_TOOL = Tool("write_file", parameters={"type": "object", "properties": {"text": {"type": "string"}}})
_SOURCE = '''\
def merge(left: list[int], right: list[int]) -> list[int]:
    """Merge two sorted lists into one, keeping the order of equal items."""
    merged = []
    while left and right:
        merged.append(left.pop(0) if left[0] <= right[0] else right.pop(0))
    logger.debug("merged %d items\\n", len(merged), extra={'module': __name__})
    return merged + left + right

'''
_PROSE = "The tide turns twice a day, and the harbour's tables say when. Ask for the port, then read the height.\n"


def _repeated(text: str, size: int) -> str:
    return (text * (size // len(text) + 1))[:size]


def _as_argument(format_: ToolFormat, text: str) -> str:
    return write_calls(format_, [WrittenCall(_TOOL.name, {"text": text})])


def _as_answer(format_: ToolFormat, text: str) -> str:
    return format_.messages.content + format_.messages.body + text if format_.messages else text


def _near_markers(format_: ToolFormat, size: int) -> str:
    """Return text full of markers that lack their last character, which the parser must hold back and then release."""
    return _repeated("".join(f"{marker[:-1]}? " for marker in all_markers(format_)), size)


WORKLOADS: dict[str, Callable[[ToolFormat, int], str]] = {
    "prose": lambda format_, size: _as_answer(format_, _repeated(_PROSE, size)),
    "source code in an argument": lambda format_, size: _as_argument(format_, _repeated(_SOURCE, size)),
    "near-markers in prose": lambda format_, size: _as_answer(format_, _near_markers(format_, size)),
    "near-markers in an argument": lambda format_, size: _as_argument(format_, _near_markers(format_, size)),
}


def seconds_per_chunk(format_: ToolFormat, workload: str = "source code in an argument", size: int = 10_000) -> float:
    """Return the CPU time to parse one chunk of four characters, as the best of a few runs.

    `workload` is a key of `WORKLOADS`, and `size` is the length of its text in characters.
    """
    text = WORKLOADS[workload](format_, size)
    parser = new_parser(format_, [_TOOL])
    reply = Reply.of(parser.feed(text) + parser.finish())
    payload = reply.calls[0].arguments if reply.calls else reply.content  # a parser that gave up early would look fast
    assert len(payload) >= size, f"only {len(payload)} of {size} characters came out of the parser"

    chunks = [text[start : start + CHUNK] for start in range(0, len(text), CHUNK)]
    times = []
    for _ in range(min(MOST_RUNS, 2 + 200_000 // size)):  # a longer text gets fewer runs
        parser = new_parser(format_, [_TOOL])
        started = time.process_time()
        for chunk in chunks:
            parser.feed(chunk)
        parser.finish()
        times.append(time.process_time() - started)
    return min(times) / len(chunks)
