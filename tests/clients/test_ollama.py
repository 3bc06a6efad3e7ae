"""Ollama's clients for Python and JavaScript, and LangChain's. The loops use the clients that docs/clients.md makes."""

import json
import sys

import ollama
import pydantic
import pytest

from tests.clients.desk import READ_FILE, TASK, THOUGHT, documented, node_modules
from tests.plugins.ollama.conftest import embedder_entry, open_stage

pytestmark = pytest.mark.clients

PYTHON_LOOP = """
messages = [{"role": "user", "content": "Read note.txt"}]
while (reply := ollama_client.chat("local", messages, tools=[read_file]).message).tool_calls:
    messages.append(reply)
    for call in reply.tool_calls:
        messages.append({"role": "tool", "content": read_file(**call.function.arguments)})
print(reply.content)
"""
JAVASCRIPT_START = """
import { readFileSync } from "node:fs";

const parameters = { type: "object", properties: { path: { type: "string" } } };
const tools = [{ type: "function", function: { name: "read_file", parameters } }];
const messages = [{ role: "user", content: "Read note.txt" }];
"""
JAVASCRIPT_LOOP = """
for (;;) {
  const { message } = await ollamaClient.chat({ model: "local", messages, tools });
  messages.push(message);
  if (!message.tool_calls) break;
  for (const call of message.tool_calls) {
    messages.push({ role: "tool", content: readFileSync(call.function.arguments.path, "utf8") });
  }
}
console.log(messages.at(-1).content);
"""
STREAMING_JAVASCRIPT_LOOP = """
const [{ name: model }] = (await ollamaClient.list()).models;
do {
  const reply = { role: "assistant", content: "", thinking: "", tool_calls: [] };
  for await (const { message } of await ollamaClient.chat({ model, messages, tools, stream: true })) {
    reply.content += message.content;
    reply.thinking += message.thinking ?? "";
    reply.tool_calls.push(...(message.tool_calls ?? []));
  }
  const read = ({ id, function: call }) =>
    ({ role: "tool", tool_call_id: id, tool_name: call.name, content: readFileSync(call.arguments.path, "utf8") });
  messages.push(reply, ...reply.tool_calls.map(read));
} while (messages.at(-1).role === "tool");
console.log(messages.at(-1).content);
"""


@pytest.fixture(autouse=True)
def _no_telemetry(monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")


def run(desk, program, text):
    desk.read_with("read_file", path="note.txt")
    file = desk.folder / ("main.mjs" if program == "node" else "main.py")
    file.write_text(text.replace("http://127.0.0.1:5000", desk.url))
    if program == "node":
        (desk.folder / "node_modules").symlink_to(node_modules())
    output = desk.run([program, file], KEY=desk.key)
    assert len(desk.prompts) == 2
    return output.strip()


def test_the_python_client_reads_the_note(any_desk):
    assert run(any_desk, sys.executable, documented("ollama_client") + READ_FILE + PYTHON_LOOP) == any_desk.report


@pytest.mark.parametrize("loop", [JAVASCRIPT_LOOP, STREAMING_JAVASCRIPT_LOOP], ids=["whole", "streamed"])
def test_the_javascript_client_reads_the_note(any_desk, loop):
    assert run(any_desk, "node", documented("ollamaClient") + JAVASCRIPT_START + loop) == any_desk.report


def chat_model(desk, **options):
    from langchain_ollama import ChatOllama

    headers = {"Authorization": f"Bearer {desk.key}"}
    with ollama.Client(desk.url, headers=headers) as client:
        name = client.list().models[0].model.removesuffix(":latest")
    return ChatOllama(
        model=name, base_url=desk.url, client_kwargs={"headers": headers}, validate_model_on_init=True, **options
    )


@pytest.mark.parametrize("stream", [False, True])
def test_langchain_reads_the_note(any_desk, stream):
    def read_file(path: str, limit: int) -> str:
        """Read at most `limit` characters of a file."""
        return (any_desk.folder / path).read_text()[:limit]

    any_desk.read_with("read_file", path="note.txt", limit=100)
    # ChatOllama streams from the server unless it is told not to, even when its own caller does not stream.
    model = chat_model(any_desk, reasoning=True).bind_tools([read_file], stream=stream)
    messages = [("user", TASK)]
    messages.append(asking := model.invoke(messages))
    [call] = asking.tool_calls
    messages.append({"role": "tool", "tool_call_id": call["id"], "content": read_file(**call["args"])})
    assert model.invoke(messages).text.strip() == any_desk.report
    assert (THOUGHT in asking.additional_kwargs.get("reasoning_content", "")) == bool(any_desk.family.reasoning)


def test_langchain_gets_a_typed_result(desk):
    class Note(pydantic.BaseModel):
        words: int

    desk.backend.script = json.dumps({"words": 1})
    assert chat_model(desk).with_structured_output(Note).invoke(TASK) == Note(words=1)


def test_langchain_finds_a_document_by_its_embedding(tmp_path):
    from langchain_core.vectorstores import InMemoryVectorStore
    from langchain_ollama import OllamaEmbeddings

    with open_stage(embedder_entry(tmp_path)) as stage:
        embeddings = OllamaEmbeddings(model="embedder", base_url=str(stage.http.base_url), validate_model_on_init=True)
        store = InMemoryVectorStore.from_texts(["aaa", "bbb", "ccc"], embeddings)
        assert [document.page_content for document in store.similarity_search("bob", k=1)] == ["bbb"]
