"""The lines with which start-up ends: the server's addresses, its models, and a command to try."""

import json
import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tabby_core.api import ModelInfo, Route, SetupError
from tabby_core.cli.servers.records import local_url
from tabby_core.http.keys.file import keys_for

_PLAYGROUND = "/playground"


def welcome(url: str, routes: Sequence[Route], models: Sequence[ModelInfo], keys_file: Path | None) -> str:
    """Return the text for the log. `keys_file` is None if the server asks for no key."""
    local = local_url(url)
    rows = [("API", f"{local}/v1")]
    if any((route.method, route.path) == ("GET", _PLAYGROUND) for route in routes):
        rows.append(("Playground", local + _PLAYGROUND))
    rows += [("Model", _summary(model)) for model in models]
    rows.append(("Try", _command(local, models, keys_file)))
    heading = f"Serving at {url}/v1{'' if keys_file else ' without API keys'}"
    return "\n".join([heading, *(f"{label + ':':<12}{text}" for label, text in rows)])


def _summary(model: ModelInfo) -> str:
    facts = [f"{model.name} on {model.backend}"]
    if "generate" in model.capabilities:
        facts.append(f"tool format {model.tool_format}" if model.tool_format else "no tool format")
    else:
        facts.append("to " + " and ".join(sorted(model.capabilities & {"embed", "rank"})))
    if model.context_length:
        facts.append(f"context of {model.context_length} tokens")
    return ", ".join(facts)


def _command(url: str, models: Sequence[ModelInfo], keys_file: Path | None) -> str:
    """Return a curl command that this server will answer. It reads the key from its file, so no log shows the key."""
    if sys.platform == "win32":  # its shells have no sed, and quote JSON each in its own way
        return f"curl.exe {url}/health"
    header = ""
    if keys_file:
        if not (reader := key_reader(keys_file)):
            return f"curl {shlex.quote(f'{url}/health')}"
        header = f' -H "Authorization: Bearer $({reader})"'
    name = next((model.name for model in models if "generate" in model.capabilities), None)
    if name is None:
        return f"curl {shlex.quote(f'{url}/v1/models')}{header}"
    body = json.dumps({"model": name, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 100})
    return f"curl {shlex.quote(f'{url}/v1/chat/completions')}{header} -d {shlex.quote(body)}"


def key_reader(file: Path) -> str | None:
    """Return a shell command that prints one of the file's keys, or None if there is none."""
    path = shlex.quote(str(file.absolute()))
    with suppress(SetupError, OSError):
        lines = file.read_bytes().split(b"\n")
        for key in keys_for("user", file):
            secret = key.secret.encode()
            if b"api_key: " + secret in lines:
                return f"sed -n 's/^api_key: //p' {path}"
            # The key is quoted or in a list, so the command cuts it out by its position.
            for number, line in enumerate(lines, 1):
                if secret in line:
                    start = line.index(secret)
                    return f"sed -n {number}p {path} | cut -b{start + 1}-{start + len(secret)}"
    return None
