"""Extracts the input of a custom tool from a call's arguments, `{"input": "the text"}`, while they stream."""

import json
import re

from tabby_plugins.common.custom_tools.declaration import INPUT_KEY

_OPENING = re.compile(rf'\s*\{{\s*"{INPUT_KEY}"\s*:\s*"')
_LONGEST_OPENING = 64  # after so many characters, `feed` stops looking for the opening
# The content of a JSON string, up to its closing quote or to an escape that is not complete yet.
_CHARACTERS = re.compile(
    r"""(?: [^"\\]+
          | \\[^u]
          | \\u (?!d[89ab]) \w{4}
          # The first half of a surrogate pair matches only once the text after it has arrived.
          | \\u \w{4} (?: \\ud[c-f]\w\w | (?= [^\\] | \\[^u] | \\u\w{4} ) )
        )*+""",
    re.VERBOSE | re.IGNORECASE,
)
_SURROGATE = re.compile("[\ud800-\udfff]")


class CustomInputDecoder:
    """Decodes the input of one call."""

    def __init__(self) -> None:
        self._held: list[str] = []  # the text that has not been decoded yet
        self._size = 0  # the characters that came before the string opened
        self._opened = False  # whether the input's string has begun
        self._closed = False

    def feed(self, arguments: str) -> str:
        """Return the text that this piece adds. Arguments that do not start with the key "input" wait for `finish`."""
        if self._closed:
            return ""
        self._held.append(arguments)
        if not self._opened:
            opening = _OPENING.match("".join(self._held)) if self._size < _LONGEST_OPENING else None
            self._size += len(arguments)
            if not opening:
                return ""
            self._opened = True
            self._held = [opening.string[opening.end() :]]
        text = "".join(self._held)
        match = _CHARACTERS.match(text)
        assert match  # the pattern matches an empty text too
        decodable = match[0]
        remainder = text[match.end() :]
        self._held = [remainder]
        self._closed = remainder.startswith('"')
        return _encodable(json.loads(f'"{decodable}"')) if "\\" in decodable else decodable

    def finish(self) -> str:
        """Return the text of complete arguments that `feed` could not stream."""
        return "" if self._opened else whole_input("".join(self._held))


def whole_input(arguments: str) -> str:
    """Return the string under the only key, or under "input" if there are several, or else the JSON itself."""
    try:
        members = json.loads(arguments, parse_int=float)  # int() would refuse thousands of digits
    except ValueError:  # the unclosed JSON of a broken call has no input
        return ""
    value = next(iter(members.values()), "") if len(members) < 2 else members.get(INPUT_KEY)
    return _encodable(value) if isinstance(value, str) else arguments


def _encodable(text: str) -> str:
    """Replace each lone surrogate, which JSON's escapes allow and UTF-8 does not."""
    return _SURROGATE.sub("\ufffd", text)
