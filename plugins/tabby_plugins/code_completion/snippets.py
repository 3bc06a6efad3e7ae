"""Chooses which of the editor's snippets of other files go into the prompt, before the code at the cursor."""

from collections.abc import Awaitable, Callable, Iterable

from tabby_plugins.code_completion.cursor import Cursor
from tabby_plugins.code_completion.line_endings import with_lf
from tabby_plugins.code_completion.wire import Segments, Snippet

Cost = Callable[[Snippet], Awaitable[int]]

_MAX_CANDIDATES = 32
_CHARACTERS_PER_TOKEN = 4
_MAX_PATH = 256
_NEARBY = 20_000  # characters on each side of the cursor that are assumed to be in the prompt
_MIN_ROOM = 32  # the fewest tokens for a snippet; a smaller one would hold little more than its path


def one_line(path: str) -> str:
    return " ".join(path[-_MAX_PATH:].splitlines())


def from_editor(segments: Segments) -> list[Snippet]:
    """Return the snippets that the editor sent, the most useful first."""
    changed = segments.relevant_snippets_from_changed_files or []
    opened = segments.relevant_snippets_from_recently_opened_files or []
    return [*(segments.declarations or []), *_best_first(changed), *_best_first(opened)]


class SnippetSelector:
    """Picks snippets that fit in `room` tokens together, and skips code that the prompt already shows."""

    def __init__(self, cursor: Cursor, filepath: str | None, room: int, cost: Cost) -> None:
        self.snippets: list[Snippet] = []
        self.used = 0  # the tokens that they take
        self._room = room
        self._cost = cost
        self._filepath = filepath
        self._chosen: list[list[str]] = []  # the lines of each snippet in `snippets`
        # The cursor's own line is left out, so that typing on it changes no choice.
        below = cursor.suffix.removeprefix(cursor.rest)
        self._shown = set(_lines(cursor.above[-_NEARBY:] + below[:_NEARBY]))

    async def choose(self, candidates: list[Snippet]) -> None:
        """Add to `snippets`, in order, as much of each candidate as is new and fits."""
        for candidate in candidates[:_MAX_CANDIDATES]:
            # One snippet gets at most half of the room, unless the room is small.
            allowed = min(max(self._room // 2, 2 * _MIN_ROOM), self._room - self.used)
            if allowed < _MIN_ROOM:
                return
            # This generous cut only bounds the work on a huge candidate.
            body = with_lf(candidate.body[: 2 * _CHARACTERS_PER_TOKEN * self._room]).strip("\n")
            if self._is_shown(candidate.filepath, _lines(body)):
                continue
            # A long snippet is cut to its first lines, which hold the signature. Counting tokens is slow, so the first
            # cut is estimated from characters.
            body = _first_lines(self._before_repeat(body), _CHARACTERS_PER_TOKEN * allowed)
            while not self._is_shown(candidate.filepath, _lines(body)):  # this also ends once nothing is left
                snippet = Snippet(one_line(candidate.filepath), body, candidate.score)
                if (tokens := await self._cost(snippet)) <= allowed:
                    self.snippets.append(snippet)
                    self.used += tokens
                    self._chosen.append(_lines(body))
                    self._shown.update(_lines(body))
                    break
                body = _first_lines(body, int(0.9 * len(body) * allowed / tokens))  # aim a tenth below the limit

    def _before_repeat(self, body: str) -> str:
        """Cut a body where it first repeats a whole chosen snippet. A class whose method was chosen keeps its top."""
        lines = body.split("\n")
        code = _lines(body)  # without the blank lines
        line_numbers = [number for number, line in enumerate(lines) if line.strip()]  # one for each line of `code`
        for start, line_number in enumerate(line_numbers):
            if any(code[start] == chosen[0] and code[start : start + len(chosen)] == chosen for chosen in self._chosen):
                return "\n".join(lines[:line_number])
        return body

    def _is_shown(self, filepath: str, lines: list[str]) -> bool:
        """Return whether a snippet with these lines would add too little to the prompt."""
        if not lines:
            return True
        if lines[0] not in self._shown:
            return False
        # A snippet of the current file whose first line is in the prompt is an older version of the code being edited.
        if self._filepath and f"/{self._filepath}".replace("\\", "/").endswith(f"/{filepath}"):
            return True
        shown_count = sum(line in self._shown for line in lines)
        return 3 * shown_count >= 2 * len(lines)  # at least two thirds


def _first_lines(text: str, characters: int) -> str:
    return (text if len(text) <= characters else text[: characters + 1].rpartition("\n")[0]).rstrip()


def _lines(text: str) -> list[str]:
    return [stripped for line in text.split("\n") if (stripped := line.strip())]


def _best_first(snippets: Iterable[Snippet]) -> list[Snippet]:
    return sorted(snippets, key=lambda snippet: -snippet.score)
