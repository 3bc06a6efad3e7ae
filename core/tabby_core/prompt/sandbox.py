"""Runs chat templates in Jinja's sandbox, configured as transformers configures it.

It adds a time limit, and fast paths for the dicts and strings that templates mostly work on.
"""

import json
import time
from contextvars import ContextVar
from datetime import datetime
from functools import lru_cache
from types import BuiltinMethodType
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from tabby_core.runtime.worker_task import checkpoint
from tabby_core.syntax.verbatim_json import to_json

deadline: ContextVar[float] = ContextVar("deadline")

_DICT_ATTRIBUTES = frozenset(dir(dict))
_DICT_READERS = frozenset({"get", "items", "keys", "values"})
_LOOP_ATTRIBUTES = frozenset({"first", "last", "index", "index0"})
_STRING_METHODS = frozenset({"startswith", "endswith", "split", "strip", "lstrip", "rstrip", "replace"})


class TemplateRefusalError(Exception):
    """The template called `raise_exception`."""


class TemplateTimeoutError(Exception):
    """The template ran past `deadline`."""


class _GenerationTag(Extension):
    """Accepts `{% generation %}`, which marks the assistant's text for training and changes nothing in a prompt."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Skips the sandbox's slow checks for common operations on plain data, which it would allow anyway."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict:
            if attribute not in _DICT_ATTRIBUTES:
                return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
            if attribute in _DICT_READERS:
                return getattr(obj, attribute)
        elif (kind is LoopContext and attribute in _LOOP_ATTRIBUTES) or (kind is str and attribute in _STRING_METHODS):
            return getattr(obj, attribute)
        elif kind is Namespace and not attribute.startswith("_"):
            value = getattr(obj, attribute, self)  # `self` stands for a missing attribute
            if value is not self:
                return value
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call a function for a template. Macros may recur for ever, so each call to one checks the deadline."""
        if type(function) is BuiltinMethodType:
            # Jinja adds these two to calls for its own use, and `context.call`, which is skipped here, removes them.
            kwargs.pop("_loop_vars", None)
            kwargs.pop("_block_vars", None)
            return function(*args, **kwargs)
        if type(function) is Macro:
            _within_time(None)
            return context.call(function, *args, **kwargs)
        return super().call(context, function, *args, **kwargs)


@lru_cache(16)  # models of one family share a template, and a model that loads again has the same one
def compile_template(source: str) -> tuple[Template, frozenset[str]]:
    """Return the compiled template, and the names that it uses."""
    tree = _SANDBOX.parse(source)
    names = frozenset(name.name for name in tree.find_all(nodes.Name))
    # Each loop checks the deadline, because a thread cannot be stopped from outside.
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = nodes.Filter(loop.iter, "within_time", [], [], None, None, lineno=loop.lineno)
    return _SANDBOX.from_string(tree.set_environment(_SANDBOX)), names  # type: ignore[arg-type]


def _within_time(value: Any) -> Any:
    checkpoint()
    if time.monotonic() > deadline.get():
        raise TemplateTimeoutError
    return value


def _raise_exception(message: object) -> NoReturn:
    raise TemplateRefusalError(str(message))


_SANDBOX = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
_SANDBOX.filters |= {"tojson": to_json, "fromjson": json.loads, "from_json": json.loads, "within_time": _within_time}
_SANDBOX.globals |= {
    "raise_exception": _raise_exception,
    "strftime_now": lambda layout: datetime.now().strftime(layout),
}
GLOBAL_NAMES = frozenset(_SANDBOX.globals)
