"""Builds a completion's prompt from the code around the cursor and snippets of other files, within a token limit.

The engine can reuse its cache only up to the first token that differs. So the cursor's line comes last, after the
layout's last marker, as if the model had begun to write it. Typing then only adds to the prompt. That needs token
healing, by which the model writes the prompt's last tokens again and so can finish half a word.
"""

import re
from collections.abc import Awaitable, Callable

from msgspec import Struct

from tabby_core.api import Span
from tabby_plugins.code_completion.cursor import Cursor
from tabby_plugins.code_completion.languages import CommentSyntax, comments_of_file
from tabby_plugins.code_completion.layouts import PromptLayout, fill
from tabby_plugins.code_completion.snippets import SnippetSelector, one_line
from tabby_plugins.code_completion.window import around_cursor
from tabby_plugins.code_completion.wire import Snippet

_SLACK = 8  # spare tokens, for BOS and for the joins between parts that were counted separately
_STEPS_IN_ROOM = 16  # the cursor's line takes up the room in whole steps, so that the window seldom moves
_CLOSERS = re.compile(r"[])}\"'`;:,\s]+")
_REPOSITORY_NAME = re.compile(r"[^/][/:]([\w.-]+?)(?:\.git)?/*\Z")


class CodePrompt(Struct, frozen=True):
    """A finished prompt, and the snippets that it includes."""

    spans: list[Span]
    snippets: list[Snippet] = []


class CodePromptBuilder(Struct, frozen=True):
    """Builds the prompts for one cursor, on the event loop."""

    cursor: Cursor
    path: str | None  # of the cursor's file, if the editor has sent it
    git_url: str | None  # of its repository
    layout: PromptLayout
    comments: CommentSyntax | None  # without it, each snippet is commented as its own file would be
    count: Callable[[Span], Awaitable[int]]  # returns the number of tokens in a span
    heals_tokens: bool

    async def build(
        self, candidates: list[Snippet], signature: Snippet | None, room: int, snippet_room: int
    ) -> CodePrompt:
        """Return a prompt of at most `room` tokens, of which the chosen `candidates` take at most `snippet_room`."""
        frame = await self._cost(self._arrange([], prefix="", suffix=""))  # the tokens of the layout's own text
        # The snippets and the layout together take at most half of the room.
        selector = SnippetSelector(self.cursor, self.path, min(snippet_room, room // 2 - frame), self.snippet_cost)
        await selector.choose(candidates)
        return await self.build_after(selector.snippets, room - selector.used, signature)

    async def build_after(self, snippets: list[Snippet], room: int, signature: Snippet | None = None) -> CodePrompt:
        """Return a prompt that has all these snippets, and at most `room` tokens besides them."""
        empty_layout = self._arrange([] if snippets else None, prefix="", suffix="")
        room -= await self._cost(empty_layout) + _SLACK
        step = max(1, room // _STEPS_IN_ROOM)
        prefix, line, suffix = self._parts(characters=2 * step)
        if signature and self.comments:
            prefix, line = self._with_comment(prefix, line, self.comments.commented(signature.body))
        if self.heals_tokens:  # the line's tokens are rounded up to whole steps, so typing seldom changes the room
            line_tokens = await self.count(Span(line))
            room -= (line_tokens // step + 1) * step
        prefix, suffix = await around_cursor(prefix, suffix, max(1, room), count=lambda text: self.count(Span(text)))
        spans = self._arrange(snippets or None, prefix, suffix)
        if line:
            spans.append(Span(line))
        return CodePrompt(spans, [*snippets, signature] if signature else snippets)

    async def snippet_cost(self, snippet: Snippet) -> int:
        return await self._cost(self._snippet(snippet))

    def _parts(self, characters: int) -> tuple[str, str, str]:
        """Return the layout's prefix, the part of the cursor's line that follows the layout, and the layout's suffix.

        Of a long line, only the end follows the layout: between one and two times `characters`. That end starts at a
        multiple of `characters`, so that it seldom moves while the user types.
        """
        line = ""
        suffix = self.cursor.suffix
        # Without healing, a model copes better with half a word in the prefix, where its training had such words.
        if self.heals_tokens:
            typed = self.cursor.typed
            chunks_in_prefix = max(0, len(typed) // characters - 1)
            line = typed[chunks_in_prefix * characters :]
            # Editors add closing brackets and quotes by themselves, which would change the suffix. The model writes
            # its own instead, and `fit_between` removes them.
            if line.strip() and _CLOSERS.fullmatch(self.cursor.rest):
                suffix = suffix[len(self.cursor.rest) :]
        if not self.layout.takes_suffix:
            suffix = ""
        elif not suffix:
            suffix = "\n"  # models were trained on files that end in a newline, and without one do not stop writing
        return self.cursor.prefix.removesuffix(line), line, suffix

    def _with_comment(self, prefix: str, line: str, comment: str) -> tuple[str, str]:
        """Return `prefix` and `line` with a comment right above the cursor's line, where it spoils the least cache."""
        typed = self.cursor.typed
        indent = typed.removesuffix(typed.lstrip())
        commented = indent + comment + typed
        if line == typed:
            return prefix, commented
        return (self.cursor.above + commented).removesuffix(line), line  # some or all of `typed` is in the prefix

    def _arrange(self, snippets: list[Snippet] | None, prefix: str, suffix: str) -> list[Span]:
        """Return the spans of the filled layout. If `snippets` is None, that is the layout for a single file."""
        snippet_spans = [span for snippet in snippets or () for span in self._snippet(snippet)]
        multi_file = self.layout.multi_file
        if multi_file is None or snippets is None:  # any snippets are comments, and go before the prefix
            comments = "".join(span.text for span in snippet_spans)
            return fill(self.layout.template, prefix=comments + prefix, suffix=suffix)
        match = _REPOSITORY_NAME.search(one_line(self.git_url or ""))
        repository = match[1] if match else "project"
        path = one_line(self.path or "untitled")
        return [
            *fill(multi_file.header, repository=repository),
            *snippet_spans,
            *fill(multi_file.this_file, path=path, prefix=prefix, suffix=suffix),
        ]

    def _snippet(self, snippet: Snippet) -> list[Span]:
        if multi_file := self.layout.multi_file:
            return fill(multi_file.other_file, path=snippet.filepath, body=snippet.body)
        comments = self.comments or comments_of_file(snippet.filepath)
        return [Span(comments.commented(f"Path: {snippet.filepath}\n{snippet.body}") + "\n")]

    async def _cost(self, spans: list[Span]) -> int:
        return sum([await self.count(span) for span in spans])
