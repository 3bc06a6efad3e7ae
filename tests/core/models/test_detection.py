"""Detecting a model's tool format, reasoning tags and chat template, and overriding them with settings."""

import json
import shutil

import pytest

from tabby_core.api import Conversation, ReasoningExtractor, SetupError, Splitter, hookimpl
from tabby_core.syntax.writer import WrittenCall, write_calls
from tabby_core.testing import ScriptedBackend
from tests.support.client import calls_in, function_tool, served
from tests.support.files import SHARED, needs_shared, shared_models
from tests.support.inspection import TIDE, installed_plugins, prompt_of, read_model, user
from tests.support.models import ALWAYS_THINKING, PLAIN, THINKING, model_folder
from tests.support.puppet import PuppetBackend

FORMATS = installed_plugins().formats
UNKNOWN = """{{ tools | tojson }}{% for m in messages %}{{ m.content }}
{%- for c in m.tool_calls %}CALL {{ c.function }}{% endfor %}{% endfor %}<think>"""
# The index in ../shared names no format for these models, so their formats are given here.
LATER_FORMATS = {
    "Llama-3.1-8B-Instruct": "llama3_json",
    "DeepSeek-V3.1": "deepseek_v31",
    "DeepSeek-V3.2": "deepseek_v32",
}
HARMONY_TOKENS = ["<|start|>", "<|end|>", "<|message|>", "<|channel|>", "<|call|>", "<|return|>"]


def with_tokens(folder, tokens, stop_ids=()):
    """Add tokens only to tokenizer.json and generation_config.json, as real model folders have them."""
    added = [{"id": 10 + index, "content": token, "special": True} for index, token in enumerate(tokens)]
    (folder / "tokenizer.json").write_text(json.dumps({"added_tokens": added}))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": list(stop_ids)}))
    return folder


def found(folder, **settings):
    style = read_model(folder, **settings).chat.style
    return style.detected and style.detected.name, style.tags


@needs_shared
@pytest.mark.parametrize("row", shared_models(), ids=lambda row: row["model"])
def test_real_models_are_detected_whatever_their_folders_are_called(tmp_path, row):
    folder = shutil.copytree(
        SHARED / "models" / row["model"], tmp_path / "Mistral-gpt-oss-Qwen3-Coder", copy_function=shutil.copyfile
    )
    style = read_model(folder).chat.style
    assert (style.detected and style.detected.name, style.tags and list(style.tags)) == (
        LATER_FORMATS.get(row["model"], row["tool_format"]),
        row["reasoning"],
    )
    assert not style.unmatched
    if style.format and style.format.messages:  # these end one message of a reply, and not the reply
        assert not {"<|end|>", "<|eom|>"} & set(read_model(folder).chat.stop_tokens)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_is_detected_from_a_template_that_prints_its_call(tmp_path, name):
    format_ = FORMATS[name]
    call = (format_.messages.start if format_.messages else "") + write_calls(
        format_, [WrittenCall("probe_lookup", {"city": "Qvalue", "days": 3})]
    )
    template = "{% for m in messages %}{{ m.content }}{{ CALL if m.tool_calls }}{% endfor %}".replace(
        "CALL", repr(call)
    )
    assert FORMATS[found(model_folder(tmp_path, template=template))[0]].call is format_.call


def test_explicit_values_win(tmp_path):
    folder = model_folder(tmp_path)
    assert found(folder) == ("hermes", ("<think>", "</think>"))
    assert found(folder, tool_format="GLM4_7") == ("glm4_5", ("<think>", "</think>"))
    assert found(folder, tool_format="none", reasoning=False) == (None, None)
    assert found(folder, reasoning_start_token="<hm>", reasoning_end_token="<so>")[1] == ("<hm>", "<so>")
    assert found(folder, reasoning_start_token="[THINK]")[1] == ("[THINK]", "[/THINK]")
    assert found(model_folder(tmp_path, "plain", PLAIN), reasoning=True) == (None, ("<think>", "</think>"))


def test_a_format_with_a_switch_supersedes_the_other_settings(tmp_path):
    folder = with_tokens(model_folder(tmp_path, template=PLAIN), HARMONY_TOKENS, stop_ids=[11, 15])
    assert found(folder, tool_format="hermes", reasoning=True) == ("harmony", None)
    assert found(folder, harmony=False, tool_format="hermes")[0] == "hermes"
    assert found(folder, harmony=False)[0] is None
    assert read_model(folder).chat.stop_tokens == ("<|call|>", "<|return|>", "<|im_end|>")
    other = model_folder(tmp_path, "other")
    assert (
        found(other, muse_glimmer=True, tool_format="hermes")
        == found(other, tool_format="glimmer")
        == ("muse_glimmer", None)
    )


def test_the_tokenizer_decides_only_where_the_template_prints_no_calls(tmp_path):
    tokens = ["[TOOL_CALLS]", "[ARGS]", "[THINK]"]
    assert found(with_tokens(model_folder(tmp_path, "a", PLAIN), tokens)) == ("mistral", ("[THINK]", "[/THINK]"))
    assert found(with_tokens(model_folder(tmp_path, "b", PLAIN), tokens[:1])) == ("mistral_old", None)
    assert found(with_tokens(model_folder(tmp_path, "c", UNKNOWN), tokens))[0] is None


def test_an_unmatched_template_warns_and_still_has_its_reasoning_split(tmp_path, caplog):
    output = 'Hm.</think><tool_call>{"name": "f", "arguments": {}}</tool_call>'
    config = {"model": {"model_name": model_folder(tmp_path, template=UNKNOWN), "backend": "scripted"}}
    with caplog.at_level("INFO", "tabby_core"), served(config, ScriptedBackend(output)) as client:
        message = client.chat(tools=[function_tool("f", {})])["message"]
        assert "tool_format" in client.refusal(tools=[function_tool("f", {})], tool_choice="required")["message"]
    assert (message["reasoning_content"], message["content"]) == tuple(output.split("</think>"))
    assert "Response parsing: tool format none, reasoning <think> </think>" in caplog.text
    assert all(words in caplog.text for words in ("Set tool_format", "new-plugin format NAME"))


@pytest.mark.parametrize(
    ("template", "setting", "start"),
    [
        (THINKING, "auto", "undecided"),
        (ALWAYS_THINKING, "auto", "open"),
        (THINKING, "always", "open"),
        (THINKING, True, "open"),
        (ALWAYS_THINKING, "never", "undecided"),
    ],
    ids=range(5),
)
def test_start_in_reasoning(tmp_path, template, setting, start):
    chat = read_model(model_folder(tmp_path, template=template), start_in_reasoning=setting).chat
    assert chat.start(chat.render(Conversation(messages=[user("<think>")]))) == start


@pytest.mark.parametrize("allowed", [True, False])
def test_tool_calls_in_reasoning(tmp_path, allowed):
    call = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'
    config = {
        "model": {"model_name": model_folder(tmp_path), "backend": "scripted", "tool_calls_in_reasoning": allowed}
    }
    with served(config, ScriptedBackend(f"<think>Try {call} now.</think>Done.")) as client:
        answer = client.chat(tools=[function_tool("f", {})])
    assert calls_in(answer) == [("f", {})] * allowed
    assert (answer["message"]["reasoning_content"], answer["message"]["content"]) == (
        f"Try {'' if allowed else call} now.",
        "Done.",
    )


def test_named_templates_and_prompt_template(tmp_path, monkeypatch):
    folder = model_folder(tmp_path)
    (folder / "chat_template.jinja").unlink()
    listed = [{"name": "default", "template": "plain " + PLAIN}, {"name": "tool_use", "template": "tools " + THINKING}]
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": listed}))
    assert prompt_of(read_model(folder), user("Hi.")).startswith("plain")
    assert prompt_of(read_model(folder), user("Hi."), tools=(TIDE,)).startswith("tools")
    assert prompt_of(read_model(folder, prompt_template="tool_use"), user("Hi.")).startswith("tools")

    monkeypatch.chdir(tmp_path)
    (tmp_path / "templates").mkdir()
    (tmp_path / "templates" / "Mine.jinja").write_bytes(b"\xef\xbb\xbfmine\r\n" + PLAIN.encode())
    assert prompt_of(read_model(folder, prompt_template="mine"), user("Hi.")).startswith("mine<|im_start|>")
    with pytest.raises(SetupError, match="is not one of"):
        read_model(folder, prompt_template="../templates/Mine")
    (tmp_path / "templates" / "bad.jinja").write_text("\n{% if %}")
    with pytest.raises(SetupError, match="line 2"):
        read_model(folder, prompt_template="bad")


class FirstParagraph(ReasoningExtractor):
    """An extractor without tags, for which the text up to the first blank line is reasoning."""

    name = "first_paragraph"
    closer = "\n\n"

    def detect(self, model):
        return "muse first" in model.template

    def start(self, prompt):
        return "open"

    def splitter(self, start):
        return ParagraphSplitter()

    @hookimpl
    def tabby_reasoning_extractors(self):
        return [self]


class ParagraphSplitter(Splitter):
    in_reasoning = True
    last = ""

    def feed(self, text):
        pieces = []
        for letter in text:
            pieces.append(("reasoning" if self.in_reasoning else "content", letter))
            self.in_reasoning &= self.last + letter != "\n\n"
            self.last = letter
        return pieces

    def flush(self):
        return []


@pytest.mark.parametrize(
    ("template", "settings"),
    [("{# muse first #}" + PLAIN, {}), (THINKING, {"reasoning_extractor": "first_paragraph"})],
    ids=["detected", "named"],
)
def test_an_extractor_that_is_no_tag_pair_splits_keeps_a_budget_and_precedes_a_grammar(tmp_path, template, settings):
    puppet = PuppetBackend()
    config = {
        "model": {"model_name": model_folder(tmp_path, template=template, tokenizer=True), "backend": "puppet"}
        | settings
    }
    with served(config, puppet, FirstParagraph()) as client:
        puppet.wish = "One two three.\nFour.\n\nIt is high.\n\nReally."
        message = client.chat()["message"]
        assert (message["reasoning_content"], message["content"]) == ("One two three.\nFour.", "It is high.\n\nReally.")
        message = client.chat(reasoning_budget_tokens=2, json_schema={"const": 7})["message"]
        assert (message["reasoning_content"], message["content"]) == ("One two", "7")
