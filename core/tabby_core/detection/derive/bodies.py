"""Finds how a printed call holds its arguments: as an `Envelope`, `Object`, `Keywords`, `Elements` or `Parameters`.

The patterns look for the keys and values of the sample `specimens.PLAIN`, and capture the markup between them.
That sample is `{"Qa": "Qfirst", "Qb": 731, "Qc": true, "Qd": "Qlast"}`. `NESTED` has an array that begins with "Qone",
and `AWKWARD` has a string with a `<`, a newline and quotes.
"""

import json
import re
from contextlib import suppress

from msgspec import Struct

from tabby_core.api import Elements, Envelope, Keywords, Object, Parameters, Spelling
from tabby_core.api.vocabulary import Body
from tabby_core.detection.derive.atoms import TAG, common_end, common_last_literals, common_start, leading_space
from tabby_core.detection.derive.specimens import AWKWARD, NESTED, PLAIN, Specimens
from tabby_core.prompt.probe import NAME
from tabby_core.syntax.literals import CDATA

_TAGGED = re.compile("(.*?)Qa(.*?)Qfirst(.*?)Qb(.*?)731.*?Qc(.*?)([Tt]rue).*?Qd.*?Qlast", re.DOTALL)
_ELEMENTS = re.compile(r"(.*?)Qa(\S+?)Qfirst(\S+?)Qa(.+?)Qb.*?Qlast\3Qd", re.DOTALL)
_BRACKETED = re.compile(
    r"""[{(]\s*(?P<key_quote>["']?)Qa(?P=key_quote)\s*[:=](?P<space>\s*)(?P<quote>\S+?)Qfirst(?P=quote)\s*,"""
    r""".*?(?P<quoted>(?P=quote))?731.*?(?P<true>[Tt]rue).*?Qlast(?P=quote)[\s,]*[})]""",
    re.DOTALL,
)


class FoundBody(Struct, frozen=True):
    """The description of a call's arguments, and where they start and end in the printed text."""

    body: Body
    start: int
    end: int


def find_body(text: str, specimens: Specimens) -> FoundBody | None:
    """Return the first body in a text that has calls with the `PLAIN` arguments."""
    return _envelope(text) or _bracketed(text, specimens) or _elements(text, specimens) or _tagged(text, specimens)


def _envelope(text: str) -> FoundBody | None:
    """Find a JSON object that has the sample's name and arguments under any keys, as in `{"name": ...}`."""
    for brace in re.finditer("{", text):
        with suppress(ValueError):
            members, end = json.JSONDecoder().raw_decode(text, brace.start())
            name_key = next((key for key, value in members.items() if value == NAME), "")
            arguments_key = next((key for key, value in members.items() if value in (PLAIN, json.dumps(PLAIN))), "")
            if name_key and arguments_key:
                # Any further key holds the call's id, except for OpenAI's "type".
                id_key = next((key for key in members if key not in (name_key, arguments_key, "type")), "")
                first_key = next(iter(members))
                spelling = Spelling(compact='"Qb":7' in text[brace.start() : end])  # no space follows the colon
                envelope = Envelope(name_key, arguments_key, id_key, id_first=id_key == first_key, values=spelling)
                return FoundBody(envelope, brace.start(), end)
    return None


def _bracketed(text: str, specimens: Specimens) -> FoundBody | None:
    """Find arguments such as `{"Qa": "Qfirst", ...}` or `(Qa="Qfirst", ...)`, and how their values are spelled."""
    match = _BRACKETED.search(text)
    if match is None:
        return None
    raw_quote = "" if match["quote"] in "\"'" else match["quote"]  # a marker in place of quotes, such as <escape>
    quotes_all = bool(raw_quote and match["quoted"])  # even the number has it
    python = match["true"] == "True" and not quotes_all
    if match.group().startswith("("):
        return FoundBody(Keywords(Spelling(python, raw_quote, quotes_all=quotes_all)), *match.span())
    is_compact = not match["space"] and (quotes_all or ", " not in specimens.calls(NESTED))
    spelling = Spelling(python, raw_quote, bare_keys=not match["key_quote"], compact=is_compact, quotes_all=quotes_all)
    return FoundBody(Object(spelling), *match.span())


def _elements(text: str, specimens: Specimens) -> FoundBody | None:
    """Find arguments such as `<Qa>Qfirst</Qa><Qb>`, whose tags are named after their keys."""
    match = _ELEMENTS.match(text)
    if match is None:
        return None
    # In that example, `before_key` ends with `<`, and the other three are `>`, `</` and `><`.
    before_key, after_key, before_closing_key, between = match.groups()
    after_closing_key = common_start(between, after_key)
    key_opener = between.removeprefix(after_closing_key).lstrip()
    gap = leading_space(between.removeprefix(after_closing_key))
    # If an array's items have tags too, this finds their name.
    item_tag = re.search(rf"{re.escape(key_opener)}(\w+){re.escape(after_key)}Qone", specimens.calls(NESTED))
    item_name = item_tag.group(1) if item_tag else ""
    opening_tag, closing_tag = (key_opener, after_key), (before_closing_key, after_closing_key)
    body = Elements(opening_tag, closing_tag, item=item_name, gap=gap)
    start = len(before_key) - len(key_opener)
    end = match.end() + len(after_closing_key)
    if text.startswith(gap, end):
        end += len(gap)
    return FoundBody(body, start, end)


def _tagged(text: str, specimens: Specimens) -> FoundBody | None:
    """Find arguments such as `<key>Qa</key><value>Qfirst</value>`, from the markup between the known words."""
    match = _TAGGED.match(text)
    if match is None:
        return None
    # In that example, `before_string` is `</key><value>`, and `between` is `</value><key>`, up to the next key.
    # `before_number` and `before_boolean` are like `before_string`, for the next two values.
    before_key, before_string, between, before_number, before_boolean, true_spelling = match.groups()
    _, _, after_name = before_key.rpartition(NAME)
    key_opener = common_last_literals(after_name, between) or common_end(after_name, between).lstrip()
    closing = between.removesuffix(key_opener)
    # The frame is whitespace that stands at both ends of a value, and is no part of it.
    frame = leading_space(closing) if before_string.endswith(leading_space(closing)) else ""
    before_string = before_string.removesuffix(frame)
    before_number = before_number.removesuffix(frame)
    before_boolean = before_boolean.removesuffix(frame)

    is_typed = before_string != before_number  # the opener says whether a value is a string
    # An opener that differs between a number and a boolean names the value's type.
    if before_boolean != before_number:
        before_number = before_boolean.replace("boolean", "{type}")
    tag = TAG.match(before_string)
    if tag:
        key_closer = tag.group()
    elif is_typed:
        key_closer = before_string[:1]  # one character, such as the quote in `name="Qa" string="true">`
    else:
        key_closer = before_string
    opener = before_string.removeprefix(key_closer)
    closer = closing.removeprefix(frame)
    # The gap is whitespace that follows both a key's closer and a value's.
    gap = leading_space(opener) if tag and closer.endswith(leading_space(opener)) else ""
    cdata_opener, _ = CDATA
    body = Parameters(
        key=(key_opener, key_closer),
        value=(opener.removeprefix(gap), closer.removesuffix(gap)),
        frame=frame,
        gap=gap,
        values=Spelling(python=true_spelling == "True"),
        json_opener=before_number.removeprefix(key_closer + gap) if is_typed else "",
        cdata=cdata_opener in specimens.calls(AWKWARD),
    )
    # Whitespace that only separates two arguments does not follow the last one.
    last_closing = closing if text.startswith(closing, match.end()) else closing.rstrip()
    return FoundBody(body, len(before_key) - len(key_opener), match.end() + len(last_closing))
