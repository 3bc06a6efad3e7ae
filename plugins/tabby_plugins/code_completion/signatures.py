"""Chooses the signature to show for the call that is being typed. A mere namesake would mislead the model."""

import logging
import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from tabby_core.api import SearchHit, Services, run_in_worker
from tabby_plugins.code_completion.cursor import Cursor
from tabby_plugins.code_completion.overlap import unpaired
from tabby_plugins.code_completion.wire import Snippet

logger = logging.getLogger(__name__)

_NEARBY = 1000  # characters before the cursor
_RECENT_CHARACTERS = 4000  # above the cursor's line
_HITS_FOR_CALL = 3
_MAX_CHARACTERS = 300  # of a signature
_CALLEE_CHARACTERS = 120  # how much of a call's end is searched for its callee
_CALLEE = re.compile(r"(?:\b(\w++)(?:\.|::|->)|(\.))?\b(\w++)\Z")
_SEVERAL_WORDS = re.compile(r"[a-z0-9][_A-Z]\w")


class SignatureFinder:
    """Asks the search providers in order, on worker threads. It is used on the event loop."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._complaints: dict[str, str] = {}  # the last error that was logged for each provider

    async def find(self, cursor: Cursor, language: str) -> Snippet | None:
        """Return the signature of the function whose call is open at the cursor, if it is known."""
        if not (call := _up_to_open_call(cursor.typed)):
            return None
        above = cursor.above[-_RECENT_CHARACTERS:]
        for provider in self._services.search_providers:
            try:
                hits = await run_in_worker(provider.related, above + call, language, _HITS_FOR_CALL)
            except Exception as error:  # the completion must still succeed
                # A repeated error is logged only once, because every keystroke may cause a request.
                if self._complaints.get(provider.name) != str(error):
                    self._complaints[provider.name] = str(error)
                    logger.warning("Completing without snippets from %s: %r", provider.name, error)
                continue
            if hits:
                return _signature_for(call, above, hits)
        return None


def _up_to_open_call(typed: str) -> str:
    """Return the cursor's line up to its last parenthesis that is still open, or "" if there is none."""
    line = typed[-_NEARBY:]
    return next((line[: place + 1] for place in reversed(unpaired(line).opening) if line[place] == "("), "")


def _signature_for(call: str, above: str, hits: Sequence[SearchHit]) -> Snippet | None:
    """Return the signature of the function that `call` opens, if the code `above` shows which hit that is."""
    callee = _CALLEE.search(call[-_CALLEE_CHARACTERS:].removesuffix("("))
    if not callee:
        return None
    # `json.loads` has an owner, `f().loads` only a dot, and `loads` neither.
    owner, dot, name = callee.groups()
    may_be_method = bool(owner or dot)
    namesakes = [hit for hit in hits if hit.name == name and (may_be_method or hit.kind != "method")]
    if owner:
        meant = [hit for hit in namesakes if owner in _module_names(hit)]
    else:
        imports = " ".join(line for line in above.splitlines() if name in line and "import" in line)
        imported_words = set(re.findall(r"\w+", imports))
        meant = [hit for hit in namesakes if _module_names(hit) & imported_words]
    # A name of one word, such as `get`, is as likely to be the language's or a library's own.
    if not meant and len(namesakes) == 1 and _SEVERAL_WORDS.search(name):
        meant = namesakes
    if not meant:
        return None
    best = meant[0]
    signature = _signature(best)
    return None if signature in above else Snippet(best.filepath, signature, best.score)  # the prompt needs no copy


def _module_names(hit: SearchHit) -> set[str]:
    path = PurePosixPath(hit.filepath)
    return {path.stem, path.parent.name}


def _signature(hit: SearchHit) -> str:
    """Return the definition's first statement, on one line."""
    name_offset = max(0, hit.body.find(hit.name))
    start = hit.body.rfind("\n", 0, name_offset) + 1  # of the name's line, which is after any decorators
    text = ""
    for line in hit.body[start : start + _MAX_CHARACTERS].split("\n"):
        text = f"{text} {line.strip()}".lstrip()
        if all(text[place] == "{" for place in unpaired(text).opening):  # at most the body's brace is still open
            break
    return text
