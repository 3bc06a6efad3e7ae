"""Strings and numbers that a schema constrains. What llguidance can compile by itself is left to it."""

import json
from decimal import Decimal

import llguidance

from tabby_core.api import JsonObject
from tabby_core.runtime.cache_scope import scoped_lru_cache
from tabby_core.runtime.worker_task import checkpoint
from tabby_core.syntax.grammar.branches import BOUNDS, Flattener
from tabby_core.syntax.grammar.patterns import search_pattern, why_too_large
from tabby_core.syntax.grammar.rules import ANY_TEXT, MAX_FORCED_CHARACTERS, either, literal

MAX_COUNTED_CHARACTERS = 1_000_000  # schemas use a `maxLength` from here up to mean no limit
_SAFE_LIMIT = 2**53  # a float holds every integer below this exactly

INTEGER = "/-?(0|[1-9][0-9]{0,39})/"
# Only a number with one digit before its point may have a large exponent, or it could overflow to infinity.
NUMBER = (
    r"/-?((0|[1-9][0-9]{0,39})(\.[0-9]{1,40})?([eE](\+?[0-9]{1,2}|-[0-9]{1,3}))?"
    r"|[0-9](\.[0-9]{1,40})?[eE]\+?([0-2][0-9]{2}|30[0-7]))/"
)
_CODE_POINT = (  # what follows the backslash of a \u escape, where a surrogate must be one of a pair
    r"u(([0-9a-cA-CeEfF][0-9a-fA-F]|[dD][0-7])[0-9a-fA-F]{2}|[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})"
)

_DATE = (
    "(0(00[1-9]|0[1-9][0-9]|[1-9][0-9]{2})|[1-9][0-9]{3})"
    "-((0[13578]|1[02])-(0[1-9]|[12][0-9]|3[01])|(0[469]|11)-(0[1-9]|[12][0-9]|30)|02-(0[1-9]|1[0-9]|2[0-8]))"
    "|([0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)-02-29"
)
# RFC 3339 requires a zone. It is optional here, because a model that means a local time would have to invent one.
_TIME = r"(([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9]|23:59:60)(\.[0-9]{1,20})?([Zz]|[+-]([01][0-9]|2[0-3]):[0-5][0-9])?"
_EMAIL_WORD = r'[^\x00-\x20\x7f"(),.:;<>@\[\]\\]+'
_HOST_LABEL = r"[^\x00-\x2c./:-@\[-^`{-\x7f]+"
_EMAIL = rf'({_EMAIL_WORD}(\.{_EMAIL_WORD})*|"[^"\x00-\x1f]*")@({_HOST_LABEL}(\.{_HOST_LABEL})*|\[[0-9A-Za-z:.]+\])'
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
# Any other format is only a hint, as JSON Schema has it.
FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})[Tt]{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "email": _EMAIL,
}
_OPTIONS = {"x-guidance": {"whitespace_flexible": False, "json_allowed_escapes": 'bfnrtu"\\'}}
_UNSATISFIABLE = "nsatisfiable"  # found in llguidance's error, whether the word has a capital there or not


def quoted_string(quote: str, lengths: JsonObject) -> str:
    """Return the terminal for a string in quotes, with backslash escapes."""
    count = f"{{{lengths.get('minLength', 0)},{lengths.get('maxLength', '')}}}" if lengths else "*"
    plain = rf"[^{quote}\\\x00-\x1f]"
    slash = "" if lengths else r"\/"  # it cannot be counted, as it is one character in JSON and two in Python
    escapes = rf'\\([{quote}"\\bfnrt{slash}]|{_CODE_POINT})'
    return f"/{quote}({plain}|{escapes}){count}{quote}/"


def equal_numbers(number: float) -> str:
    """Return the terminal for the ways to write this number, such as 1, 1.0 and 1.00."""
    whole, _, fraction = f"{Decimal(repr(number)):f}".partition(".")
    fraction = fraction.rstrip("0")
    plain = rf"{whole}\.{fraction}0{{0,20}}" if fraction else rf"{whole}(\.0{{1,20}})?"
    spellings = [f"/{plain}/"]
    if "e" in repr(number):  # such as 1e-07
        spellings.append(literal(repr(number)))
    return either(spellings)


def string_keywords(branch: JsonObject, flattener: Flattener) -> JsonObject | None:
    """Return the constraints on a string that can be enforced, or None if no string meets them."""
    keywords: JsonObject = {key: branch[key] for key in ("minLength", "maxLength", "pattern") if key in branch}
    if "pattern" not in keywords and branch.get("format") in FORMAT_PATTERNS:
        keywords["pattern"] = f"^({FORMAT_PATTERNS[branch['format']]})$"
    if keywords.get("minLength", 0) > keywords.get("maxLength", float("inf")):
        return None
    if keywords.get("maxLength", 0) >= MAX_COUNTED_CHARACTERS:
        del keywords["maxLength"]
    if keywords.get("minLength", 0) > MAX_FORCED_CHARACTERS:
        flattener.slip(f"'minLength' is over {MAX_FORCED_CHARACTERS}")
        del keywords["minLength"]
    pattern = keywords.get("pattern", "")
    if reason := why_too_large(pattern):
        del keywords["pattern"]
        flattener.unsupported("pattern", f" as {pattern!r:.80}, because {reason}")
    if "pattern" in keywords:
        checkpoint(now=True)  # stops a cancelled request before the slow trial compilations
        if _UNSATISFIABLE in _error_in(f"%json {leaf('string', keywords)}"):
            return None
        # Any other error is judged by the pattern alone. With a length, it may be too much for llguidance's own JSON
        # strings, but a terminal still holds both.
        if not compiles("string", {"pattern": pattern}) or _error_in(search_pattern(pattern)):
            del keywords["pattern"]
            flattener.unsupported("pattern", f" as {pattern!r:.80}")
    return keywords


def number_keywords(branch: JsonObject, flattener: Flattener) -> JsonObject | None:
    """Return the bounds on a number that can be enforced, or None if no number meets them."""
    keywords = {key: branch[key] for key in BOUNDS if key in branch}
    are_safe_integers = all(type(bound) is int and abs(bound) < _SAFE_LIMIT for bound in keywords.values())
    if keywords.keys() <= {"minimum", "maximum"} and are_safe_integers:  # the usual case needs no trial compilation
        return keywords if keywords.get("minimum", -_SAFE_LIMIT) <= keywords.get("maximum", _SAFE_LIMIT) else None
    error = _error_in(f"%json {leaf(branch['type'], keywords)}")
    if _UNSATISFIABLE in error:
        return None
    if error:  # llguidance cannot compile these bounds, so try without `multipleOf`, and then without any
        dropped = ["multipleOf"] if "multipleOf" in keywords else list(keywords)
        flattener.unsupported(dropped[0], " at this value")
        return number_keywords({key: value for key, value in branch.items() if key not in dropped}, flattener)
    return keywords


def compiles(type_: str, keywords: JsonObject) -> bool:
    """Return whether llguidance can compile this string or number, and finds a value that meets it."""
    return not _error_in(f"%json {leaf(type_, keywords)}")


def leaf(type_: str, keywords: JsonObject) -> str:
    """Return the schema of one string or number, as it follows `%json` in a grammar."""
    return json.dumps({"type": type_} | keywords | _OPTIONS)


def bare_text(keywords: JsonObject) -> str:
    """Return the terminal for a constrained string, with no quotes or escapes."""
    parts = [ANY_TEXT]
    if "minLength" in keywords or "maxLength" in keywords:
        parts = [f"/(?s:.){{{keywords.get('minLength', 0)},{keywords.get('maxLength', '')}}}/"]
    if "pattern" in keywords:
        parts.append(search_pattern(keywords["pattern"]))
    return "(" + " & ".join(parts) + ")"


@scoped_lru_cache(1024)
def _error_in(symbol: str) -> str:
    is_error, messages = llguidance.LLMatcher.validate_grammar_with_warnings(f"start: {symbol}")
    return messages[0] if is_error else ""
