"""The grammars must not fight what real templates show their models writing."""

import shutil

import pytest

from tests.support.client import calls_in, served
from tests.support.files import SHARED, needs_shared, shared_models
from tests.support.inspection import shared_cases
from tests.support.models import small_tokenizer
from tests.support.puppet import PuppetBackend

pytestmark = needs_shared


@pytest.mark.parametrize(
    "name", [row["model"] for row in shared_models() if row["tool_format"] and row["defines_tools"]]
)
def test_every_rendered_output_passes_unchanged(tmp_path, name):
    for file in ("chat_template.jinja", "config.json"):
        shutil.copyfile(SHARED / "models" / name / file, tmp_path / file)
    (tmp_path / "tokenizer.json").write_text(small_tokenizer())
    (tmp_path / "tokenizer_config.json").write_text('{"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}')
    row = next(row for row in shared_models() if row["model"] == name)
    tags = dict(zip(("reasoning_start_token", "reasoning_end_token"), row["reasoning"] or (), strict=False))
    puppet = PuppetBackend()
    with served(
        {"model": {"model_name": tmp_path, "backend": "puppet", "tool_format": row["tool_format"]} | tags}, puppet
    ) as client:
        for case in shared_cases("rendered.jsonl"):
            expected = [(call["name"], call["arguments"]) for call in case["expect"]["tool_calls"]]
            if case["model"] != name or not case["request"].get("tools"):
                continue
            for choice in ("auto", "required") if expected and not case["expect"]["content"] else ("auto",):
                puppet.wish = case["output"].rstrip()
                answer = client.chat(**case["request"], tool_choice=choice)
                assert not puppet.fought, (case["id"], choice, puppet.written)
                assert calls_in(answer) == expected
