"""Runs an agent in this terminal, or writes the shell commands that would."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from types import FrameType
from urllib.parse import urlsplit

from tabby_core.api import SetupError
from tabby_core.cli.launch.agents import Agent, Target
from tabby_core.cli.welcome import key_reader

_NO_KEY = "none"  # for a server without keys, since an agent with none would ask the user to log in


def run_agent(agent: Agent, target: Target, key: str | None, arguments: Sequence[str]) -> int:
    """Run the agent with the settings for this server, and return its exit status as a shell would give it."""
    setup = agent.setup(target)
    variables = setup.variables | _proxy_bypass(target) | {agent.key_variable: key or _NO_KEY}
    command = [shutil.which(agent.program) or agent.program, *setup.arguments]
    with ExitStack() as stack:
        if agent.settings_option:
            folder = stack.enter_context(tempfile.TemporaryDirectory())  # only its owner can enter
            file = Path(folder, "settings.json")
            file.write_text(json.dumps({"env": variables}))
            command += [agent.settings_option, str(file)]
        status = _wait_for([*command, *arguments], os.environ | variables)
    return status if status >= 0 else 128 - status  # -N means that signal N ended it


def as_script(agent: Agent, target: Target, keys_file: Path | None, arguments: Sequence[str]) -> str:
    """Return the settings for a POSIX shell. They read the key from its file, so that no history or log has it."""
    setup = agent.setup(target)
    key = _NO_KEY
    if keys_file:  # a file that the server has yet to make will have this plain form
        plain = f"sed -n 's/^api_key: //p' {shlex.quote(str(keys_file))}"
        key = f'"$({key_reader(keys_file) or plain})"'
    quoted = {name: shlex.quote(value) for name, value in (setup.variables | _proxy_bypass(target)).items()}
    quoted[agent.key_variable] = key
    lines = [f"export {name}={value}" for name, value in quoted.items()]
    return "\n".join([*lines, shlex.join([agent.program, *setup.arguments, *arguments])])


def _proxy_bypass(target: Target) -> dict[str, str]:
    """Return the variables that keep the agent from sending its key and prompts through the user's proxy."""
    if not any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in os.environ):
        return {}
    hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    hosts = hosts if hosts == "*" else ",".join(filter(None, (hosts, urlsplit(target.url).hostname)))
    return dict.fromkeys(("NO_PROXY", "no_proxy"), hosts)


def _wait_for(command: Sequence[str], environment: dict[str, str]) -> int:
    """Run a program to its end. The terminal sends it Ctrl-C by itself, and a signal to end is passed on to it."""
    try:
        process = subprocess.Popen(command, env=environment)
    except OSError as error:
        raise SetupError(f"cannot run {command[0]}: {error.strerror}") from None

    def on_signal(number: int, _frame: FrameType | None) -> None:
        if number != signal.SIGINT:
            process.send_signal(number)

    numbers = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]
    former = {number: signal.signal(number, on_signal) for number in numbers}
    try:
        return process.wait()
    finally:
        for number, handler in former.items():
            signal.signal(number, handler)
