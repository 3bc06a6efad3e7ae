"""Serves `/v1/health` and `/v1beta/server_setting`, which an editor reads before it asks for completions."""

import os
import platform
import re
from functools import cache
from pathlib import Path

from tabby_core.api import ApiError, HttpRequest, JsonObject, Models, run_in_worker
from tabby_plugins.code_completion.version import installed_version, output_of

_MODEL_NAME = re.compile(r"^\s*model name\s*: *(.+)", re.IGNORECASE | re.MULTILINE)


async def health(models: Models, model_name: str, _: HttpRequest) -> JsonObject:
    # Without a model the answer is 503, which an editor retries. After a 200 that names no model, it would turn
    # completion off and not ask again.
    if models.starting:
        raise ApiError("The models are still loading.", status=503)
    try:
        # Editors poll this route, so it neither loads a model nor counts as a use of one.
        model = await models.describe(model_name, "generate")
        first = await models.describe(name="", task="generate")  # an editor's inline edits name no model
    except ApiError as error:
        raise ApiError(error.message, status=503, code=error.code) from error
    state = {"model": model.name, "chat_model": first.name if first.template else None, "device": model.device}
    return state | await run_in_worker(_machine)


async def server_setting(_: HttpRequest) -> JsonObject:
    return {"disable_client_side_telemetry": True}


@cache
def _machine() -> JsonObject:
    return {
        "arch": platform.machine(),
        "cpu_info": _cpu_name(),
        "cpu_count": os.cpu_count() or 0,
        "cuda_devices": output_of("nvidia-smi", "--query-gpu=name", "--format=csv,noheader").splitlines(),
        "version": installed_version(),
    }


def _cpu_name() -> str:
    if platform.system() == "Darwin":
        return output_of("sysctl", "-n", "machdep.cpu.brand_string")
    table = Path("/proc/cpuinfo")
    name = _MODEL_NAME.search(table.read_text() if table.exists() else "")
    name = name or _MODEL_NAME.search(output_of("lscpu"))  # on Arm, /proc/cpuinfo has numeric ids and no name
    return name[1] if name else platform.processor() or platform.machine()
