"""Reads a whole raw output with the parser that its request would get, and says what is wrong with it."""

import json
from collections.abc import Iterable, Iterator, Sequence

from msgspec import structs

from tabby_core.api import (
    ApiError,
    CallEnd,
    Conversation,
    Diagnosis,
    Event,
    Fault,
    Finish,
    GenerationRequest,
    RawPrompt,
    Reply,
    Tool,
    ToolFormat,
    Trace,
)
from tabby_core.config.settings import Limits
from tabby_core.generation.requirements import ReplyRequirements, chat_requirements, validate_conversation
from tabby_core.models.chat_setup import ChatSetup
from tabby_core.models.model import Model
from tabby_core.services.diagnosis.marks import mark_output
from tabby_core.services.diagnosis.other_readings import better_formats, like_a_call, undeclared_calls
from tabby_core.syntax.parser.reply import Parser
from tabby_core.syntax.schema.violations import violations


def diagnose(
    output: str,
    request: GenerationRequest,
    model: Model,
    limits: Limits,
    formats: Iterable[ToolFormat],
    *,
    cut_off: bool,
) -> Diagnosis:
    """Return the output's events, markers and faults, and those of the `formats` that would read it better."""
    conversation = request.prompt
    if isinstance(conversation, RawPrompt):
        raise ApiError("the output of a raw prompt is not parsed, so there is nothing to diagnose", param="prompt")
    chat, needs = _requirements(request, conversation, model, limits)
    parser = needs.new_parser()
    events = parser.prime(needs.reply_prefix) if needs.reply_prefix else []
    events += parser.feed(output) + parser.finish(cut_off=cut_off)
    reply = Reply.of(events)
    statuses = [event.status for event in events if isinstance(event, CallEnd)]

    has_answer = bool(reply.content.strip() or parser.calls)
    faults = list(dict.fromkeys(_syntax_faults(parser, statuses, output, has_answer=has_answer, cut_off=cut_off)))
    # Text that only looks like a call is sought if the parser has found no better explanation.
    is_explained = any(fault.kind in ("broken", "unread") for fault in faults)
    if not is_explained and (has_answer or not cut_off):
        faults += _unread_calls(events, len(output), conversation, needs, has_answer=has_answer)
    if needs.format and not faults:
        for name in undeclared_calls(events, needs.format, conversation.tools):
            faults.append(Fault("unread", f"A call is read as text: the request has no tool named {name}."))
    if not (has_answer or cut_off):
        if parser.reasoning_is_open:
            place = f"inside its reasoning, with no {needs.closer.strip()}"
        else:
            place = "before its answer"
        faults.append(Fault("cut_off", f"The output ends {place}, so a client gets no answer and no call."))
    faults += _choice_faults(parser, statuses, needs, cut_off=cut_off)
    faults += _argument_faults(statuses, reply, needs.tools, conversation.tools)
    own_finish = Finish("tool_calls" if reply.calls else "stop")
    return Diagnosis(
        events=[*events, Finish("length") if cut_off else own_finish],
        marks=mark_output(output, chat, events, parser.text_spans),
        faults=faults,
        other_formats=better_formats(output, events, needs.format, conversation.tools, formats),
    )


def _requirements(
    request: GenerationRequest, conversation: Conversation, model: Model, limits: Limits
) -> tuple[ChatSetup, ReplyRequirements]:
    """Return what the request requires of its reply. The prompt is rendered, as it may end inside the reasoning."""
    valid = validate_conversation(conversation, limits)
    chat = model.chat_for(valid.template)
    rendered = chat.render(valid, request.constraint)
    traced = structs.replace(request, trace=True)
    return chat, chat_requirements(traced, valid, rendered, chat, model.settings, tokens_as_text=True)


def _syntax_faults(
    parser: Parser, statuses: Sequence[str], output: str, *, has_answer: bool, cut_off: bool
) -> Iterator[Fault]:
    length = len(output)
    for mismatch in parser.mismatches:
        offset = max(length - mismatch.unread, 0)  # `unread` counts back from the output's end
        call = mismatch.call  # its index, or None if no call had begun
        if mismatch.subject == "header" and cut_off and offset == length:
            yield Fault("cut_off", f"The output is cut off inside a header, so {mismatch.cause}.", offset)
        elif mismatch.subject == "header":
            yield Fault("unread", f"A message's header is read as text: {mismatch.cause}.", offset)
        elif mismatch.subject == "mention" and has_answer and not output.endswith("\n", 0, offset):
            continue  # no fault: the marker stands inside a line of the reasoning, and the model went on to answer
        elif call is None:
            yield Fault("unread", f"A call seems to begin, but it is read as text: {mismatch.cause}.", offset)
        elif call < len(statuses) and statuses[call] == "broken":
            yield Fault("broken", f"The call breaks its format's syntax: {mismatch.cause}.", offset, call)
    explained = {mismatch.call for mismatch in parser.mismatches}
    for call, status in enumerate(statuses):
        if status == "abandoned":
            yield Fault("cut_off", "The output is cut off inside the call, so the call is dropped.", length, call)
        elif status == "broken" and call not in explained:  # a format's custom parser gives no cause
            yield Fault("broken", "The call breaks its format's syntax.", call=call)


def _unread_calls(
    events: list[Event], output_length: int, conversation: Conversation, needs: ReplyRequirements, *, has_answer: bool
) -> Iterator[Fault]:
    """Yield a fault for each place in the content that has a tool's name, and then what may begin its arguments."""
    if conversation.tool_choice == "none":
        reason = "tool_choice is none"
    elif needs.format is None:
        reason = "the model has no tool format"
    elif not (has_answer or needs.parse_options.calls_in_reasoning):
        reason = "it stands in the reasoning, and tool_calls_in_reasoning is off"
    else:
        reason = f"it is not a call in the format {needs.format.name}"
    traces = [event for event in events if isinstance(event, Trace)]
    # The traces join up to the whole reply. The other kinds are blanked, so that the offsets stay right.
    searched_kind = "content" if has_answer else "reasoning"  # a model often names a tool while it reasons
    searched = "".join(trace.text if trace.kind == searched_kind else "\0" * len(trace.text) for trace in traces)
    prefix_length = max(len(searched) - output_length, 0)  # the client's start of the reply, which the output lacks
    for match in like_a_call(conversation.tools).finditer(searched[prefix_length:]):
        yield Fault("unread", f"This looks like a call to {match[1]}, but it is read as text: {reason}.", match.start())


def _choice_faults(
    parser: Parser, statuses: Sequence[str], needs: ReplyRequirements, *, cut_off: bool
) -> Iterator[Fault]:
    if parser.calls > len(statuses):
        yield Fault("choice", f"Parallel calls are off, so only the first of the {parser.calls} calls is kept.")
    if needs.call_required and "complete" not in statuses and not cut_off:
        yield Fault("choice", "tool_choice requires a call, and there is no whole one.")


def _argument_faults(
    statuses: Sequence[str], reply: Reply, allowed: Sequence[Tool], declared: Sequence[Tool]
) -> Iterator[Fault]:
    schemas = {tool.name: tool.parameters or {} for tool in allowed}
    # A reply lacks an abandoned call, which can only be the last.
    for index, (call, status) in enumerate(zip(reply.calls, statuses, strict=False)):
        if call.name not in schemas:
            is_declared = any(tool.name == call.name for tool in declared)
            reason = "tool_choice does not allow a call to" if is_declared else "The request has no tool named"
            yield Fault("choice", f"{reason} {call.name}.", call=index)
        elif status == "complete":
            for violation in violations(json.loads(call.arguments), schemas[call.name]):
                yield Fault("violation", violation.message, call=index, path=violation.path)
