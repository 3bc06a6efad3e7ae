"""Writes a job's prompt as text, for the engines that take an image only with a prompt of that kind.

Such an engine finds control tokens and image markers anywhere in the text. So where a user has typed one, a zero-width
space is put inside it. The prompt's ids show which those are: the template's own are added tokens, and the user's are
spelled with ordinary ones.
"""

import re
from collections.abc import Iterable
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import TypeVar

from tokenizers import Tokenizer

from tabby_core.api import Job, Media, ModelFacts

T = TypeVar("T", str, list[int])

_BREAK = "\\g<0>\N{ZERO WIDTH SPACE}"  # as a replacement, it puts the space after the match


class PromptWriter:
    """Writes the prompts of one model. Its methods block."""

    def __init__(self, folder: Path, facts: ModelFacts) -> None:
        self._folder = folder
        self._added = {token.id: text for text, token in facts.added_tokens.items()}
        # Whitespace is left alone, and a token of one character has no inside for the zero-width space.
        self._control = [text for text in facts.added_tokens if len(text.strip()) > 1]

    def text(self, job: Job, marker: str) -> str:
        """Return the prompt with `marker` in each image's place, and nowhere else."""
        if isinstance(job.prompt, str):  # The core has broken the user's control tokens, but does not know the marker.
            typed = _starts_of([marker.strip(), *(token for token in self._control if token in marker)])
            return marker.join(typed.sub(_BREAK, part) for part in between_images(job.prompt, job.media))
        typed = _starts_of([marker.strip(), *self._control])
        return marker.join(self._decode(ids, typed) for ids in between_images(job.prompt, job.media))

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def _decode(self, ids: list[int], typed: re.Pattern[str]) -> str:
        """Return the text of the ids. Added tokens stay whole, and what `typed` finds among the others is broken."""
        pieces: list[str] = []
        for is_added, run in groupby(ids, key=self._added.__contains__):
            if is_added:
                pieces += map(self._added.__getitem__, run)
            else:
                text = self._tokenizer.decode(list(run), skip_special_tokens=False)
                pieces.append(typed.sub(_BREAK, text))
        return "".join(pieces)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return read_tokenizer(self._folder)


def read_tokenizer(folder: Path) -> Tokenizer:
    tokenizer: Tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8-sig"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def between_images(prompt: T, media: tuple[Media, ...]) -> list[T]:
    """Return the parts of a prompt that come before, between and after its images."""
    starts = [0, *(image.start + image.length for image in media)]
    ends = [*(image.start for image in media), None]
    return [prompt[start:end] for start, end in zip(starts, ends, strict=True)]


def _starts_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Match only a token's first character, because tokens may overlap."""
    return re.compile(f"(?={'|'.join(map(re.escape, tokens))}).", re.DOTALL)
