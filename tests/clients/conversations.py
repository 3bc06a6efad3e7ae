"""Leads each real agent through a conversation of several turns."""

from tests.clients.claude_code import claude
from tests.clients.codex import codex
from tests.clients.opencode import opencode

# Each agent's runner, its tool that reads a file, and that tool's arguments for a path.
AGENTS = {
    "claude": (claude, "Read", lambda path: {"file_path": path}),
    "codex": (codex, "exec_command", lambda path: {"cmd": f"cat {path}"}),
    "opencode": (opencode, "read", lambda path: {"filePath": path}),
}


def converse(desk, agent, files):
    """Have the agent read these files. Return the prompts, without the agent's side requests."""
    run, tool, arguments = AGENTS[agent]
    turns = []

    def script(job):
        if not any(spelling in job.prompt for spelling in (f'"{tool}"', f">{tool}<", f"type {tool} =")):
            return desk.saying("A note.")
        unread = files[len(turns) :]
        turns.append(job.prompt)
        return desk.calling(tool, **arguments(str(unread[0]))) if unread else desk.saying("Done.")

    desk.backend.script = script
    run(desk)
    return turns
