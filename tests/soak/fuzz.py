"""Coverage-guided fuzzing: `python -m tests.soak.fuzz parser|requests [libFuzzer's flags]`."""

import asyncio
import copy
import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["tabby_core"]):
    from tabby_core.api import ApiError, Job, Reply, Tool
    from tabby_core.config.settings import Limits
    from tabby_core.generation.preparation import prepare
    from tabby_core.generation.sampling import resolve_sampling
    from tabby_core.http import body
    from tabby_core.models.model import Model
    from tabby_core.plugins.loading import Plugins
    from tabby_core.syntax.literals import all_markers
    from tabby_core.syntax.parser.reply import ParseOptions, Parser
    from tabby_core.syntax.tags import TagPair
    from tabby_core.syntax.writer import WrittenCall, write_calls
    from tabby_plugins.openai.chat_request import ChatRequest

from tabby_core.runtime.worker_task import WorkerTask, current_task
from tabby_core.testing import ScriptedBackend
from tests.support.conversations import agent_messages
from tests.support.inspection import read_model
from tests.support.models import model_folder
from tests.support.puppet import PuppetBackend
from tests.support.schemas.forced_calls import TASKS
from tests.support.schemas.heavy import HEAVY, placements

PLUGINS = Plugins(extra=[PuppetBackend(), ScriptedBackend()])
FORMATS = list(PLUGINS.formats.values())
ARGUMENTS = {"s": 'a "b"\n', "n": -1.5, "any": {"k": [True, None, "é"]}}
TOOLS = [Tool("f", parameters={"properties": {"s": {"type": "string"}, "n": {"type": "number"}}, "required": ["s"]})]
FRAGMENTS = [
    *"{}[](),:='\"\\ \n<>fs1",
    "<think>",
    "</think>",
    "\\u",
    "\\ud83d",
    "None",
    '"name"',
    '"arguments"',
    "1e999",
]

REQUEST = {
    "messages": agent_messages(4, 20),
    "tools": [tool for _, tool in TASKS[1:4]],
    "tool_choice": "auto",
    "response_format": {"type": "json_schema", "json_schema": {"schema": TASKS[3][1]["function"]["parameters"]}},
    "template_vars": {},
    "logit_bias": {"5": 1},
}
SCHEMA_KEYS = """$ref $defs anyOf oneOf allOf enum const type items prefixItems required properties additionalProperties
pattern format minimum maximum exclusiveMinimum multipleOf minLength maxItems"""
KEYS = [*ChatRequest.__struct_fields__, *SCHEMA_KEYS.split(), "strict", "role"]
VALUES = [
    None,
    True,
    False,
    0,
    -1,
    2,
    0.5,
    1e308,
    2**70,
    "",
    "#",
    "#/$defs/Place",
    "required",
    "assistant",
    "tool",
    "array",
    "<|im_end|>",
    [],
    {},
]


def fuzz_parser(data):
    """Nothing raises, chunks do not matter, and a call has valid JSON if and only if it is complete."""
    source = atheris.FuzzedDataProvider(data)
    format_ = source.PickValueInList(FORMATS)
    size, cut_off, start = (
        source.ConsumeIntInRange(1, 9),
        source.ConsumeBool(),
        source.PickValueInList(["open", "undecided"]),
    )
    text = write_calls(format_, [WrittenCall("f", ARGUMENTS), WrittenCall("g", {})])
    while source.remaining_bytes():
        at = source.ConsumeIntInRange(0, len(text))
        added = (
            source.PickValueInList([*FRAGMENTS, *all_markers(format_), ""])
            if source.ConsumeBool()
            else source.ConsumeUnicodeNoSurrogates(2)
        )
        text = text[:at] + added + text[at + source.PickValueInList([0, 0, 1, 5, 30, 999]) :]
    outcomes = []
    for chunks in ([text], [text[at : at + size] for at in range(0, len(text), size)]):
        parser = Parser(format_, ParseOptions(tools=TOOLS), TagPair().splitter(start))
        events = [event for chunk in chunks for event in parser.feed(chunk)] + parser.finish(cut_off=cut_off)
        reply = Reply.of(events)
        statuses = [event.status for event in events if hasattr(event, "status") and event.status != "abandoned"]
        assert [is_json(call.arguments) for call in reply.calls] == [status == "complete" for status in statuses], (
            format_.name,
            text,
        )
        outcomes.append((reply.reasoning, reply.content, [(call.name, call.arguments) for call in reply.calls]))
    assert outcomes[0] == outcomes[1], (format_.name, size, cut_off, start, text)


def is_json(text):
    try:
        return isinstance(json.loads(text, parse_constant=int), dict)
    except ValueError:
        return False


def fuzz_requests(data, models):
    """From the bytes of a body to its prompt and grammars, only `ApiError` is raised."""
    source = atheris.FuzzedDataProvider(data)
    model, request = source.PickValueInList(models), copy.deepcopy(REQUEST)
    for _ in range(source.ConsumeIntInRange(1, 6)):
        place = source.PickValueInList(list(containers(request)))
        value = (
            copy.deepcopy(source.PickValueInList([*VALUES, *containers(request)]))
            if source.ConsumeBool()
            else source.ConsumeUnicodeNoSurrogates(6)
        )
        if isinstance(place, list):
            place.insert(source.ConsumeIntInRange(0, len(place)), value)
        else:
            place[source.PickValueInList([*place, *KEYS] if source.ConsumeBool() or not place else list(place))] = value
    if source.ConsumeIntInRange(0, 30) == 1:
        heavy = source.PickValueInList(list(HEAVY.values()))(source.PickValueInList([30, 300, 3000, 30_000, 10**6]))
        request = {"messages": REQUEST["messages"]} | source.PickValueInList(placements(heavy))
    raw = json.dumps(request).encode()
    try:
        body.check_depth(raw, 128)
        decoded = body.decode(raw, ChatRequest)
        generation = decoded.request(asyncio.run(decoded.conversation()), None)
        resolve_sampling(generation.sampling, model)
        current_task.set(WorkerTask())
        prepared = prepare(generation, model, Limits(max_grammar_seconds=5))
        submit = prepared.enforcer.bind(Job(prompt=[0], max_tokens=1))
        if isinstance(submit, partial) and (controller := submit.args[0].controller):
            controller.mask()
    except Exception as error:
        if not isinstance(error, ApiError) or error.status >= 500 or "panic" in error.message:
            raise AssertionError(f"{model.name}: {raw}") from error


def containers(value):
    if isinstance(value, dict | list):
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from containers(item)


def load_models(scratch):
    folder = model_folder(scratch, tokenizer=True)
    kinds = [("puppet", name) for name in ("hermes", "qwen3_coder", "gemma4", "lfm2", "harmony")] + [
        ("scripted", "kimi")
    ]

    def load(backend, name, alias):
        return Model(read_model(folder, PLUGINS, backend=backend, tool_format=name, alias=alias), lambda *_: None)

    models = [load(backend, name, name) for backend, name in kinds]
    for syntax, name in (("gbnf", "qwen3_coder"), ("lark", "hermes")):
        models.append(load("scripted", name, syntax))
        models[-1].engine.grammar_syntax = syntax
    return models


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        target = (
            fuzz_parser if sys.argv.pop(1) == "parser" else partial(fuzz_requests, models=load_models(Path(scratch)))
        )
        atheris.Setup(sys.argv, target)
        atheris.Fuzz()
