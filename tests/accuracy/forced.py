"""Forces a call to each tool of eight real MCP servers, and counts how the requests end.

nox -s forced -- http://127.0.0.1:5000/v1 --api-key KEY

It fails if a call is invalid, or if 5% of the requests or more end without one. `jsonschema` judges the calls.
"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

import httpx
from jsonschema import Draft202012Validator

from tests.clients.tool_lists import MCP_SERVERS, mcp_tools
from tests.support.client import named

MOST_FAILURES = 0.05


def outcome_of(client, tool, options):
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    body = {
        "model": options.model,
        "messages": [{"role": "user", "content": f"Use {tool.name} once. Make up realistic values for it."}],
        "tools": [{"type": "function", "function": function}],
        "tool_choice": named(tool.name),
        "temperature": options.temperature,
        "seed": options.seed,
        "max_tokens": options.max_tokens,
    }
    response = client.post("chat/completions", json=body)
    if response.status_code != 200:
        return "error", response.json()["error"]["message"]
    choice = response.json()["choices"][0]
    if choice["finish_reason"] == "length":
        return "out of tokens", ""
    (call,) = choice["message"]["tool_calls"]
    arguments = call["function"]["arguments"]
    if call["function"]["name"] != tool.name or not Draft202012Validator(tool.parameters).is_valid(
        json.loads(arguments)
    ):
        return "invalid", arguments
    return f"valid at try {choice.get('call_retries', {'tries': 1})['tries']}", arguments


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url", help="the server's address, with /v1")
    parser.add_argument("--model", default="")
    parser.add_argument("--api-key", default="none")
    parser.add_argument("--temperature", type=float, default=0.7)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--max-tokens", type=int, default=1500)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        tools = [tool for program in MCP_SERVERS for tool in mcp_tools(program, Path(home))]
    counts, headers = Counter(), {"authorization": f"Bearer {options.api_key}"}
    with httpx.Client(base_url=options.url, headers=headers, timeout=3600) as client:
        for number, tool in enumerate(tools, 1):
            outcome, detail = outcome_of(client, tool, options)
            counts[outcome] += 1
            print(f"{number}/{len(tools)} {tool.name}: {outcome} {detail!r:.300}", file=sys.stderr)
    for outcome, count in sorted(counts.items()):
        print(f"{outcome:<16} {count:>4} of {len(tools)}")
    sys.exit(counts["invalid"] > 0 or counts["error"] + counts["out of tokens"] >= MOST_FAILURES * len(tools))


if __name__ == "__main__":
    main()
