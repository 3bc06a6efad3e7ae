"""The built-in reasoning extractor, for reasoning that stands between two tags at the start of the reply."""

from typing import Literal, Self

from tabby_core.api import ModelText, Piece, ReasoningExtractor, Splitter, Start, hookimpl
from tabby_core.syntax.markers import markers

THINK = ("<think>", "</think>")


class TagPair(ReasoningExtractor):
    """The extractor for one pair of tags. It never changes, so threads may share it."""

    name = "tags"

    def __init__(self, opener: str = THINK[0], closer: str = THINK[1], *, closes_any_turn: bool = False) -> None:
        """With `closes_any_turn`, the closer also ends a user's message, so does not show that reasoning is over."""
        self._closes_any_turn = closes_any_turn
        self.opener = opener
        self.closer = closer

    def detect(self, model: ModelText) -> bool:
        return _found_tags(model) is not None

    def for_model(self, model: ModelText) -> Self:
        return type(self)(*(_found_tags(model) or next(iter(model.likely_tags), THINK)))

    def start(self, prompt: str) -> Start:
        ending = prompt[-1024:].rstrip()  # only the end matters, and a prompt may be long
        if ending.endswith(self.closer.strip()) and not self._closes_any_turn:
            return "closed"
        return "open" if ending.endswith(self.opener.strip()) else "undecided"

    def splitter(self, start: Start) -> Splitter:
        if start == "closed":
            return Unsplit()
        return TagSplitter(self.opener.strip(), self.closer.strip(), is_open=start == "open")


class Unsplit(Splitter):
    """A splitter for a reply without reasoning tags, which labels all text as `kind`. Each belongs to one parser."""

    kind: Literal["reasoning", "content"] = "content"

    def feed(self, text: str) -> list[Piece]:
        return [(self.kind, text)]

    def flush(self) -> list[Piece]:
        return []


class TagSplitter(Splitter):
    """Splits one reply at its reasoning tags, which it labels as markup."""

    def __init__(self, opener: str, closer: str, is_open: bool) -> None:
        self.in_reasoning = is_open
        self._opener = opener
        self._closer = closer
        self._find_closer = markers(closer).find
        self._at_start = True  # the opener is a tag only at the start, where it may repeat the prompt's
        self._partial_tag = ""  # the end of the text so far, if the next chunk may make a tag of it
        self._leading_space: list[str] = []  # whitespace at the start, held until it is known if the opener follows
        # The text after a call inside the reasoning. It is reasoning if the closer follows, and otherwise content.
        self._since_call: list[str] | None = None

    def feed(self, text: str) -> list[Piece]:
        if self._at_start:
            return self._feed_start(text)
        if not self.in_reasoning:
            return [("content", text)]
        text = self._partial_tag + text
        match = self._find_closer(text)
        if match is None and self._since_call is None:
            self._partial_tag = ""
            return [("reasoning", text)]
        tag_start = match.start() if match else len(text)
        before, from_tag = text[:tag_start], text[tag_start:]
        if from_tag.startswith(self._closer):
            reasoning = "".join(self._since_call or ()) + before
            content = from_tag.removeprefix(self._closer)
            self.in_reasoning = False
            self._partial_tag = ""
            self._since_call = None
            return _pieces(("reasoning", reasoning), ("markup", self._closer), ("content", content))
        self._partial_tag = from_tag
        if self._since_call is None:
            return _pieces(("reasoning", before))
        self._since_call.append(before)
        return []

    def flush(self) -> list[Piece]:
        """Return the text that is held back. The parser calls this before a tool call, and at the reply's end."""
        is_reasoning = self.in_reasoning and self._since_call is None
        held = "".join([*self._leading_space, *(self._since_call or ()), self._partial_tag])
        self._leave_start()
        self._since_call = [] if self.in_reasoning else None
        return _pieces(("reasoning" if is_reasoning else "content", held))

    def _feed_start(self, text: str) -> list[Piece]:
        """Read the start of the reply, until it is clear whether it begins with the opener."""
        text = self._partial_tag + text
        visible = text.lstrip()
        self._leading_space.append(text[: len(text) - len(visible)])
        if visible != self._opener and self._opener.startswith(visible):  # it may still become the opener
            self._partial_tag = visible
            return []
        space = "".join(self._leading_space)
        self._leave_start()
        if not visible.startswith(self._opener):
            return self.feed(space + visible)
        self.in_reasoning = True
        return _pieces(("markup", space + self._opener), *self.feed(visible.removeprefix(self._opener)))

    def _leave_start(self) -> None:
        self._at_start = False
        self._partial_tag = ""
        self._leading_space = []


def _pieces(*pieces: Piece) -> list[Piece]:
    return [piece for piece in pieces if piece[1]]


def _found_tags(model: ModelText) -> tuple[str, str] | None:
    """Return the first pair whose opener is in the template or tokenizer. Some models have the closer in neither."""
    # The first likely pair is the model's own. The later ones are other formats', so count only in the template.
    preferred = (*model.likely_tags[:1], THINK)
    in_template = [(opener, closer) for opener, closer in (*preferred, *model.likely_tags) if opener in model.template]
    in_tokenizer = [(opener, closer) for opener, closer in preferred if opener in model.added_tokens]
    return next(iter(in_template + in_tokenizer), None)


@hookimpl
def tabby_reasoning_extractors() -> list[ReasoningExtractor]:
    return [TagPair()]
