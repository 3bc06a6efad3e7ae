"""Checks that a model can fill in code, through the plugin that serves the `suffix` field."""

import time

from tabby_core.api import ApiError, GenerationRequest, RawPrompt, Sampling, Services, Span
from tabby_core.cli.verify.judging import Result

NAME = "fills in code"

# Only the suffix has the name that the line must assign to.
_PREFIX = "def mean(values):\n    count = len(values)\n    "
_SUFFIX = "\n    return summed / count\n"
_START = "summed ="


async def check_filling_in(services: Services) -> Result:
    if "infill" not in (await services.models.describe()).capabilities:
        return Result(NAME, "skipped", reason="no layout for filling in is known for the model")
    prompt = RawPrompt((Span(_PREFIX),), suffix=_SUFFIX)
    request = GenerationRequest(prompt=prompt, max_tokens=48, sampling=Sampling(temperature=0))
    started = time.monotonic()
    try:
        generation = await services.generate(request)
        output = (await generation.collect()).content
    except ApiError as error:
        return Result(NAME, "failed", fault="server", reason=error.message)
    seconds = round(time.monotonic() - started, 2)
    if output.startswith(_START):
        return Result(NAME, "passed", output=output, seconds=seconds)
    reason = f"the missing code starts with {_START!r}"
    return Result(NAME, "failed", fault="model", reason=reason, output=output, seconds=seconds)
