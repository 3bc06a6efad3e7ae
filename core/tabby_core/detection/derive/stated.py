"""Finds the call syntax that a model's makers describe, in the template's system text or in `tokenizer_config.json`.

This is the only evidence if a template prints no past calls, or prints them wrongly.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tabby_core.api import Call, Envelope, JsonObject, Keywords, Name, Wrapper
from tabby_core.detection.derive.atoms import TAG, slashed
from tabby_core.prompt.probe import NAME
from tabby_core.syntax.schema.types import as_dict

_NAME_KEY = r"\w*name|tool|function"
_ARGUMENTS_KEY = "arguments|parameters|args|input"
# The two keys may come in either order, and in either kind of quotes. The sample tool's own schema is no example.
_ENVELOPE_EXAMPLE = re.compile(
    rf"""(?:(?P<marker>{TAG.pattern}|```\w*|[A-Za-z_]+(?=\[))(?P<gap>\s*))? (?P<list>\[\s*)? \{{\s*(?P<quote>["'])
         (?: (?P<name>{_NAME_KEY})(?P=quote)\s*:(?!\s*["']{NAME}) [^{{}}]{{1,60}}?
             ,\s*(?P=quote)(?P<arguments>{_ARGUMENTS_KEY})
           | (?P<arguments_first>{_ARGUMENTS_KEY})(?P=quote)\s*: [^{{}}]{{1,60}}?
             ,\s*(?P=quote)(?P<name_last>{_NAME_KEY}) ) (?P=quote)\s*:""",
    re.VERBOSE,
)
_PYTHON_EXAMPLE = re.compile(r"\[\w+\(\w+=[^()\n]*\)[^\n]*\]")
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_LITERAL = r"(?:\\[^A-Za-z0-9]|[^\\()\[\]{}.*+?^$|])+"  # a part of a regular expression that matches only itself
_SPACE = r"(?:\\[sn][*+?]?)*"


class Syntax(NamedTuple):
    """How calls are written. Each field goes into the `ToolFormat` field of the same name."""

    call: Call
    wrapper: Wrapper | None
    separator: str


def stated_syntaxes(prompt: str, response_template: JsonObject) -> Iterator[Syntax]:
    """Yield each way of writing calls that the prompt or `tokenizer_config.json` shows, the likeliest first."""
    for example in _ENVELOPE_EXAMPLE.finditer(prompt):
        marker, gap = example["marker"] or "", example["gap"] or ""
        closers = ["```"] if marker.startswith("```") else slashed(marker)
        later_text = prompt[example.end() :]
        closer = next((gap + one for one in closers if one in later_text), "") if marker else ""
        envelope = Envelope(example["name"] or example["name_last"], example["arguments"] or example["arguments_first"])
        yield _envelope_syntax(envelope, marker + gap, closer, is_list=bool(example["list"]))
    if _PYTHON_EXAMPLE.search(prompt):
        yield Syntax(Call(Name(), Keywords()), Wrapper(("[",), ("]",)), separator=", ")
    field = _field(response_template, "tool_calls")
    parser_names = (field.get("content"), as_dict(field.get("items")).get("x-parser"), field.get("x-parser"))
    if "json" in parser_names and (tags := _tags_of(response_template, "tool_calls")):
        # If the field repeats, each call has its own tags. Otherwise one pair encloses a list of calls.
        repeats = field.get("repeats") or "x-regex-iterator" in field
        yield _envelope_syntax(Envelope(), *tags, is_list=not repeats)


def stated_reasoning(response_template: JsonObject) -> tuple[str, str] | None:
    return next(filter(None, (_tags_of(response_template, name) for name in _REASONING_FIELDS)), None)


def _envelope_syntax(envelope: Envelope, opener: str, closer: str, *, is_list: bool) -> Syntax:
    opening = (opener,) if opener else ()
    closing = (closer,) if closer else ()
    if is_list:  # <calls>[{...}, {...}]</calls>
        return Syntax(Call(envelope), Wrapper((*opening, "["), ("]", *closing)), separator=", ")
    if closer:  # <call>{...}</call> for each call
        return Syntax(Call(envelope), Wrapper(opening, closing, shared=False), separator="\n")
    return Syntax(Call(*opening, envelope), wrapper=None, separator="\n")  # <call>{...} for each call


def _field(response_template: JsonObject, name: str) -> JsonObject:
    return as_dict(as_dict(response_template.get("fields") or response_template.get("properties")).get(name))


def _tags_of(response_template: JsonObject, name: str) -> tuple[str, str] | None:
    """Return a field's tags. A `response_template` names them, and a `response_schema` has them in a pattern."""
    field = _field(response_template, name)
    tags = [field.get(end) or _as_literal(field.get(f"{end}_pattern")) for end in ("open", "close")]
    if all(isinstance(tag, str) and tag.strip() for tag in tags):
        opener, closer = tags
        return opener.strip(), closer.strip()
    any_group = r"\((?!\?)"  # how a capturing group opens
    named_group = rf"\(\?P<{name}>"
    for pattern, group in (
        (field.get("x-regex-iterator"), any_group),
        (field.get("x-regex"), any_group),
        (response_template.get("x-regex"), named_group),  # the pattern of the whole reply
    ):
        literals_around_group = rf"(?:\(\?:)?({_LITERAL}){_SPACE}{group}[^()]*\){_SPACE}({_LITERAL})"
        if isinstance(pattern, str) and (match := re.search(literals_around_group, pattern)):
            before, after = match.groups()
            return _as_literal(before.lstrip(":")), _as_literal(after)
    return None


def _as_literal(pattern: Any) -> str:
    found = re.fullmatch(f"{_SPACE}({_LITERAL}){_SPACE}", pattern) if isinstance(pattern, str) else None
    return re.sub(r"\\(.)", r"\1", found[1]).strip() if found else ""
