"""Tests `Services.embed` and `Services.rank` with a third party's engine, which has only the plain methods."""

import asyncio

import pytest

from tabby_core.api import ApiError, ModelSource, task_of_folder
from tabby_core.config.layers import Configuration
from tabby_core.plugins.loading import Plugins
from tabby_core.runtime.request_context import RequestContext, current_request
from tabby_core.services.server import open_services
from tabby_core.testing import ScriptedBackend
from tests.support.models import model_folder


class MeasuringBackend(ScriptedBackend):
    def load(self, source, facts, settings, progress):
        async def embed(inputs):
            await self.may_answer.wait()
            return [[1 / len(one)] for one in inputs]

        async def rank(query, documents):
            return [float(query in document) for document in documents]

        engine = super().load(source, facts, settings, progress)
        engine.tasks, engine.embed, engine.rank, engine.max_batch_size = frozenset({settings.task}), embed, rank, 1
        return engine


@pytest.fixture
async def services(tmp_path):
    folder = model_folder(tmp_path, tokenizer=True)
    models = "".join(
        f"- {{model_name: {folder}, alias: {task}, task: {task}}}\n" for task in ("embed", "generate", "rank")
    )
    (tmp_path / "config.yml").write_text(
        f"limits: {{max_waiting_requests: 0}}\nmodel: {{backend: scripted}}\nmodels:\n{models}"
    )
    backend = MeasuringBackend()
    backend.may_answer = asyncio.Event()
    backend.may_answer.set()
    plugins = Plugins([], [backend])
    async with open_services(Configuration(plugins, tmp_path / "config.yml")) as services:
        services.may_answer, services.finished = backend.may_answer, []
        services.subscribe(services.finished.append)
        yield services


async def test_the_core_finds_the_model_and_counts_the_tokens(services):
    embedded, ranked = await services.embed(["one two", [5, 6, 7, 8]]), await services.rank("b", ["a", "b"])
    assert (embedded.model, embedded.vectors, embedded.prompt_tokens) == ("embed", [[1 / 7], [1 / 4]], 6)
    assert (ranked.model, ranked.scores, ranked.prompt_tokens) == ("rank", [0, 1], 4)
    assert [(one.task, one.outcome) for one in services.finished] == [("embed", "stop"), ("rank", "stop")]
    assert [model.name for model in services.models.loaded()] == ["embed", "rank"]


async def test_the_core_finds_what_an_engine_must_have_cut_without_saying_so(services):
    await services.embed(["a"])
    services.registry.find("embed").engine.context_length = 3
    embedded = await services.embed(["one two three", "one two three four", [5] * 4])
    assert (embedded.truncated, embedded.prompt_tokens, embedded.context_length) == ((1, 2), 9, 3)


async def test_no_engine_is_asked_to_put_a_prompt_before_token_ids(services):
    await services.embed(["a"])
    services.registry.find("embed").engine.prompt_names = frozenset({"query"})
    with pytest.raises(ApiError, match="not before token ids") as raised:
        await services.embed(["a", [5]], prompt_name="query")
    assert (raised.value.status, raised.value.param) == (400, "prompt_name")


async def test_keys_take_turns_and_the_busy_one_is_refused(services):
    async def embed_as(key):
        current_request.set(context := RequestContext({}))
        context.key_id = key
        return await services.embed([key])

    async def embed(inputs):
        entered.extend(inputs)
        await services.may_answer.wait()
        return [[1.0]]

    await services.embed(["a"])
    engine, entered = services.registry.find("embed").engine, []
    engine.embed, engine.max_batch_size = embed, 20
    services.may_answer.clear()
    tasks = [asyncio.create_task(embed_as(key)) for key in ["ann"] * 21 + ["bob"]]
    await asyncio.sleep(0)
    assert entered == ["ann"] * 8 + ["bob"]
    services.may_answer.set()
    results = await asyncio.gather(*tasks, return_exceptions=True)
    assert [index for index, result in enumerate(results) if isinstance(result, ApiError)] == [20]


async def test_a_full_queue_a_failure_and_a_cancellation_leave_the_model_usable(services):
    with pytest.raises(ApiError, match="ZeroDivisionError"):
        await services.embed([""])
    with pytest.raises(ApiError, match="has no prompt 'query'"):
        await services.embed(["a"], prompt_name="query")
    services.may_answer.clear()
    waiting = asyncio.create_task(services.embed(["a"]))
    await asyncio.sleep(0)
    with pytest.raises(ApiError, match="max_waiting_requests"):
        await services.embed(["a"])
    waiting.cancel()
    await asyncio.wait([waiting])
    services.may_answer.set()
    await services.embed(["a"])
    assert [one.outcome for one in services.finished] == ["error", "cancelled", "stop"]


@pytest.mark.parametrize(
    ("architecture", "files", "task"),
    [
        ("LlamaForCausalLM", (), "generate"),
        ("GPT2LMHeadModel", (), "generate"),
        ("ChatGLMModel", ("generation_config.json",), "generate"),
        (None, (), "generate"),
        ("BertModel", (), "embed"),
        ("MPNetForMaskedLM", (), "embed"),
        ("Qwen3ForCausalLM", ("modules.json", "generation_config.json"), "embed"),
        ("BertForSequenceClassification", ("modules.json",), "rank"),
    ],
)
def test_a_folder_s_task_follows_from_its_architecture_and_files(tmp_path, architecture, files, task):
    assert task_of_folder(ModelSource(tmp_path, files, {"architectures": architecture and [architecture]})) == task
