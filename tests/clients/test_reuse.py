"""The prompts of real agents only grow from turn to turn, and a second conversation has the first one's preamble."""

from itertools import pairwise

import pytest

from tabby_core.runtime.prefixes import common_prefix
from tests.clients.conftest import open_desk
from tests.clients.conversations import AGENTS, converse
from tests.clients.desk import FAMILIES, TASK
from tests.support.files import needs_shared

pytestmark = [pytest.mark.clients, needs_shared]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("agent", AGENTS)
def test_each_turn_and_a_second_conversation_reuse_all_that_they_can(tmp_path, agent, family):
    with open_desk(tmp_path, family, real_template=True) as desk:
        files = [desk.folder / f"chapter-{number}.txt" for number in range(3)]
        for file in files:
            file.write_text(f"This is {file.stem}.\n")
        first = converse(desk, agent, files)
        (desk.folder / "new.txt").write_text("A file that the first conversation made.\n")
        second = converse(desk, agent, files)
    assert len(first) == len(second) == 4
    for prompt, following in pairwise(first):
        assert following.startswith(prompt), prompt[common_prefix(prompt, following) :][:200]
    opening, other = first[0], second[0]
    assert opening[: opening.rindex(TASK)] == other[: other.rindex(TASK)]
