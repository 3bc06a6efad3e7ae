"""Chooses the signature to show for the call that is being typed. A mere namesake would mislead the model."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from tabby_core.api import SearchHit
from tabby_plugins.code_completion.overlap import unpaired
from tabby_plugins.code_completion.wire import Snippet

_NEARBY = 1000  # characters before the cursor
_MAX_CHARACTERS = 300  # of a signature
_CALLEE = re.compile(r"(?:\b(\w++)(?:\.|::|->)|(\.))?\b(\w++)\Z")
_SEVERAL_WORDS = re.compile(r"[a-z0-9][_A-Z]\w")


def up_to_open_call(typed: str) -> str:
    """Return the cursor's line up to its last parenthesis that is still open, or "" if there is none."""
    line = typed[-_NEARBY:]
    return next((line[: place + 1] for place in reversed(unpaired(line).opening) if line[place] == "("), "")


def signature_for(call: str, above: str, hits: Sequence[SearchHit]) -> Snippet | None:
    """Return the signature of the function that `call` opens, if the code shows which of the hits that is.

    `call` is the cursor's line up to and including an open parenthesis, and `above` is the code above that line.
    """
    if not (callee := _CALLEE.search(call[-120:-1])):  # the text just before the parenthesis
        return None
    # `json.loads` has an owner, `f().loads` only a dot, and `loads` neither.
    owner, dot, name = callee.groups()
    namesakes = [hit for hit in hits if hit.name == name and (owner or dot or hit.kind != "method")]
    if owner:
        meant = [hit for hit in namesakes if owner in _module_names(hit)]
    else:
        imports = " ".join(line for line in above.splitlines() if name in line and "import" in line)
        meant = [hit for hit in namesakes if not _module_names(hit).isdisjoint(re.findall(r"\w+", imports))]
    # A name of one word, such as `get`, is as likely to be the language's or a library's own.
    if not meant and len(namesakes) == 1 and _SEVERAL_WORDS.search(name):
        meant = namesakes
    if not meant or (signature := _signature(meant[0])) in above:  # the prompt may show it already
        return None
    return Snippet(meant[0].filepath, signature, meant[0].score)


def _module_names(hit: SearchHit) -> set[str]:
    path = PurePosixPath(hit.filepath)
    return {path.stem, path.parent.name}


def _signature(hit: SearchHit) -> str:
    """Return the definition's first statement, on one line."""
    start = hit.body.rfind("\n", 0, max(0, hit.body.find(hit.name))) + 1  # after any decorators
    text = ""
    for line in hit.body[start : start + _MAX_CHARACTERS].split("\n"):
        text = f"{text} {line.strip()}".lstrip()
        if all(text[place] == "{" for place in unpaired(text).opening):  # at most the body's brace is still open
            break
    return text
