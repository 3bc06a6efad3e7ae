"""The conformance kit for reasoning extractors. A plugin's tests use it like this:

class TestMine(ReasoningConformance):
    extractor = MyExtractor()
    model = ModelText(template="what a template of its models holds")
"""

from collections.abc import Iterable
from itertools import groupby
from random import Random
from typing import ClassVar, get_args

import pytest

from tabby_core.api import ModelText, Piece, ReasoningExtractor, Splitter, Start

THOUGHT = "Is 1 < 2? Yes, so go on."
ANSWER = "It is less."

_PLAIN_MODEL = ModelText(template="{% for message in messages %}{{ message.content }}{% endfor %}")
_PROMPT = "user: Which is less?\nassistant: "


class ReasoningConformance:
    """The tests for every extractor. Start a subclass's name with `Test`, and set `extractor` and `model`."""

    extractor: ClassVar[ReasoningExtractor]
    model: ClassVar[ModelText]  # describes a model that the extractor should detect
    seed = 0
    examples = 300

    @pytest.fixture
    def fitted(self) -> ReasoningExtractor:
        return self.extractor.for_model(self.model)

    def test_has_a_name_and_a_closer(self, fitted: ReasoningExtractor) -> None:
        assert fitted.name
        assert fitted.closer.strip()

    def test_detects_its_model_and_no_plain_one(self) -> None:
        assert self.extractor.detect(self.model)
        assert not self.extractor.detect(_PLAIN_MODEL)
        assert not self.extractor.detect(ModelText())

    def test_the_end_of_the_prompt_decides_the_start(self, fitted: ReasoningExtractor) -> None:
        assert {fitted.start(""), fitted.start(_PROMPT)} <= set(get_args(Start))
        assert fitted.start(_PROMPT + fitted.opener) == "open"
        assert fitted.start(_PROMPT + fitted.opener + fitted.closer) != "open"
        assert fitted.start(f"user: What is {fitted.opener} for?\n{_PROMPT}") == fitted.start(_PROMPT)

    @pytest.mark.parametrize("start", ["open", "undecided"])
    def test_splits_reasoning_from_the_answer(self, fitted: ReasoningExtractor, start: Start) -> None:
        if start == "undecided" and not fitted.opener:
            pytest.skip("its models write no opener")
        splitter = fitted.splitter(start)
        opener = fitted.opener if start == "undecided" else ""
        pieces = splitter.feed(opener + THOUGHT)
        assert splitter.in_reasoning
        assert _text("reasoning", pieces) == THOUGHT, "the splitter holds back text that is not ambiguous"
        pieces += splitter.feed(fitted.closer + ANSWER)
        assert not splitter.in_reasoning
        assert (_text("reasoning", pieces), _text("content", pieces)) == (THOUGHT, ANSWER)

    @pytest.mark.parametrize("start", ["open", "closed"])
    def test_markers_in_the_answer_are_text(self, fitted: ReasoningExtractor, start: Start) -> None:
        answer = f"It opens with {fitted.opener} and closes with {fitted.closer} there."
        before = THOUGHT + fitted.closer if start == "open" else ""
        assert _text("content", _split(fitted.splitter(start), [before + answer])) == answer

    def test_reasoning_that_is_cut_off_stays_reasoning(self, fitted: ReasoningExtractor) -> None:
        text = THOUGHT + fitted.closer.rstrip()
        for length in range(len(text)):
            assert not _text("content", _split(fitted.splitter("open"), [text[:length]])), text[:length]

    @pytest.mark.parametrize("start", get_args(Start))
    def test_pieces_join_to_the_input_wherever_it_is_cut(self, fitted: ReasoningExtractor, start: Start) -> None:
        random = Random(self.seed)
        markers = (fitted.opener, fitted.closer)
        beginnings = [marker[: len(marker) // share] for marker in markers for share in (2, 3)]  # halves and thirds
        words = [*markers, *markers, *beginnings, "a", " ", "\n", "é🙂", "<"]
        for _ in range(self.examples):
            text = "".join(random.choices(words, k=random.randint(0, 8)))
            whole = _split(fitted.splitter(start), [text])
            cut = random.randint(0, len(text))
            assert "".join(piece for _, piece in whole) == text
            for chunks in (list(text), [text[:cut], text[cut:]]):
                assert _split(fitted.splitter(start), chunks) == whole, chunks
            interrupted = fitted.splitter(start)  # a tool call flushes the splitter, which must still work afterwards
            pieces = _split(interrupted, [text[:cut]]) + _split(interrupted, [text[cut:]])
            assert "".join(piece for _, piece in pieces) == text


def _split(splitter: Splitter, chunks: Iterable[str]) -> list[Piece]:
    """Return the pieces of these chunks, with neighbouring pieces of one kind joined."""
    pieces = [piece for chunk in chunks for piece in splitter.feed(chunk)] + splitter.flush()
    runs = groupby((piece for piece in pieces if piece[1]), lambda piece: piece[0])
    return [(kind, "".join(text for _, text in run)) for kind, run in runs]


def _text(wanted: str, pieces: Iterable[Piece]) -> str:
    return "".join(text for kind, text in pieces if kind == wanted).strip()
