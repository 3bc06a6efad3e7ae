"""Says what is wrong with a strict or forced call. This may compile a grammar, so it runs on a worker thread."""

import json
from dataclasses import dataclass

from tabby_core.api import JsonObject, RejectedCall, ToolCall
from tabby_core.generation.enforce.grammars import passes_loosened_schema
from tabby_core.generation.requirements import ReplyRequirements
from tabby_core.syntax.schema.unfinished_json import Unfinished, read_unfinished
from tabby_core.syntax.schema.violations import Violation, violations

MOST_PROBLEMS = 10  # that are reported of one call

_MOST_NAMES = 50  # of tools, that are listed after a call to an unknown one
# More text cannot mend a value that breaks one of these. "false" is a schema that allows no value.
_GROWS_WORSE = ("maxLength", "maxItems", "false")
_LONGER_THAN_A_MEMBER = 200  # in characters; a value of this length will not become a member of an enum
_BROKEN = "The call's syntax is broken. In a quoted string, each quote and each backslash must be escaped."


@dataclass(frozen=True)
class Rejection:
    """An invalid call, and what is wrong with it."""

    call: ToolCall
    arguments: JsonObject  # as far as the model wrote them
    violations: list[Violation]
    is_whole: bool = True  # False if the call broke, or was stopped

    @property
    def problems(self) -> tuple[str, ...]:
        return tuple(map(str, self.violations[:MOST_PROBLEMS]))

    def report(self) -> RejectedCall:
        return RejectedCall(self.call.name, self.call.arguments, self.problems)


def judge(call: ToolCall, needs: ReplyRequirements, *, is_broken: bool) -> Rejection | None:
    """Return what is wrong with a call that has ended, or None. `is_broken` says that it left its format's syntax."""
    tool = needs.tool_named(call.name)
    if tool is None:
        names = ", ".join(tool.name for tool in needs.tools[:_MOST_NAMES])
        problem = f"The tool {call.name} is not available. These are: {names}."
        return Rejection(call, {}, [Violation((), "name", call.name, problem)], is_whole=not is_broken)
    if is_broken:
        so_far = read_unfinished(call.arguments)
        # If the JSON ends in an unclosed string, that string is blamed.
        path, value = (so_far.last_path, so_far.last_value) if so_far.ends_in_string else ((), None)
        return Rejection(call, so_far.members, [Violation(path, "syntax", value, _BROKEN)], is_whole=False)
    arguments = json.loads(call.arguments)
    faults = violations(arguments, tool.parameters or {})
    assert needs.format
    # If the schema itself has a mistake, the call need only meet the rest of it.
    is_valid = not faults or passes_loosened_schema(needs.format, tool, arguments)
    return None if is_valid else Rejection(call, arguments, faults)


def judge_unfinished(call: ToolCall, needs: ReplyRequirements) -> Rejection | None:
    """Reject an unfinished call that no further text can mend. A model in a loop would otherwise fill its context."""
    tool = needs.tool_named(call.name)
    if tool is None:
        return judge(call, needs, is_broken=True)
    so_far = read_unfinished(call.arguments)
    hopeless = [one for one in violations(so_far.members, tool.parameters or {}) if _is_hopeless(one, so_far)]
    if so_far.repeated_key is not None:
        message = f"The key {so_far.repeated_key!r:.80} is given several times."
        hopeless.append(Violation((), "syntax", value=None, message=message))
    return Rejection(call, so_far.members, hopeless, is_whole=False) if hopeless else None


def _is_hopeless(violation: Violation, so_far: Unfinished) -> bool:
    # Only the value that is being written, and those that contain it, are judged before the call ends.
    if violation.path != so_far.last_path[: len(violation.path)]:
        return False
    # "type" also stands for an enum, and a short value may still grow into one of its members.
    is_overlong = violation.keyword == "type" and len(str(violation.value)) > _LONGER_THAN_A_MEMBER
    return is_overlong or violation.keyword in _GROWS_WORSE
