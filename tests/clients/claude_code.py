"""Runs Claude Code with the recipe from the docs."""

import json

from tests.clients.desk import node_modules


def claude(desk, flags="", edit=str):
    """Run the recipe, and return the result that Claude Code prints as JSON."""
    output = desk.run_recipe(
        "claude -p",
        node_modules() / "@anthropic-ai" / "claude-code-linux-x64" / "claude",
        edit=lambda recipe: edit(recipe).replace("claude -p", f"claude --output-format json {flags} -p"),
        DISABLE_AUTOUPDATER="1",
        DISABLE_TELEMETRY="1",
    )
    return json.loads(output)
