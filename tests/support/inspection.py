"""Models without an engine, and conversations in few words."""

import asyncio
import json
from functools import cache
from pathlib import Path

import msgspec

from tabby_core.api import Conversation, Message, Tool, ToolCall
from tabby_core.config.entries import Entry
from tabby_core.config.layers import Configuration
from tabby_core.models.plan import plan_model
from tabby_core.models.spec import ModelSpec
from tabby_core.plugins.loading import Plugins
from tabby_core.prompt.escaping import unescaped
from tabby_plugins.openai.chat_request import ChatRequest
from tests.support.files import SHARED

installed_plugins = cache(Plugins)

TIDE = Tool(
    "get_tide",
    "When the tide turns.",
    {"type": "object", "properties": {"port": {"type": "string"}, "days": {"type": "integer"}}, "required": ["port"]},
)


def read_model(folder, plugins=None, **settings):
    plugins = plugins or installed_plugins()
    config = Configuration(plugins, read_files=False)
    entries = {key: Entry(value, "the test") for key, value in (settings | {"model_name": str(folder)}).items()}
    return ModelSpec.read(plan_model(config.model(entries), config), config)


@cache
def shared_model(name):
    return read_model(SHARED / "models" / name)


@cache
def shared_cases(file):
    path = Path(SHARED / "cases" / file)
    return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []


def conversation_of(request):
    return asyncio.run(msgspec.convert(request, ChatRequest).conversation())


def prompt_of(model, *messages, **fields):
    rendered = model.chat.render(Conversation(messages=list(messages), **fields))
    return unescaped(rendered.head + rendered.reply_prefix)


def user(text):
    return Message("user", text)


def calling(*calls, content="", reasoning=""):
    """Each call is its id and its arguments."""
    return Message(
        "assistant", content, reasoning, tuple(ToolCall(id_, TIDE.name, arguments) for id_, arguments in calls)
    )


def result(id_, text):
    return Message("tool", text, call_id=id_)
