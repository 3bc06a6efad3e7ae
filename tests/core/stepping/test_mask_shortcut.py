"""The sampler skips a mask on the word of the server's controller, so that word must never go beyond the mask."""

import pytest

from tabby_core.models.files.tokenizer import read_tokenizer
from tabby_core.syntax.writer import WrittenCall, write_calls
from tests.formats.bundled import FORMATS
from tests.support.client import function_tool, served
from tests.support.models import model_folder
from tests.support.puppet import PuppetBackend

NOTE = function_tool("add_note", {"text": {"type": "string", "maxLength": 30}, "pin": {"type": "boolean"}}, ["text"])


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder"])
def test_the_shortcut_agrees_with_the_mask_and_changes_nothing(tmp_path, name):
    folder, puppet = model_folder(tmp_path, tokenizer=True), PuppetBackend()
    puppet.wish = "<think>So.</think>" + write_calls(FORMATS[name], [WrittenCall("add_note", {"text": 'a "b" é'})])
    with served({"model": {"model_name": folder, "backend": "puppet", "tool_format": name}}, puppet) as client:
        client.chat(tools=[NOTE], tool_choice="required", parallel_tool_calls=False)
    controller, pieces = puppet.job.controller, read_tokenizer(folder).pieces
    tokens = list(controller._accepted)
    asked = [*(token for token, piece in enumerate(pieces) if len(piece) < 2 or token < 20), *tokens, len(pieces) + 5]

    controller.rewind(len(tokens))
    steps = []
    for token in tokens:
        steps.append((int.from_bytes(controller.mask(), "little"), controller.forced()))
        controller.accept(token)

    controller.rewind(len(tokens))
    skipped = 0
    for token, (mask, forced) in zip(tokens, steps, strict=True):
        assert not [other for other in asked if controller.surely_allows(other) and not mask >> other & 1]
        assert controller.forced() == forced
        skipped += controller.surely_allows(token)
        controller.accept(token)
    assert skipped > 5
