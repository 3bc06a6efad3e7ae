"""Makes and reads the `signature` of a thinking block.

Nothing is really signed. If the client asked not to see the reasoning, the signature carries it in base64, so that it
comes back with the history.
"""

import base64

_PREFIX = "tabby-core:"


def signature_of(hidden: str) -> str:
    """Return a signature that holds this reasoning. It is never empty, because clients drop unsigned blocks."""
    return _PREFIX + base64.b64encode(hidden.encode()).decode()


def hidden_in(signature: str) -> str:
    """Return the reasoning in a signature, or "" if this server did not make the signature."""
    try:
        return base64.b64decode(signature.removeprefix(_PREFIX)).decode() if signature.startswith(_PREFIX) else ""
    except ValueError:
        return ""
