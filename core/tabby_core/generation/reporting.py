"""Reports each generation, embedding or ranking that ends: to the log, to plugins, and to the generation log."""

import logging
from collections.abc import Iterator
from datetime import UTC, datetime

import msgspec
from msgspec import structs

from tabby_core.api import FinishedRequest, Parameters
from tabby_core.generation.attempt import Attempt
from tabby_core.generation.log.entries import VERSION, LoggedGeneration, Parsing, Reasoning, format_as_data
from tabby_core.generation.running import RunningGeneration

logger = logging.getLogger(__name__)

_DOING = {"embed": "embedding", "rank": "ranking"}
_SHORTEST_SHOWN = 0.01  # in seconds


def log_finished(request: FinishedRequest) -> None:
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
    usage, waited = request.usage, request.seconds_waiting
    to_first_token = request.seconds_to_first_token
    first_token = "never" if to_first_token is None else f"after {to_first_token:.2f} s"
    reading = (request.seconds if to_first_token is None else to_first_token) - waited
    decoding = request.seconds - (to_first_token or 0)
    speed = usage.completion_tokens / decoding if decoding else 0
    return (
        f"prompt {usage.prompt_tokens} tokens ({usage.cached_tokens} cached), "
        f"first token {first_token} ({waited:.2f} s waiting, {reading:.2f} s reading), "
        f"output {usage.completion_tokens} tokens at {speed:.1f}/s"
    )


def log_entries(generation: RunningGeneration, index: int, finished: FinishedRequest) -> Iterator[LoggedGeneration]:
    """Yield the generation log's entry for each try of choice `index`."""
    for number, attempt in enumerate(generation.attempts, 1):
        is_last = number == len(generation.attempts)
        yield LoggedGeneration(
            version=VERSION,
            request_id=finished.request_id,
            index=index,
            attempt=number,
            time=datetime.now(UTC).isoformat(timespec="milliseconds"),
            key_name=finished.key_name,
            model=finished.model,
            outcome=finished.outcome if is_last else "rejected",
            error=generation.error if is_last else None,
            usage=attempt.usage,
            cut_off=attempt.done is None or attempt.done.reason == "length",
            stop=attempt.prepared.stops.texts if attempt.prepared.stops else (),
            prompt=attempt.prepared.prompt.text,
            output="".join(attempt.texts),
            parsing=_parsing(attempt, hides_reasoning=generation.hides_reasoning),
        )


def _parsing(attempt: Attempt, *, hides_reasoning: bool) -> Parsing | None:
    prepared = attempt.prepared
    needs, chat = prepared.needs, prepared.chat
    if chat is None:
        return None
    format_, extractor = needs.format, needs.extractor
    options = msgspec.to_builtins(structs.replace(needs.parse_options, tools=None))
    body = format_.call.body if format_ else None
    return Parsing(
        format=format_.name if format_ else None,
        format_answer=format_.answer if format_ else None,
        lacks_frame=isinstance(body, Parameters) and not body.frame,
        derived_format=format_as_data(format_) if format_ and chat.style.is_derived else None,
        reasoning=Reasoning(extractor.name, extractor.opener, extractor.closer) if extractor else None,
        start=needs.start,
        hide_reasoning=hides_reasoning,
        reply_prefix=attempt.written,
        tools=needs.tools,
        options={name: value for name, value in options.items() if name not in ("tools", "trace")},
        call_required=needs.call_required,
        stop_after_call=prepared.enforcer.stop_after_call,
        call_ids=tuple(attempt.call_ids),
    )
