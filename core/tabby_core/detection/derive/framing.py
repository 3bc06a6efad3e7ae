"""Finds what a model writes around its reasoning and its answer, and with which token it ends a turn."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from tabby_core.detection.derive.atoms import TAG, first_literal, literals, slashed
from tabby_core.detection.derive.replies import Replies
from tabby_core.prompt.probe import ANSWER, CALLING, NAME, Probe
from tabby_core.prompt.traits import REASONING_KEYS, add_reasoning
from tabby_core.prompt.variables import thinking_on
from tabby_core.syntax.tags import THINK

_THOUGHT = "Qthought"
_THINKING_TAG = re.compile(r"<[^<>\s/]*(?:think|thought|reason)[^<>\s/]*>|\[THINK\]", re.IGNORECASE)
_OPPOSITES = (("START", "END"), ("start", "end"), ("BEGIN", "END"), ("begin", "end"))


@dataclass(frozen=True)
class Framing:
    """The markup of a reply outside its calls. Each field goes into the `ToolFormat` field of the same name."""

    reasoning: tuple[str, str] | None
    answer: tuple[str, str] | None
    markup: tuple[str, ...]
    stop_tokens: tuple[str, ...]


def find_framing(probe: Probe, stop_tokens: Collection[str], stated_reasoning: tuple[str, str] | None) -> Framing:
    """`stated_reasoning` has the tags that the model's files name. They serve if the template prints no reasoning."""
    replies = Replies(probe, stop_tokens, variables={})
    before, _, after = replies.of(ANSWER).partition(ANSWER["content"])
    printed = _printed_reasoning(Replies(probe, stop_tokens, thinking_on(probe)))
    reasoning = printed or stated_reasoning or _reasoning_in(probe.template.source)

    # Take any empty reasoning off the text before the answer. What is left opens the answer.
    markup = []
    reasoning_opener, reasoning_closer = reasoning or ("", "")
    closing_tag = first_literal(reasoning_closer)
    if reasoning and closing_tag in before:
        skipped, _, before = before.partition(reasoning_closer if reasoning_closer in before else closing_tag)
        was_opened = reasoning_opener in skipped or replies.prompt_end.rstrip().endswith(reasoning_opener)
        if not was_opened:
            markup.append(closing_tag)  # a reply without reasoning begins with the closing tag alone
    opener = before.lstrip()

    # Tags after the answer count as its closer only if a tag has opened it. Otherwise the first one is the stop token.
    following = replies.after_answer()  # up to the user's next words
    first_tag = next(iter(TAG.findall(first_literal(following))), "")
    is_mid_reply = reasoning and first_tag in reasoning_closer  # a tag that closes reasoning too ends no turn
    known_stops = tuple(token for token in stop_tokens if token in following)
    if TAG.search(opener) and (known_stops or is_mid_reply):
        closer, *later_markup = literals(after.strip()) or [""]
        return Framing(reasoning, (opener, closer), (*markup, *later_markup), known_stops)
    answer_tags = (opener, "") if opener else None
    return Framing(reasoning, answer_tags, tuple(markup), (first_tag,) if first_tag else ())


def _printed_reasoning(replies: Replies) -> tuple[str, str] | None:
    """Return the tags that the template prints around a past message's reasoning, or None."""
    before_answer, _, _ = replies.of(ANSWER).partition(ANSWER["content"])
    answer_opener = before_answer.strip()  # what opens an answer without reasoning
    think_opener, _ = THINK
    # Templates differ in the key that they read reasoning from, and some print it only before a call.
    for message, word in ((ANSWER, ANSWER["content"]), (CALLING, NAME)):
        for key in (*REASONING_KEYS, "thought", "tool_plan"):
            before, thought, after = replies.of(add_reasoning(message, key, _THOUGHT)).partition(_THOUGHT)
            up_to_word, _, _ = after.partition(word)
            between = up_to_word.strip()
            # If nothing comes before the reasoning, the prompt's last literal has opened it.
            opener = before.strip() or _last_literal(replies.prompt_end)
            # A brace shows that the template has printed a list of content parts as data.
            if not (thought and word in after and opener and between) or "{" in before:
                continue
            if think_opener in opener:
                return THINK
            # The text between the reasoning and the answer may end with the answer's opener, which is no closer.
            if message is ANSWER and answer_opener and between.endswith(answer_opener) and between != answer_opener:
                return opener, between.removesuffix(answer_opener).strip()
            return opener, first_literal(between)
    return None


def _last_literal(text: str) -> str:
    pieces = literals(text)
    return pieces[-1].strip() if pieces else ""


def _reasoning_in(source: str) -> tuple[str, str] | None:
    """Return an opening tag such as `<think>` and its closer, if the template's source contains both."""
    for opener in _THINKING_TAG.findall(source):
        for closer in (*slashed(opener), *(opener.replace(*pair) for pair in _OPPOSITES)):
            if closer != opener and closer in source:
                return opener, closer
    return None
