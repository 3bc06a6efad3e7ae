"""Encodes reasoning as `encrypted_content`, which is the only part of it that some clients send back.

The text is only base64. It is not encrypted, and it is not secret.
"""

import base64

_PREFIX = "tabby-core:"


def seal(reasoning: str) -> str:
    return _PREFIX + base64.b64encode(reasoning.encode()).decode()


def unseal(sealed: str) -> str:
    """Return the reasoning that `seal` encoded, or "" if the text came from another server."""
    try:
        return base64.b64decode(sealed.removeprefix(_PREFIX)).decode() if sealed.startswith(_PREFIX) else ""
    except ValueError:
        return ""
