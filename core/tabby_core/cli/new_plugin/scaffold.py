"""Writes a plugin's package from the files in `scaffolds`."""

import re
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from tabby_core.api import Call, JsonObject, Name, Object, SetupError, ToolFormat
from tabby_core.cli.new_plugin.from_model import EXAMPLE, Proposal
from tabby_core.cli.new_plugin.source import Source, string_literal
from tabby_core.prompt.probe import NAME
from tabby_core.syntax.writer import WrittenCall, write_calls

KINDS = {
    "format": "tool format",
    "backend": "backend",
    "runner": "backend",
    "reasoning": "reasoning extractor",
    "search": "search provider",
    "route": "route",
}

_NAME = re.compile("[A-Za-z0-9]+([._-][A-Za-z0-9]+)*")
_EXAMPLE_TOOL = "get_tide"


class Scaffold:
    """The package of one new plugin. The `new-plugin` command makes it, on the main thread."""

    def __init__(self, kind: str, name: str) -> None:
        if not _NAME.fullmatch(name):
            raise SetupError(f"{name!r} cannot name a plugin: use letters and digits, with _, - or . between them")
        self.kind = kind
        self.name = name
        self.distribution = f"tabby-{kind}-{name}"
        self.module = re.sub("[.-]", "_", self.distribution).lower()

    def write(self, parent: Path, proposal: Proposal | None = None, replaces: Sequence[str] = ()) -> Path:
        """Write the package into a new folder under `parent`, and return that folder.

        `replaces` names the installed formats that also match the model from which the proposal was made.
        """
        folder = parent / self.distribution
        files = self._files(proposal, replaces)
        try:
            folder.mkdir()
            for path, text in files.items():
                (folder / path).parent.mkdir(exist_ok=True)
                (folder / path).write_text(text, encoding="utf-8")
        except FileExistsError:
            raise SetupError(f"{folder} exists already: remove it, or choose another name") from None
        except OSError as error:
            raise SetupError(f"cannot write {folder}: {error}") from None
        return folder

    def _files(self, proposal: Proposal | None, replaces: Sequence[str]) -> dict[str, str]:
        """Return the text of each file of the package, by its path."""
        environment = Environment(
            loader=FileSystemLoader(Path(__file__).parent / "scaffolds"),
            undefined=StrictUndefined,
            keep_trailing_newline=True,
            trim_blocks=True,
        )
        environment.filters["literal"] = string_literal
        variables = vars(self) | {"title": KINDS[self.kind], "core_version": metadata.version("tabby-core")}
        if self.kind == "format":
            variables |= _format_variables(proposal or _placeholder(self.name))
            variables |= {"replaces": replaces, "is_placeholder": proposal is None}
        templates = {
            "pyproject.toml": "common/pyproject.toml",
            ".gitignore": "common/gitignore",
            "README.md": f"{self.kind}/README.md",
            f"{self.module}/__init__.py": f"{self.kind}/plugin.py",
            f"tests/test_{self.module}.py": f"{self.kind}/test.py",
        }
        if self.kind == "runner":  # a backend that supplies only the model's forward pass
            templates[f"{self.module}/runner.py"] = "runner/runner.py"
        return {path: environment.get_template(f"{name}.jinja").render(variables) for path, name in templates.items()}


def _placeholder(name: str) -> Proposal:
    """Return a placeholder format. Its markers contain its name, so that it is detected for no existing model."""
    call = Call(f"<{name}:call>", Name(), f"<{name}:arguments>", Object(), f"</{name}:call>")
    format_ = ToolFormat(name, call=call, separator="\n", lead="\n", reasoning=("<think>", "</think>"))
    return Proposal(format_, write_calls(format_, [WrittenCall(NAME, EXAMPLE)]), [])


def _format_variables(proposal: Proposal) -> JsonObject:
    return {"source": Source(proposal.format), "example": proposal.example.replace(NAME, _EXAMPLE_TOOL)}
