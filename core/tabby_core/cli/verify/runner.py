"""Runs the checks through the same pipeline that serves requests."""

import time

from tabby_core.api import ApiError, Conversation, GenerationRequest, Reply, Sampling, Trace
from tabby_core.cli.verify.checks import TOOLS, Scenario
from tabby_core.cli.verify.judging import Result, format_mistake, model_mistake
from tabby_core.models.chat_setup import ChatSetup
from tabby_core.services.server import ServerServices

REASONING_TOKENS = 400  # the reasoning budget, which also stops a model that would think for ever
ANSWER_TOKENS = 200


async def run_check(check: Scenario, services: ServerServices, chat: ChatSetup) -> Result:
    """Hold one check's conversation. A failure is blamed on the server, the tool format or the model, in that order."""
    format_ = chat.style.format
    can_reason = chat.style.template_reasons
    if check.reasons and not can_reason:
        return Result(check.name, "skipped", reason="the template has no reasoning")
    if len(check.calls) > 1 and format_ and not format_.parallel:
        return Result(check.name, "skipped", reason="the format allows only one call in each turn")
    request = GenerationRequest(
        prompt=Conversation(
            messages=check.messages, tools=TOOLS, thinking=check.reasons, reasoning_budget=REASONING_TOKENS
        ),
        max_tokens=ANSWER_TOKENS + (REASONING_TOKENS if can_reason else 0),
        sampling=Sampling(temperature=0),
        trace=True,  # the `Trace` events join to the model's raw output
    )
    started = time.monotonic()
    try:
        events = [event async for step in await services.generate(request) for event in step]
    except ApiError as error:
        return Result(check.name, "failed", check.is_essential, "server", error.message)
    seconds = round(time.monotonic() - started, 2)
    output = "".join(event.text for event in events if isinstance(event, Trace))
    if reason := format_mistake(events, output, chat, services.config.plugins.formats.values()):
        return Result(check.name, "failed", check.is_essential, "format", reason, output, seconds)
    if reason := model_mistake(check, Reply.of(events)):
        return Result(check.name, "failed", check.is_essential, "model", reason, output, seconds)
    return Result(check.name, "passed", check.is_essential, output=output, seconds=seconds)
