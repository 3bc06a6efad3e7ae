"""Asks real MCP servers for their tools. `nox -s clients` installs them from npm."""

import json
import os
import subprocess

from tabby_core.api import Tool
from tests.clients.desk import node_modules

# Each program, with its arguments. None is asked to run a tool.
MCP_SERVERS = {
    "mcp-server-filesystem": ["."],
    "mcp-server-memory": [],
    "mcp-server-everything": [],
    "mcp-server-sequential-thinking": [],
    "mcp-server-github": [],
    "notion-mcp-server": [],
    "playwright-mcp": ["--caps=vision,pdf,devtools,storage,network,testing"],
    "mcp-server-kubernetes": [],
}
_CLIENT = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "tests", "version": "1"}}
_REQUESTS = (
    {"id": 1, "method": "initialize", "params": _CLIENT},
    {"method": "notifications/initialized"},
    {"id": 2, "method": "tools/list"},
)


def mcp_tools(program, home):
    command = [node_modules() / ".bin" / program, *MCP_SERVERS[program]]
    environment = {"PATH": os.environ["PATH"], "HOME": str(home)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=home, env=environment, text=True, **pipes) as server:
        try:
            server.stdin.writelines(json.dumps({"jsonrpc": "2.0"} | request) + "\n" for request in _REQUESTS)
            server.stdin.flush()
            replies = (json.loads(line) for line in server.stdout if line.startswith("{"))
            listed = next(reply["result"]["tools"] for reply in replies if reply.get("id") == 2)
        finally:
            server.kill()
    return [Tool(tool["name"], tool.get("description", ""), tool["inputSchema"]) for tool in listed]
