"""Reads a request's constraint from the fields that other servers define for it, such as vLLM's `guided_json`."""

import json
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from tabby_core.api.clients.thinking_fields import ThinkingFields
from tabby_core.api.errors import ApiError
from tabby_core.api.requests import Constraint, JsonObject

Schema = JsonObject | str  # a JSON Schema, as an object or as JSON text

# The keys of `structured_outputs` and `nvext` that hold a constraint. Each may also have the prefix "guided_".
_KINDS = ("json", "json_object", "regex", "choice", "grammar", "structural_tag")


class ResponseFormat(Struct):
    """OpenAI's `response_format`, with the types and keys that other servers add."""

    type: str = "text"
    json_schema: JsonObject | None = None
    schema: JsonObject | None = None
    value: Schema | None = None
    regex: str | None = None
    pattern: str | None = None
    grammar: str | None = None


class ExtraFields(ThinkingFields, kw_only=True):
    """A base class for a protocol's request struct. It adds other servers' fields for thinking and for constraints.

    A route's handler passes its `Conversation` through `with_thinking`, and calls `constraint` for the value of
    `GenerationRequest.constraint`.
    """

    response_format: ResponseFormat | None = None
    json_schema: Schema | None = None  # TabbyAPI, llama-server and SGLang
    regex_pattern: str | None = None
    grammar_string: str | None = None
    structured_outputs: JsonObject | None = None  # vLLM
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    structural_tag: Any = None
    grammar: str | ResponseFormat | None = None  # llama-server and TGI
    grammar_lazy: bool | None = None
    regex: str | None = None  # SGLang
    ebnf: str | None = None
    nvext: JsonObject | None = None  # NVIDIA NIM
    format: Schema | None = None  # Ollama

    def constraint(self, own: Constraint | None = None) -> Constraint | None:
        """Return the constraint that the request asks for, or None. Raise `ApiError` if it asks for different ones.

        `own` is the constraint that the protocol read from a field of its own, if there is one.
        """
        if self.grammar_lazy:
            message = "grammar_lazy cannot be enforced: a grammar applies to the whole answer, so leave this field out"
            raise ApiError(message, param="grammar_lazy")
        constraints = [own] if own else []
        constraints += self._extra_constraints()
        if not constraints:
            return None
        # Some clients ask for "any JSON object" as well as a schema, and the schema then wins.
        any_object = {"type": "object"}
        if any(constraint.kind == "json_schema" and constraint.value != any_object for constraint in constraints):
            constraints = [constraint for constraint in constraints if constraint.value != any_object]
        # Some send the same constraint in the fields of several servers, which is no conflict.
        first, *others = constraints
        for other in others:
            if (other.kind, other.value) != (first.kind, first.value):
                message = f"{first.field} and {other.field} cannot be used together: send only one"
                raise ApiError(message, param=first.field)
        return first

    def _extra_constraints(self) -> Iterator[Constraint]:
        for field, kind, value in self._untyped_fields():
            if value not in (None, ""):
                yield _constraint(field, kind, value)
        for field, format_ in (("response_format", self.response_format), ("grammar", self.grammar)):
            if isinstance(format_, ResponseFormat) and format_.type != "text":
                yield _of_format(field, format_)

    def _untyped_fields(self) -> Iterator[tuple[str, str, Any]]:
        """Yield the name, kind and value of each field whose value is the constraint itself, with no `type` key."""
        yield "json_schema", "json", self.json_schema or None  # in TabbyAPI, {} means no constraint
        yield "regex_pattern", "regex", self.regex_pattern
        yield "grammar_string", "grammar", self.grammar_string
        yield "grammar", "grammar", self.grammar if isinstance(self.grammar, str) else None
        yield "regex", "regex", self.regex
        yield "ebnf", "grammar", self.ebnf
        yield "format", "json", {"type": "object"} if self.format == "json" else self.format
        yield "structural_tag", "structural_tag", self.structural_tag
        for kind in ("json", "regex", "choice", "grammar"):
            yield f"guided_{kind}", kind, getattr(self, f"guided_{kind}")
        for field, options in (("structured_outputs", self.structured_outputs), ("nvext", self.nvext)):
            for key, value in (options or {}).items():
                kind = key.removeprefix("guided_")
                if kind in _KINDS and value is not False:
                    yield f"{field}.{key}", kind, value


def _constraint(field: str, kind: str, value: Any) -> Constraint:
    """Return the constraint for one field's value. `kind` is one of `_KINDS`."""
    match kind, value:
        case "json_object", _:
            return Constraint("json_schema", {"type": "object"}, field=field)
        case "json", dict():
            return Constraint("json_schema", value, field=field)
        case "json", str():
            try:
                return Constraint("json_schema", msgspec.json.decode(value, type=JsonObject), field=field)
            except (msgspec.DecodeError, RecursionError) as error:
                raise ApiError(f"{field} is not a JSON object: {error}", param=field) from None
        case "regex", str():
            return Constraint("regex", value, field=field)
        case "grammar", str():
            return Constraint("grammar", value, field=field)
        case "choice", [*choices] if choices and all(isinstance(choice, str) for choice in choices):
            options = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)
            return Constraint("grammar", f"root ::= {options}", field=field)
        case "structural_tag", _:
            raise ApiError(f"{field}: a structural_tag cannot be enforced; declare tools or a schema", param=field)
    raise ApiError(f"{field}: {value!r:.60} is not valid here", param=field, code="invalid_value")


def _of_format(field: str, wanted: ResponseFormat) -> Constraint:
    """Return the constraint of a `response_format`, whose schema each server expects under another key."""
    wrapper = wanted.json_schema or {}
    if "schema" in wrapper:
        schema = wrapper["schema"]
    elif "type" in wrapper or "properties" in wrapper:  # TabbyAPI takes a schema without its wrapper
        schema = wrapper
    else:
        schema = wanted.schema or wanted.value
    match wanted.type:
        case "json_object" | "json":
            return _constraint(field, "json", schema or {"type": "object"})
        case "json_schema" if isinstance(schema, dict):
            is_described = "schema" in wrapper and isinstance(wrapper.get("description"), str)
            description = wrapper["description"] if is_described else ""
            is_strict = wrapper.get("strict") is True
            return Constraint("json_schema", schema, strict=is_strict, description=description, field=field)
        case "json_schema":
            raise ApiError(f"{field}.json_schema.schema must be a JSON Schema", param=field)
        case "regex" | "grammar" | "structural_tag":
            return _constraint(field, wanted.type, wanted.regex or wanted.pattern or wanted.grammar or wanted.value)
    raise ApiError(f"{field}.type: {wanted.type!r:.40} cannot be enforced", param=f"{field}.type", code="invalid_value")
