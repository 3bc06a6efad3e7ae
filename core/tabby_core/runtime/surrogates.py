"""Repairs JSON that contains half of a UTF-16 surrogate pair.

JavaScript clients may cut a string in the middle of a pair. JSON allows the lone half, but msgspec refuses it.
"""

import re

_ANY_HALF = re.compile(rb"\\u[dD][89a-fA-F]")
# An escaped backslash and a whole pair are matched too, so that no part of them is taken for a lone half.
_ESCAPE = re.compile(
    rb"\\(?:\\|u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|(u[dD][89a-fA-F][0-9a-fA-F]{2}))"
)


def without_lone_surrogates(json_text: bytes) -> bytes:
    """Return the JSON with U+FFFD in place of each half of a surrogate pair that stands alone."""
    if not _ANY_HALF.search(json_text):
        return json_text
    return _ESCAPE.sub(lambda escape: rb"\ufffd" if escape[1] else escape[0], json_text)
