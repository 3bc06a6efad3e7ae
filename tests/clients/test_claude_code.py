"""Claude Code, over the Messages API."""

import re

import pytest
from ruamel.yaml import YAML

from tests.clients.claude_code import claude
from tests.clients.conftest import open_desk
from tests.clients.desk import CONTEXT, SUMMARY, THOUGHT, documented

pytestmark = pytest.mark.clients


@pytest.fixture
def two_models(tmp_path):
    """A server with the docs' aliases, but with scripted models."""
    models = YAML(typ="safe").load(documented("claude-*haiku*", "configuration.md"))["models"]
    with open_desk(tmp_path, "glm4_5", real_template=False, models=models) as desk:
        yield desk


def reading(desk):
    return lambda file: desk.calling("Read", file_path=str(file))


def without_the_model_s_name_and_size(recipe):
    return re.sub(r"(ANTHROPIC_MODEL|CLAUDE_CODE_MAX_\w+)=\S+", "UNUSED=", recipe)


def test_it_reads_the_note(any_desk):
    any_desk.read_with("Read", file_path=str(any_desk.folder / "note.txt"))
    assert claude(any_desk)["result"] == any_desk.report


def test_the_recipe_tells_it_the_context_length(two_models):
    two_models.read_with("Read", file_path=str(two_models.folder / "note.txt"))
    result = claude(two_models)
    assert result["result"] == two_models.report
    assert result["modelUsage"]["large"]["contextWindow"] == CONTEXT
    assert THOUGHT in two_models.prompts[-1]


@pytest.mark.parametrize(("choice", "model"), [("opus", "large"), ("sonnet", "large"), ("haiku", "small")])
def test_its_own_names_reach_the_models_through_their_globs(two_models, choice, model):
    two_models.read_with("Read", file_path=str(two_models.folder / "note.txt"))
    assert claude(two_models, f"--model {choice}")["result"] == two_models.report
    assert two_models.models_used == {model}


def test_with_the_recipe_it_compacts_before_the_context_is_full(desk):
    desk.read_until_summarised(reading(desk))
    assert claude(desk)["result"] == desk.report
    assert not desk.overflows


@pytest.mark.parametrize("overflow", ["refuse", "fail", "cut"])
def test_it_compacts_when_the_context_is_full_and_goes_on(desk, overflow):
    desk.read_until_summarised(reading(desk), overflow)
    assert claude(desk, edit=without_the_model_s_name_and_size)["result"] == desk.report
    assert desk.overflows
    assert SUMMARY in desk.prompts[-1]
