"""Finds the control tokens and the markers in a prompt or in raw output."""

import re
from collections import deque
from collections.abc import Iterator
from itertools import groupby

from tabby_core.api import Event, Mark, Prompt, Trace
from tabby_core.models.chat_setup import ChatSetup
from tabby_core.models.model import Model
from tabby_core.syntax.literals import all_markers
from tabby_core.syntax.markers import any_of


def mark_output(output: str, chat: ChatSetup, events: list[Event], text_spans: list[tuple[int, int]]) -> list[Mark]:
    """Return the marks, but none for a marker that the parser has read as text, as in an argument or a sentence.

    `text_spans` are what the parser read as text, such as a call's strings. They count back from the output's end.
    """
    # Each character gets its trace's kind. The traces may begin with a reply prefix, which the output lacks.
    kinds: list[str] = [event.kind for event in events if isinstance(event, Trace) for _ in event.text]
    kinds = kinds[len(kinds) - len(output) :]
    for start_from_end, stop_from_end in text_spans:
        span = slice(max(len(output) - start_from_end, 0), len(output) - stop_from_end)
        kinds[span] = ["argument" if kind == "call" else kind for kind in kinds[span]]
    # For each kind of mark, the kinds of place in which it is only text.
    as_text = {"marker": ("argument", "content", "reasoning"), "control": ("argument",)}
    return [mark for mark in _mark_text(output, chat) if kinds[mark.start] not in as_text[mark.kind]]


def mark_prompt(prompt: Prompt, model: Model) -> list[Mark]:
    """Return the marks, but none for a control token that a user typed, if it was encoded as ordinary text."""
    marks = _mark_text(prompt.text, model.chat)
    if prompt.token_ids is None:
        return marks
    pattern = re.compile(any_of(model.chat.control_tokens))
    # The text and the ids spell the control tokens in the same order, so the two are walked side by side.
    encoded = deque(_control_texts(prompt.token_ids, model, pattern))
    escaped_starts = set()
    for match in pattern.finditer(prompt.text):
        while encoded:
            text, has_own_id = encoded.popleft()
            if text != match[0]:
                continue  # the ids may hold tokens that the text does not show, such as those of an image
            if not has_own_id:
                escaped_starts.add(match.start())
            break
    return [mark for mark in marks if mark.start not in escaped_starts]


def _mark_text(text: str, chat: ChatSetup) -> list[Mark]:
    format_ = chat.style.format
    literals = list(all_markers(format_)) if format_ else []
    literals += [tag.strip() for tag in chat.style.tags or ()]
    # A bracket or a plain word may be a marker too, but it is far more often payload.
    markers = {literal for literal in literals if len(literal) > 2 and re.search(r"[^\w\s]", literal)}
    # A marker such as <function= is marked up to the end of its tag.
    open_tags = {marker for marker in markers if marker.rfind("<") > marker.rfind(">")}
    whole_open_tag = rf"{any_of(open_tags)}[^<>\n]{{0,256}}>"
    pattern = re.compile(f"{whole_open_tag}|{any_of(markers | chat.control_tokens)}")
    controls = chat.control_tokens - chat.marker_tokens
    return [Mark("control" if match[0] in controls else "marker", *match.span()) for match in pattern.finditer(text)]


def _control_texts(ids: list[int], model: Model, pattern: re.Pattern[str]) -> Iterator[tuple[str, bool]]:
    """Yield each control token's text that the ids spell, and whether they spell it with that token's own id."""
    tokens = {model.facts.added_tokens[token].id: token for token in model.chat.control_tokens}
    pieces = model.token_tables().tokenizer.pieces
    for is_control, run in groupby(ids, tokens.__contains__):
        if is_control:
            yield from ((tokens[id_], True) for id_ in run)
        else:
            text = b"".join(pieces[id_] for id_ in run if 0 <= id_ < len(pieces)).decode(errors="replace")
            yield from ((token, False) for token in pattern.findall(text))
