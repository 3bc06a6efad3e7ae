"""Compiles the grammars that one request needs, and names the field that is at fault if one cannot be compiled."""

import hashlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import msgspec
from cachetools import LRUCache

from tabby_core.api import ApiError, Constraint, JsonObject, Tool, ToolFormat
from tabby_core.generation.requirements import ReplyRequirements
from tabby_core.runtime.cache_scope import scoped_cache
from tabby_core.syntax.grammar import answers, calls, free_calls
from tabby_core.syntax.grammar.cache import caching_compiler
from tabby_core.syntax.grammar.compiler import GrammarCompiler
from tabby_core.syntax.grammar.matcher import BYTES, Grammar
from tabby_core.syntax.grammar.rules import GrammarError
from tabby_core.syntax.writer import WrittenCall, write_calls

_USUAL_FIELDS = {"json_schema": "response_format", "regex": "regex_pattern", "grammar": "grammar_string"}
_compile_checker = caching_compiler(BYTES)


@dataclass(frozen=True)
class Grammars:
    """The compiled grammars of one request, for an engine that takes masks."""

    replies: tuple[Grammar, ...]  # if there are any, what follows the reasoning must match one of them
    reasoning_opener: Grammar | None  # lets the model begin to reason before such a reply
    begun_call: Grammar | None  # takes over when the model begins a call in free text


def compile_grammars(needs: ReplyRequirements, compiler: GrammarCompiler) -> Grammars:
    """Compile a controller's grammars, which may block."""
    format_, tools, constraint, parallel = needs.format, needs.tools, needs.constraint, needs.parallel

    def compile_(field: str, key: Hashable, source: Callable[[], str]) -> Grammar:
        with _blaming(field):
            return compiler.compile(key, source)

    replies: list[Grammar] = []
    opener = begun_call = None
    if format_ and tools:
        if needs.masks_calls:  # the last try, in which calls are held to their schemas
            masked = partial(calls.masked_calls, format_, tools, parallel=parallel)
            replies.append(compile_("tools", ("masked", _digest(tools), parallel), masked))
        elif needs.call_required or constraint:  # a call may take the place of a constrained answer
            forced = partial(free_calls.forced_calls, format_, needs.only_name, parallel=parallel)
            replies.append(compile_("tools", ("forced", needs.only_name, parallel), forced))
        if needs.wants_grammar and needs.has_free_text:  # the model may begin a call there, even in its reasoning
            begun = partial(free_calls.begun_call, format_, parallel=parallel)
            begun_call = compile_("tools", ("begun", parallel), begun)
    if constraint and not needs.call_required:
        answer = partial(answers.answer, constraint, format_)
        replies.append(compile_(field_of(constraint), _digest(constraint), answer))
    if replies and needs.may_reason:
        opener = compile_("reasoning", "opener", lambda: answers.reasoning_opener(needs.opener, needs.messages))
    return Grammars(tuple(replies), opener, begun_call)


def answer_checker(constraint: Constraint) -> Grammar:
    """Return a grammar over bytes for checking an answer that was generated without masks."""
    with _blaming(field_of(constraint)):
        return _compile_checker(_digest(constraint), lambda: answers.answer(constraint, ordered=False))


def check_tools(format_: ToolFormat, tools: Sequence[Tool]) -> None:
    """Raise `ApiError` if one of these tools has a schema that cannot be used."""
    with _blaming("tools"):
        for tool in tools:
            is_loosened(format_, tool)  # only its error matters here


# The key has the request's scope, or a quick reply would tell one caller that another has sent the same tool.
@scoped_cache(LRUCache(4096), key=lambda format_, tool: (format_, _digest(tool)))
def is_loosened(format_: ToolFormat, tool: Tool) -> bool:
    """Return whether the tool's schema has a mistake, for which the grammar allows more than the schema does."""
    return calls.has_slips(format_, tool)


def passes_loosened_schema(format_: ToolFormat, tool: Tool, arguments: JsonObject) -> bool:
    """Return whether the tool's schema has a mistake, and these arguments meet all the rest of it."""
    if not is_loosened(format_, tool):
        return False
    source = partial(calls.masked_calls, format_, [tool], parallel=False)
    grammar = _compile_checker((format_, _digest(tool)), source)
    return grammar.accepts(write_calls(format_, [WrittenCall(tool.name, arguments)]))


def _digest(value: object) -> bytes:
    """Return a short cache key for schemas, which may be megabytes long."""
    return hashlib.blake2b(msgspec.json.encode(value)).digest()


def field_of(constraint: Constraint) -> str:
    return constraint.field or _USUAL_FIELDS[constraint.kind]


@contextmanager
def _blaming(field: str) -> Iterator[None]:
    try:
        yield
    except GrammarError as error:
        raise ApiError(f"{field}: {error}", param=field, code="invalid_schema") from None
