"""pydantic-ai and LangChain. They are imported late, as only this suite needs them installed."""

import json
import sys

import pydantic
import pytest

from tests.clients.desk import READ_FILE, TASK

pytestmark = pytest.mark.clients

QUIET = {"DO_NOT_TRACK": "1", "PYDANTIC_AI_NO_VERSION_CHECK": "1", "LANGSMITH_TRACING": "false"}
LANGCHAIN_LOOP = """
from langchain.agents import create_agent
print(create_agent(MODEL, [read_file]).invoke({"messages": [("user", "Read note.txt")]})["messages"][-1].text)
"""
PYDANTIC_AI_LOOP = """
from pydantic_ai import Agent
print(Agent(pydantic_ai_model, tools=[read_file]).run_sync("Read note.txt").output)
"""
LOOPS = {
    "pydantic-ai": PYDANTIC_AI_LOOP,
    "ChatOpenAI": LANGCHAIN_LOOP.replace("MODEL", "langchain_model"),
    "ChatOllama": LANGCHAIN_LOOP.replace("MODEL", "langchain_ollama_model"),
}


class Note(pydantic.BaseModel):
    words: int


@pytest.fixture(autouse=True)
def _no_telemetry(monkeypatch, tmp_path):
    for name, value in (QUIET | {"HOME": str(tmp_path / "home")}).items():
        monkeypatch.setenv(name, value)


def reader(desk):
    def read_file(path: str, limit: int) -> str:
        """Read at most `limit` characters of a file."""
        return (desk.folder / path).read_text()[:limit]

    desk.read_with("read_file", path="note.txt", limit=100)
    return read_file


def pydantic_agent(desk, api, **options):
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    if api == "messages":
        model = AnthropicModel("local", provider=AnthropicProvider(base_url=desk.url, api_key=desk.key))
    else:
        kind = OpenAIChatModel if api == "chat" else OpenAIResponsesModel
        model = kind("local", provider=OpenAIProvider(base_url=f"{desk.url}/v1", api_key=desk.key))
    return Agent(model, **options)


def langchain_model(desk, api, **options):
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(
        model="local", base_url=f"{desk.url}/v1", api_key=desk.key, use_responses_api=api == "responses", **options
    )


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
async def test_pydantic_ai_reads_the_note(any_desk, api):
    agent = pydantic_agent(any_desk, api, tools=[reader(any_desk)])
    assert (await agent.run(TASK)).output == any_desk.report
    async with agent.run_stream(TASK) as streamed:
        assert await streamed.get_output() == any_desk.report


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
async def test_pydantic_ai_asks_again_after_a_broken_call(desk, api):
    agent = pydantic_agent(desk, api, tools=[reader(desk)])
    desk.backend.play("<tool_call>read_file\n<arg_key>path</arg_key>\n<arg_value>note.txt</arg_value>\n<arg_key>li")
    assert (await agent.run(TASK)).output == desk.report
    assert len(desk.prompts) == 3


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
async def test_pydantic_ai_gets_a_typed_result(desk, api):
    def script(job):
        whole = desk.family.call("final_result", {"words": 1})
        return whole.removeprefix(job.prompt.rpartition("assistant\n")[2])  # a forced call's opening is in the prompt

    desk.backend.script = script
    assert (await pydantic_agent(desk, api, output_type=Note).run(TASK)).output == Note(words=1)


@pytest.mark.parametrize("api", ["chat", "responses"])
@pytest.mark.parametrize("streaming", [False, True])
def test_langchain_reads_the_note(any_desk, api, streaming):
    from langchain.agents import create_agent

    agent = create_agent(langchain_model(any_desk, api, streaming=streaming), [reader(any_desk)])
    assert agent.invoke({"messages": [("user", TASK)]})["messages"][-1].text == any_desk.report


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_langchain_gets_a_typed_result(desk, api):
    desk.backend.script = json.dumps({"words": 1})
    assert langchain_model(desk, api).with_structured_output(Note).invoke(TASK) == Note(words=1)


@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_each_model_of_the_docs_reads_the_note(desk, loop):
    desk.read_with("read_file", path="note.txt")
    program = desk.recipe("pydantic_ai_model") + READ_FILE + loop
    assert desk.run([sys.executable, "-c", program], KEY=desk.key, **QUIET).strip() == desk.report


def test_langchain_continues_a_stored_response(desk):
    from langchain.agents import create_agent

    agent = create_agent(langchain_model(desk, "responses", use_previous_response_id=True), [reader(desk)])
    *_, answer = agent.invoke({"messages": [("user", TASK)]})["messages"]
    assert answer.text == desk.report
    assert TASK in desk.prompts[-1]
