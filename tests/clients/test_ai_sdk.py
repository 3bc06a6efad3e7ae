"""The Vercel AI SDK's default OpenAI provider, which uses the Responses API and relies on stored items."""

import pytest

from tests.clients.desk import THOUGHT, node_modules

pytestmark = pytest.mark.clients

LOOP = """
import { readFile } from "node:fs/promises";
import { generateText, stepCountIs, tool } from "ai";
import { z } from "zod";

const read_file = tool({
  description: "Returns the text of a file.",
  inputSchema: z.object({ path: z.string() }),
  execute: ({ path }) => readFile(path, "utf8"),
});
const options = { model: aiSdkModel, tools: { read_file }, stopWhen: stepCountIs(3), prompt: "Read note.txt" };
const result = await generateText(options);
console.log(result.text);
"""


def run_recipe(desk, streaming=False, provider="openai"):
    program = desk.recipe("aiSdkModel").replace('openai("local")', f'{provider}("local")') + LOOP
    if streaming:
        program = program.replace("generateText", "streamText").replace("result.text", "await result.text")
    (desk.folder / "node_modules").symlink_to(node_modules())
    (desk.folder / "agent.mjs").write_text(program)
    desk.read_with("read_file", path="note.txt")
    return desk.run(["node", "agent.mjs"], KEY=desk.key).strip()


@pytest.mark.parametrize("streaming", [False, True])
def test_it_reads_the_note(any_desk, streaming):
    assert run_recipe(any_desk, streaming) == any_desk.report


@pytest.mark.parametrize("streaming", [False, True])
def test_the_text_and_reasoning_that_it_refers_to_reach_the_model(desk, streaming):
    desk.backend.play(desk.saying("I will look.\n") + desk.family.call("read_file", {"path": "note.txt"}))
    assert run_recipe(desk, streaming) == desk.report
    assert THOUGHT in desk.prompts[-1]
    assert "I will look." in desk.prompts[-1]


def test_its_chat_provider_reads_the_note_without_stored_responses(desk):
    assert run_recipe(desk, provider="openai.chat") == desk.report
