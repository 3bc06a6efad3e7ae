"""Reports each generation, embedding or ranking that ends: to the log, to plugins, and to the generation log."""

import logging
from collections.abc import Callable, Iterator
from datetime import UTC, datetime

import msgspec
from msgspec import structs

from tabby_core.api import FinishedRequest, Parameters
from tabby_core.generation.attempt import Attempt
from tabby_core.generation.log.entries import VERSION, LoggedGeneration, Parsing, Reasoning, format_as_data
from tabby_core.generation.running import RunningGeneration
from tabby_core.runtime.request_context import RequestContext
from tabby_core.syntax.stops import StopStrings

logger = logging.getLogger(__name__)

_DOING = {"embed": "embedding", "rank": "ranking"}
_SHORTEST_SHOWN = 0.01  # in seconds


def log_finished(request: FinishedRequest) -> None:
    """Log the one line that each generation, embedding or ranking gets."""
    fields = structs.asdict(request) | structs.asdict(request.usage) | {"event": "finished"}
    del fields["usage"]
    logger.info("%s: %s", request.model, "; ".join(_summary(request)), extra=fields)


def _summary(request: FinishedRequest) -> Iterator[str]:
    """Yield the parts of the log line, such as "stop in 1.20 s" and "2 tries"."""
    usage, waited = request.usage, request.seconds_waiting
    if request.task != "generate":
        outcome = "done" if request.outcome == "stop" else request.outcome
        yield f"{_DOING[request.task]} {outcome} in {request.seconds:.2f} s"
        yield f"input {usage.prompt_tokens} tokens"
        if waited >= _SHORTEST_SHOWN:
            yield f"{waited:.2f} s waiting"
    else:
        yield f"{request.outcome} in {request.seconds:.2f} s"
        yield _tokens_and_times(request)
    if request.tries > 1:
        yield f"{request.tries} tries"
    if request.masked_calls:  # the model's own values were invalid, so it was held to the schema
        yield f"the mask chose a value in {request.masked_calls} of {request.calls} calls"
    if request.seconds_loading >= _SHORTEST_SHOWN:
        yield f"before that, {request.seconds_loading:.2f} s loading the model"


def _tokens_and_times(request: FinishedRequest) -> str:
    """Describe a generation's prompt, the time until its first token, and its output."""
    usage, waited = request.usage, request.seconds_waiting
    if request.seconds_to_first_token is None:
        first_token = "never"
        reading = request.seconds - waited
        decoding = request.seconds
    else:
        first_token = f"after {request.seconds_to_first_token:.2f} s"
        reading = request.seconds_to_first_token - waited
        decoding = request.seconds - request.seconds_to_first_token
    speed = usage.completion_tokens / decoding if decoding else 0
    return (
        f"prompt {usage.prompt_tokens} tokens ({usage.cached_tokens} cached), "
        f"first token {first_token} ({waited:.2f} s waiting, {reading:.2f} s reading), "
        f"output {usage.completion_tokens} tokens at {speed:.1f}/s"
    )


def entry_maker(
    generation: RunningGeneration,
    number: int,
    finished: FinishedRequest,
    stops: StopStrings | None,
    index: int,
    context: RequestContext | None,
) -> Callable[[], LoggedGeneration]:
    """Return a function that makes the generation log's entry for try `number` of choice `index`, both from 0.

    That function runs later, on the log's thread. It gets only plain values, so that it keeps no model in memory.
    """
    time = datetime.now(UTC).isoformat(timespec="milliseconds")
    attempt = generation.attempts[number]
    is_last = number == len(generation.attempts) - 1
    error = generation.error if is_last else None
    pieces, usage = attempt.texts, attempt.usage
    cut_off = attempt.done is None or attempt.done.reason == "length"
    prompt = attempt.prepared.prompt.text
    parsing = _parsing(attempt, hides_reasoning=generation.hides_reasoning)
    without_keys = context.without_keys if context else str  # hides the request's API keys
    return lambda: LoggedGeneration(
        version=VERSION,
        request_id=finished.request_id,
        index=index,
        attempt=number + 1,
        time=time,
        key_name=finished.key_name,
        model=finished.model,
        outcome=finished.outcome if is_last else "rejected",
        error=error and without_keys(error),
        usage=usage,
        cut_off=cut_off,
        stop=stops.texts if stops else (),
        prompt=without_keys(prompt),
        output=without_keys("".join(pieces)),
        parsing=parsing,
    )


def _parsing(attempt: Attempt, *, hides_reasoning: bool) -> Parsing | None:
    """Return all that is needed to parse this try's output again without its model, or None for a raw prompt."""
    prepared = attempt.prepared
    needs, chat = prepared.needs, prepared.chat
    if chat is None or needs.parse_options is None:
        return None
    format_, extractor = needs.format, chat.style.extractor
    options = structs.replace(needs.parse_options, tools=None, trace=False)
    option_values = msgspec.to_builtins(options)
    body = format_.call.body if format_ else None
    return Parsing(
        format=format_.name if format_ else None,
        format_answer=format_.answer if format_ else None,
        lacks_frame=isinstance(body, Parameters) and not body.frame,
        derived_format=format_as_data(format_) if format_ and chat.style.is_derived else None,
        reasoning=Reasoning(extractor.name, extractor.opener, extractor.closer) if extractor else None,
        start=needs.start,
        hide_reasoning=hides_reasoning,
        reply_prefix=needs.reply_prefix + prepared.enforcer.opening,
        tools=needs.tools,
        options={name: value for name, value in option_values.items() if name not in ("tools", "trace")},
        call_required=needs.call_required,
        stop_after_call=prepared.enforcer.stop_after_call,
        call_ids=tuple(attempt.call_ids),
    )
