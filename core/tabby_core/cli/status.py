"""`tabby-core status`, which shows what a running server has loaded and who uses it."""

import asyncio
import json
from contextlib import aclosing
from datetime import timedelta
from typing import Any

import click
from rich.filesize import decimal

from tabby_core.api import JsonObject, SetupError
from tabby_core.cli.options import config_option, json_option, load_config, set_option
from tabby_core.cli.terminal import table
from tabby_core.config.layers import Configuration

_MODEL_HEADINGS = ("MODEL", "BACKEND", "DEVICE", "PID", "RAM", "GPU", "CONTEXT", "RUNNING", "WAITING", "CACHE", "HITS")
_KEY_HEADINGS = ("KEY", "MODEL", "REQUESTS", "PROMPT TOKENS", "CACHED", "OUTPUT TOKENS")


@click.command("status")
@json_option
@config_option
@set_option
def command(as_json: bool, **options: Any) -> None:
    """Show a running server's models, with their memory, queues and caches, and the use by each key."""
    status = asyncio.run(_ask(load_config(**options)))
    click.echo(json.dumps(status, indent=2) if as_json else _as_text(status))


async def _ask(config: Configuration) -> JsonObject:
    """Return the status of the first running server, with its address and its health."""
    from tabby_core.cli.servers.finding import configured_server, running_servers

    async with aclosing(running_servers(config)) as servers:
        async for client in servers:
            status: JsonObject = await client.get("/v1/status", access="admin")
            return {"url": client.url, "health": await client.health()} | status
    raise SetupError(
        f"no server of this folder is running at {configured_server(config).url}. Start one with `tabby-core serve "
        "MODEL`, or run this command in its folder"
    )


def _as_text(status: JsonObject) -> str:
    memory = f", {decimal(status['memory_bytes'])} of RAM" if status["memory_bytes"] else ""
    uptime = timedelta(seconds=int(status["uptime_seconds"]))
    parts = [f"{status['url']} is {status['health']}: process {status['process_id']}{memory}, up for {uptime}"]
    parts.append(table([_MODEL_HEADINGS, *map(_model_row, status["models"])]) if status["models"] else "No models.")
    if status["keys"]:
        parts.append(table([_KEY_HEADINGS, *map(_key_row, status["keys"])]))
    return "\n\n".join(parts)


def _key_row(use: JsonObject) -> tuple[object, ...]:
    name = use["key"] or "(no name)"
    return name, use["model"], use["requests"], use["prompt_tokens"], use["cached_tokens"], use["completion_tokens"]


def _model_row(model: JsonObject) -> tuple[object, ...]:
    cache = model["cache"]
    return (
        model["name"],
        model["backend"],
        model["device"] if model["loaded"] else "(not loaded)",
        model["process_id"],
        model["memory_bytes"] and decimal(model["memory_bytes"]),
        model["gpu_memory_bytes"] and decimal(model["gpu_memory_bytes"]),
        model["context_length"],
        model["running"],
        model["waiting"],
        f"{cache['held_tokens']}/{cache['max_tokens']}" if cache["max_tokens"] else None,
        f"{cache['cached_tokens'] / cache['prompt_tokens']:.0%}" if cache["prompt_tokens"] else None,
    )
