"""A scratch folder with a note in it, and a scripted model that can learn what the note says only from a tool."""

import itertools
import json
import os
import re
import secrets
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from tabby_core.api import ContextOverflowError, Done
from tabby_core.testing import ScriptedBackend
from tests.support.doc_examples import examples_in
from tests.support.files import ROOT

CONTEXT = 65536  # the context length that docs/clients.md gives to the agents
READ_FILE = '''
def read_file(path: str) -> str:
    """Return the text of a file."""
    return open(path).read()
'''  # the tool of the Python programs that use the docs' clients
SUMMARY = "The chapters say nothing of use."
# How Codex, opencode and Claude Code ask for a summary.
SUMMARY_REQUEST = re.compile("CONTEXT CHECKPOINT COMPACTION|context summarization|create a detailed summary")
TASK = "Read note.txt"
THOUGHT = "The answer is in the file."


def _glm(name, arguments):
    pairs = (f"<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n" for key, value in arguments.items())
    return f"<tool_call>{name}\n{''.join(pairs)}</tool_call>"


def _qwen(name, arguments):
    pairs = (f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{''.join(pairs)}</function>\n</tool_call>"


def _harmony(name, arguments):
    return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{json.dumps(arguments)}"


@dataclass(frozen=True)
class Family:
    """How a family's models write."""

    call: Callable[[str, dict], str]
    real_model: str  # its folder among the shared templates
    reasoning: str = ""
    answer_opening: str = ""


FAMILIES = {
    "glm4_5": Family(_glm, "GLM-4.6", f"<think>{THOUGHT}</think>\n"),
    "qwen3_coder": Family(_qwen, "Qwen3-Coder-30B-A3B-Instruct"),
    "harmony": Family(
        _harmony,
        "gpt-oss-20b",
        f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant",
        "<|channel|>final<|message|>",
    ),
}


@dataclass
class Desk:
    url: str
    key: str
    backend: ScriptedBackend
    family: Family
    root: Path
    password: str = field(default_factory=lambda: f"tide-{secrets.token_hex(4)}")
    models_used: set[str] = field(default_factory=set)  # the names of the models that have finished a reply
    overflows: int = 0  # how many prompts `read_until_summarised` has found too long

    def __post_init__(self):
        self.home, self.folder = self.root / "home", self.root / "work"
        self.home.mkdir()
        self.folder.mkdir()
        (self.folder / "note.txt").write_text(self.password + "\n")
        self.backend.jobs.clear()
        self.backend.play()

    @property
    def report(self):
        return f"The note says {self.password}."

    @property
    def prompts(self):
        return [job.prompt for job in self.backend.jobs]

    def calling(self, name, **arguments):
        return self.family.reasoning + self.family.call(name, arguments)

    def saying(self, text):
        return self.family.reasoning + self.family.answer_opening + text

    def read_with(self, name, **arguments):
        """The model makes this call until a prompt shows it the note, and then reports what it saw."""

        def script(job):
            if seen := re.search(r"tide-[0-9a-f]{8}", job.prompt):
                return self.saying(f"The note says {seen[0]}.")
            if len(self.backend.jobs) > 8 or not re.search(rf'"{name}"|>{name}<|type {name} =', job.prompt):
                return self.saying("A note.")  # a title, a summary, or the end of a loop that has failed
            return self.calling(name, **arguments)

        self.backend.script = script

    def read_until_summarised(self, read, overflow="refuse"):
        """The model reads long files until a prompt has a summary of them, and only then reads the note.

        `read` gives the call that reads a file. `overflow` says what the engine does when the context is full: "refuse"
        the prompt, "fail" once the stream has started, or "cut" the reply and refuse the longer prompts that follow.
        """
        chapters = itertools.count()

        def script(job):
            tokens = len(job.prompt) // 4 + 1  # as the scripted engine counts
            if tokens >= CONTEXT:
                self.overflows += 1
                error = ContextOverflowError(tokens, CONTEXT)
                if overflow == "refuse" or (overflow == "cut" and self.overflows > 1):
                    raise error
                return {"fail": [error], "cut": ["I will now", Done("length")]}[overflow]
            if SUMMARY_REQUEST.search(job.prompt):
                return self.saying(SUMMARY)
            if self.password in job.prompt:
                return self.saying(self.report)
            if SUMMARY in job.prompt:
                return read(self.folder / "note.txt")
            if "title generator" in job.prompt or (number := next(chapters)) > 40:
                return self.saying("A note.")  # a title, or the end of a loop that has failed
            chapter = self.folder / f"chapter-{number}.txt"
            chapter.write_text("It was a dark and stormy night, and the rain fell in torrents all over town.\n" * 400)
            return read(chapter)

        self.backend.script = script

    def recipe(self, marker):
        """Return the code block of docs/clients.md that has this text, with this desk's address."""
        return documented(marker).replace("http://127.0.0.1:5000", self.url)

    def run_recipe(self, marker, *programs, edit=str, status=0, **environment):
        """Run a recipe for the shell, with the folders of these programs on PATH. `edit` may change its text first."""
        path = os.pathsep.join([*(str(program.parent) for program in programs), os.environ["PATH"]])
        command = ["bash", "-e", "-c", edit(self.recipe(marker))]
        return self.run(command, status, PATH=path, KEY=self.key, **environment)

    def run(self, command, status=0, **environment):
        """Run an agent in the folder, with an empty home and no variable of ours but PATH."""
        environment = {"PATH": os.environ["PATH"], "HOME": str(self.home)} | environment
        result = subprocess.run(
            command,
            cwd=self.folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=240,
        )
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout + (result.stderr if status else "")


def node_modules():
    return Path(os.environ["TABBY_TEST_NODE_MODULES"])


def documented(marker, page="clients.md"):
    """Return the one code block of a page of the docs that has this text."""
    (text,) = [one.text for one in examples_in((ROOT / "docs" / page).read_text()) if marker in one.text]
    return text
