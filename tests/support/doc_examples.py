"""Finds the code blocks of a Markdown page, says what to do with each, and compares output with what the page shows."""

import json
import re
from dataclasses import dataclass

from markdown_it import MarkdownIt

_MARK = re.compile(r"<!-- not run: (\S.*) -->")
_SAVE = re.compile(r"[Ss]ave\s+this\s+as\s+`([^`]+)`:$")


@dataclass
class Example:
    line: int
    language: str
    text: str
    reason_not_run: str | None = None  # from a comment above the block
    file: str | None = None  # from a paragraph above the block that ends with "Save this as `FILE`:"
    output: "Example | None" = None  # the `json` or `text` block that follows a command

    @property
    def is_command(self):
        return self.language in ("sh", "python") and not (self.reason_not_run or self.file)


def examples_in(markdown):
    examples, text_before = [], ""
    for token in MarkdownIt().parse(markdown):
        if token.type in ("inline", "html_block"):
            text_before = token.content.strip()
        elif token.type in ("fence", "code_block"):
            mark, save = _MARK.fullmatch(text_before), _SAVE.search(text_before)
            example = Example(token.map[0] + 1, token.info.strip(), token.content, mark and mark[1], save and save[1])
            follows_command = examples and examples[-1].is_command and examples[-1].output is None
            if follows_command and example.language in ("json", "text") and not (mark or save):
                examples[-1].output = example
            else:
                examples.append(example)
            text_before = ""
    return examples


def is_shown_by(output, printed):
    """Return whether a program printed what this block shows.

    In both kinds of block, `...` stands for any text. A `json` block may leave out keys. A `text` block may leave out
    lines at the start and the end, and whitespace in it need not match.
    """
    if output.language == "json":
        return _json_matches(json.loads(output.text), json.loads(printed))
    return _text_matches(f"...{' '.join(output.text.split())}...".replace(" ... ", "..."), " ".join(printed.split()))


def _json_matches(shown, actual):
    if type(shown) is not type(actual):
        return False
    if isinstance(shown, dict):
        return all(key in actual and _json_matches(value, actual[key]) for key, value in shown.items())
    if isinstance(shown, list):
        return len(shown) == len(actual) and all(map(_json_matches, shown, actual))
    return _text_matches(shown, actual) if isinstance(shown, str) else shown == actual


def _text_matches(shown, actual):
    # Each atomic group keeps the first place where its piece fits, so that a mismatch cannot take exponential time.
    first, *others = map(re.escape, shown.split("..."))
    middle, last = "".join(f"(?>.*?{piece})" for piece in others[:-1]), "".join(f".*{piece}" for piece in others[-1:])
    return re.fullmatch(first + middle + last, actual, re.DOTALL) is not None
