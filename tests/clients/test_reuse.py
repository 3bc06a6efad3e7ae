"""The prompts of real agents only grow from turn to turn, and a second conversation has the first one's preamble."""

from itertools import pairwise

import pytest

from tabby_core.runtime.prefixes import common_prefix
from tests.clients.claude_code import claude
from tests.clients.codex import codex
from tests.clients.conftest import open_desk
from tests.clients.desk import FAMILIES, TASK
from tests.clients.opencode import opencode
from tests.support.files import needs_shared

pytestmark = [pytest.mark.clients, needs_shared]

# Each agent's runner, its tool that reads a file, and that tool's arguments for a path.
AGENTS = {
    "claude": (claude, "Read", lambda path: {"file_path": path}),
    "codex": (codex, "exec_command", lambda path: {"cmd": f"cat {path}"}),
    "opencode": (opencode, "read", lambda path: {"filePath": path}),
}


def converse(desk, agent):
    """Have the agent read three files. Return the prompts, without the agent's side requests."""
    run, tool, arguments = AGENTS[agent]
    turns = []

    def script(job):
        if not any(spelling in job.prompt for spelling in (f'"{tool}"', f">{tool}<", f"type {tool} =")):
            return desk.saying("A note.")
        file = desk.folder / f"chapter-{len(turns)}.txt"
        reply = desk.calling(tool, **arguments(str(file))) if len(turns) < 3 else desk.saying("Done.")
        turns.append(job.prompt)
        return reply

    desk.backend.script = script
    run(desk)
    return turns


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("agent", AGENTS)
def test_each_turn_and_a_second_conversation_reuse_all_that_they_can(tmp_path, agent, family):
    with open_desk(tmp_path, family, real_template=True) as desk:
        for number in range(3):
            (desk.folder / f"chapter-{number}.txt").write_text(f"Chapter {number}.\n")
        first = converse(desk, agent)
        (desk.folder / "new.txt").write_text("A file that the first conversation made.\n")
        second = converse(desk, agent)
    assert len(first) == len(second) == 4
    for prompt, following in pairwise(first):
        assert following.startswith(prompt), prompt[common_prefix(prompt, following) :][:200]
    opening, other = first[0], second[0]
    assert opening[: opening.rindex(TASK)] == other[: other.rindex(TASK)]
