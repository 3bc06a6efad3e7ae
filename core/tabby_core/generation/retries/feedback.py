"""Adds a try with invalid calls to its conversation, with the results that a client's validator would have sent."""

from collections.abc import Sequence

from msgspec import structs

from tabby_core.api import Conversation, Message, ToolCall
from tabby_core.generation.retries.judging import Rejection

_ACCEPTED = "This call is valid, and will be run. Do not make it again."


def with_feedback(
    conversation: Conversation, text: str, calls: Sequence[ToolCall], rejections: Sequence[Rejection]
) -> Conversation:
    """`text` is the try's answer. A `response_prefix` is left out, as it may be the start of a call."""
    messages = list(conversation.messages)
    if conversation.continue_final_message:  # the try continued that message, so the two become one
        text = messages.pop().content + text
    by_id = {rejection.call.id: rejection for rejection in rejections}
    # The start of an unfinished value is left out, or the model would copy it as if it were all.
    unfinished = {rejection.call.id for rejection in rejections if not rejection.is_whole}
    shown = (structs.replace(call, arguments="{}") if call.id in unfinished else call for call in calls)
    messages.append(Message("assistant", text, calls=tuple(shown)))
    messages += [Message("tool", _result(by_id.get(call.id)), call_id=call.id) for call in calls]
    return structs.replace(
        conversation, messages=messages, add_generation_prompt=True, continue_final_message=False, response_prefix=""
    )


def _result(rejection: Rejection | None) -> str:
    if rejection is None:
        return _ACCEPTED
    problems = "".join(f"- {problem}\n" for problem in rejection.problems)
    return f"Error: the call is invalid, and was not run.\n{problems}Correct the call, or say why you cannot."
