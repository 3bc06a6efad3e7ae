"""Measures how deeply JSON text nests, without decoding it."""

_NOT_STRUCTURE = bytes(byte for byte in range(256) if byte not in b'"[]{}')
_ONE_KIND = bytes.maketrans(b"[]{}", b"()()")


def nests_deeper(data: bytes, limit: int) -> bool:
    """Return whether the JSON has more than `limit` levels of arrays and objects.

    This keeps only the brackets outside strings, and then removes the innermost pairs once for each level. It uses only
    methods of `bytes`, which are much faster than a Python loop over the text.
    """
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    outline = unescaped.translate(_ONE_KIND, _NOT_STRUCTURE).replace(b'""', b"")  # only quotes and brackets
    brackets = b"".join(outline.split(b'"')[::2])  # the parts that this skips are inside strings
    for _ in range(limit):
        if b"()" not in brackets:
            break
        brackets = brackets.replace(b"()", b"")
    too_many_unclosed = b"(" * (limit + 1)
    return b"()" in brackets or too_many_unclosed in brackets
