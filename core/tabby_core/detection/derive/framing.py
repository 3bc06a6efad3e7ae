"""Finds what a model writes around its reasoning and its answer, and with which token it ends a turn.

`ANSWER` and `CALLING` are sample messages of the assistant, with text and with a call to the tool `NAME`. `Replies.of`
has the template print one, and returns the part that the model would have written.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass

from tabby_core.detection.derive.atoms import TAG, first_literal, literals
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

    reasoning: tuple[str, str] | None = None
    answer: tuple[str, str] | None = None
    markup: tuple[str, ...] = ()
    stop_tokens: tuple[str, ...] = ()


def find_framing(probe: Probe, stop_tokens: Collection[str], stated_reasoning: tuple[str, str] | None) -> Framing:
    """Return the framing of the template's replies.

    `stop_tokens` are those that the model's files name. `stated_reasoning` holds the reasoning tags that its files
    name, which are used if the template prints no reasoning.
    """
    replies = Replies(probe, stop_tokens, variables={})
    before, _, after = replies.of(ANSWER).partition(ANSWER["content"])
    printed = _printed_reasoning(Replies(probe, stop_tokens, thinking_on(probe)))
    reasoning = printed or stated_reasoning or _reasoning_in(probe.template.source)

    # Take any empty reasoning off the text before the answer. What is left opens the answer.
    markup = []
    if reasoning and (closer := first_literal(reasoning[1])) in before:
        skipped, _, before = before.partition(reasoning[1] if reasoning[1] in before else closer)
        if reasoning[0] not in skipped and not replies.prompt_end.rstrip().endswith(reasoning[0]):
            markup.append(closer)  # a reply without reasoning begins with the closing tag alone
    opener = before.lstrip()

    # Tags after the answer count as its closer only if a tag has opened it. Otherwise the first one is the stop token.
    following = replies.after_answer()  # up to the user's next words
    first_tag = "".join(TAG.findall(first_literal(following))[:1])
    is_mid_reply = reasoning is not None and first_tag in reasoning[1]  # it closes reasoning too, so it ends no turn
    ends_at_known_stop = any(token in following for token in stop_tokens)
    if TAG.search(opener) and (ends_at_known_stop or is_mid_reply):
        closer, *others = [*literals(after.strip()), ""]
        stops = [token for token in stop_tokens if token in following]
        return Framing(reasoning, (opener, closer), (*markup, *filter(None, others)), tuple(stops))
    return Framing(reasoning, (opener, "") if opener else None, tuple(markup), (first_tag,) if first_tag else ())


def _printed_reasoning(replies: Replies) -> tuple[str, str] | None:
    """Return the tags that the template prints around a past message's reasoning, or None."""
    own_opener = replies.of(ANSWER).partition(ANSWER["content"])[0].strip()  # what opens an answer without reasoning
    # Templates differ in the key that they read reasoning from, and some print it only before a call.
    for message, word in ((ANSWER, ANSWER["content"]), (CALLING, NAME)):
        for key in (*REASONING_KEYS, "thought", "tool_plan"):
            before, thought, after = replies.of(add_reasoning(message, key, _THOUGHT)).partition(_THOUGHT)
            between = after.partition(word)[0].strip()
            # If nothing comes before the reasoning, the prompt's last literal has opened it.
            opener = before.strip() or "".join(literals(replies.prompt_end)[-1:]).strip()
            # A brace shows that the template has printed a list of content parts as data.
            if not (thought and word in after and opener and between) or "{" in before:
                continue
            if THINK[0] in opener:
                return THINK
            # The text between the reasoning and the answer may end with the answer's opener, which is no closer.
            has_own_opener = message is ANSWER and own_opener and between.endswith(own_opener) and between != own_opener
            return opener, between.removesuffix(own_opener).strip() if has_own_opener else first_literal(between)
    return None


def _reasoning_in(source: str) -> tuple[str, str] | None:
    """Return an opening tag such as `<think>` and its closer, if the template's source contains both."""
    for opener in _THINKING_TAG.findall(source):
        # <think> gives </think>, and <|think|> gives <|/think|>.
        slashed = (f"{opener[:place]}/{opener[place:]}" for place in (1, 2))
        for closer in (*slashed, *(opener.replace(*pair) for pair in _OPPOSITES)):
            if closer != opener and closer in source:
                return opener, closer
    return None
