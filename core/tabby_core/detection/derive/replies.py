"""Has a chat template print an assistant's turn, and cuts out the part that the model itself would have written."""

import re
from collections.abc import Collection

from tabby_core.api import JsonObject
from tabby_core.detection.derive.atoms import TAG, common_start
from tabby_core.prompt.probe import ANSWER, FOLLOW_UP, NAME, QUESTION, RESULT, Probe

# This matches every word that a sample message can contain. The end of the turn is searched for after the last one.
_PAYLOAD = re.compile(rf"Q[a-z]+|{NAME}")


class Replies:
    """Cuts the model's part out of the turns that one template prints with the given `variables`."""

    def __init__(self, probe: Probe, stop_tokens: Collection[str], variables: JsonObject) -> None:
        self._probe = probe
        self._variables = variables
        self.prompt_end = self._after_question()  # from the user's last word to where the model begins
        without_header = self._after_question(prompting=False)
        header = self.prompt_end.removeprefix(common_start(self.prompt_end, without_header))
        next_turn = TAG.findall(header)[:1]  # the tag that opens a turn, such as <|im_start|>, if there is one
        self._end_markers = [*stop_tokens, *next_turn]

    def of(self, message: JsonObject) -> str:
        """Return what the model would have written for this message, or the empty string if it is not printed."""
        turn = self._turn(message)
        words = list(_PAYLOAD.finditer(turn))
        if not words:
            return ""
        markup = turn[: words[0].start()]
        # The turn's start that the prompt has, and the model does not write.
        header = common_start(self.prompt_end, markup)
        tags = TAG.findall(self.prompt_end)
        last_tag = tags[-1] if tags else ""
        if last_tag and header != self.prompt_end and self.prompt_end.rstrip().endswith(last_tag):
            # Some templates put an instruction before the generation prompt, which a past turn lacks. The header then
            # runs up to the prompt's last tag.
            before_tag, found_tag, _ = markup.removeprefix(header).partition(last_tag)
            if found_tag:
                header += before_tag + last_tag
        ends = [turn.find(marker, words[-1].end()) for marker in self._end_markers]
        end = min((end for end in ends if end >= 0), default=len(turn))
        return turn[len(header) : end]

    def after_answer(self) -> str:
        """Return all that stands between an answer and the user's next words."""
        _, _, rest = self._after_question(ANSWER, FOLLOW_UP).partition(ANSWER["content"])
        between, _, _ = rest.partition(FOLLOW_UP["content"])
        return between

    def _turn(self, message: JsonObject) -> str:
        turn = self._after_question(message, prompting=False)
        calls = message.get("tool_calls")
        if calls and NAME not in turn:  # some templates print a call only if its result follows
            turn = self._after_question(message, RESULT | {"tool_call_id": calls[0]["id"]})
            turn, _, _ = turn.partition(RESULT["content"])
        return turn

    def _after_question(self, *messages: JsonObject, prompting: bool = True) -> str:
        prompt = self._probe.render(QUESTION, *messages, prompting=prompting, variables=self._variables)
        return prompt.rpartition(QUESTION["content"])[2]
