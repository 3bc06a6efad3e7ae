"""Carries reasoning in an opaque field, such as a signature, which is the only part of it that some clients send back.

The text is only base64. It is neither signed nor secret.
"""

import base64

_PREFIX = "tabby-core:"


def seal_reasoning(reasoning: str) -> str:
    """Return the text for such a field. It is never empty, because clients drop reasoning that has no signature."""
    return _PREFIX + base64.b64encode(reasoning.encode()).decode()


def unseal_reasoning(sealed: str) -> str:
    """Return the reasoning that `seal_reasoning` encoded, or "" if the text came from another server."""
    try:
        return base64.b64decode(sealed.removeprefix(_PREFIX)).decode() if sealed.startswith(_PREFIX) else ""
    except ValueError:
        return ""
