"""Rearranges a conversation into an order of roles that a chat template accepts, without losing any text."""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from tabby_core.api import Message, ToolCall
from tabby_core.prompt.traits import Traits

_INSTRUCTIONS = ("system", "developer")


class Turn(Struct):
    """A message with the results of its calls. `results` is in the calls' order, with None for a missing one."""

    role: str
    content: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    results: list[str | None] = []


def pair_results(messages: Iterable[Message]) -> list[Turn]:
    """Return the messages as turns, with each tool result attached to its call.

    A result goes to the call with its id. If no call has that id, it goes to the first unanswered call of the turn
    before it. A result that fits no call becomes a user message.
    """
    turns: list[Turn] = []
    open_calls: dict[str, list[tuple[Turn, int]]] = {}  # by id: each call's turn, and its index there
    for message in messages:
        if message.role != "tool":
            turn = Turn(message.role, message.content, message.reasoning, message.calls, [None] * len(message.calls))
            turns.append(turn)
            open_calls |= {call.id: [] for call in turn.calls}  # an id that is used again means the new call
            for index, call in enumerate(turn.calls):
                open_calls[call.id].append((turn, index))
            continue
        places = [(turn, index) for turn, index in open_calls.get(message.call_id, ()) if turn.results[index] is None]
        if message.call_id not in open_calls and turns and None in turns[-1].results:
            places = [(turns[-1], turns[-1].results.index(None))]
        if places:
            turn, index = places[0]
            turn.results[index] = message.content
        else:
            turns.append(Turn("user", f"A tool gave this result:\n{message.content}"))
    return turns


def one_call_each(turns: Iterable[Turn]) -> Iterator[Turn]:
    for turn in turns:
        yield Turn(turn.role, turn.content, turn.reasoning, turn.calls[:1], turn.results[:1])
        for call, result in zip(turn.calls[1:], turn.results[1:], strict=True):
            yield Turn(turn.role, calls=(call,), results=[result])


def results_as_user(turns: Iterable[Turn]) -> Iterator[Turn]:
    for turn in turns:
        yield Turn(turn.role, turn.content, turn.reasoning, turn.calls)
        if results := [f"<tool_response>\n{result}\n</tool_response>" for result in turn.results if result is not None]:
            yield Turn("user", "\n".join(results))


def place_instructions(turns: list[Turn], traits: Traits) -> list[Turn]:
    """Move the system and developer messages that the template cannot take where they stand."""
    count = next((index for index, turn in enumerate(turns) if turn.role not in _INSTRUCTIONS), len(turns))
    leading = turns[:count]
    dialogue = _late_instructions_placed(turns[count:], traits)
    if not leading:
        return dialogue
    if not traits.takes_system:
        if dialogue and dialogue[0].role == "user":
            leading.append(dialogue.pop(0))
        return [Turn("user", _joined(leading)), *dialogue]
    first, *further = leading
    role = first.role if traits.takes_developer else "system"
    if traits.takes_late_system:
        return [Turn(role, first.content), *(Turn("system", turn.content) for turn in further), *dialogue]
    return [Turn(role, _joined(leading)), *dialogue]


def _late_instructions_placed(turns: list[Turn], traits: Traits) -> list[Turn]:
    """An instruction may join the result before it, because many templates drop the reasoning before a user's turn."""
    placed: list[Turn] = []
    for turn in turns:
        results = placed[-1].results if placed else []
        answered = [index for index, result in enumerate(results) if result is not None]
        if turn.role not in _INSTRUCTIONS:
            placed.append(turn)
        elif not answered:
            placed.append(Turn("system" if traits.takes_late_system else "user", turn.content))
        elif traits.note_after_result == "result":
            results[answered[-1]] = f"{results[answered[-1]]}\n\nSystem message: {turn.content}"
        else:
            placed.append(Turn(traits.note_after_result, turn.content))
    return placed


def alternate(turns: list[Turn], traits: Traits) -> list[Turn]:
    """Merge neighbouring turns of one role, and add empty turns, as far as the template requires roles to alternate."""
    runs: list[list[Turn]] = []  # each becomes one turn
    has_user = False
    for turn in turns:
        last = runs[-1][-1] if runs else None
        if turn.role == "assistant" and not has_user and not traits.takes_no_user_first:
            runs.append([Turn("user")])
            has_user = True
        elif turn.role != "assistant" and last and last.calls and not traits.takes_user_after_calls:
            runs.append([Turn("assistant")])  # the template wants the assistant to speak after a call's result
        elif last and last.role == turn.role and not (last.calls or traits.takes_repeated_roles):
            runs[-1].append(turn)
            continue
        has_user |= turn.role == "user"
        runs.append([turn])
    if not has_user and not traits.takes_no_user_first:
        runs.append([Turn("user")])
    return [run[0] if len(run) == 1 else _merged(run) for run in runs]


def _merged(run: list[Turn]) -> Turn:
    reasoning = "\n\n".join(turn.reasoning for turn in run if turn.reasoning)
    return Turn(run[0].role, _joined(run), reasoning, run[-1].calls, run[-1].results)


def _joined(turns: Iterable[Turn]) -> str:
    return "\n\n".join(turn.content for turn in turns if turn.content)
