"""Writes a plugin's package from the files in `scaffolds`."""

import re
from importlib import metadata
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from tabby_core.api import Call, JsonObject, Name, Object, SetupError, ToolFormat
from tabby_core.cli.new_plugin.from_model import EXAMPLE, Proposal
from tabby_core.cli.new_plugin.source import Source, string_literal
from tabby_core.prompt.probe import NAME
from tabby_core.syntax.writer import WrittenCall, write_calls

KINDS = {  # each with its name in the package's description
    "format": "tool format",
    "backend": "backend",
    "runner": "backend",
    "reasoning": "reasoning extractor",
    "search": "search provider",
    "route": "route",
}

_NAME = re.compile("[A-Za-z0-9]+([._-][A-Za-z0-9]+)*")
_EXAMPLE_TOOL = "get_tide"


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise SetupError(f"{name!r} cannot name a plugin: use letters and digits, with _, - or . between them")


def write_package(kind: str, name: str, proposal: Proposal | None) -> Path:
    """Write the package into a new folder, and return that. Without a proposal, a format is a placeholder."""
    folder = Path(f"tabby-{kind}-{name}")
    files = _files(kind, name, folder.name, proposal)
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


def _files(kind: str, name: str, distribution: str, proposal: Proposal | None) -> dict[str, str]:
    """Return the text of each file of the package, by its path."""
    module = re.sub("[.-]", "_", distribution).lower()
    variables: JsonObject = {"kind": kind, "name": name, "distribution": distribution, "module": module}
    variables |= {"title": KINDS[kind], "core_version": metadata.version("tabby-core")}
    if kind == "format":
        shown = proposal or _placeholder(name)
        variables |= {"source": Source(shown.format), "example": shown.example.replace(NAME, _EXAMPLE_TOOL)}
        variables |= {"replaces": shown.replaces, "is_placeholder": proposal is None}
    templates = {
        "pyproject.toml": "common/pyproject.toml",
        ".gitignore": "common/gitignore",
        "README.md": f"{kind}/README.md",
        f"{module}/__init__.py": f"{kind}/plugin.py",
        f"tests/test_{module}.py": f"{kind}/test.py",
    }
    if kind == "runner":
        templates[f"{module}/runner.py"] = "runner/runner.py"
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "scaffolds"),
        undefined=StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
    )
    environment.filters["literal"] = string_literal
    return {path: environment.get_template(f"{file}.jinja").render(variables) for path, file in templates.items()}


def _placeholder(name: str) -> Proposal:
    """Return a placeholder format. Its markers contain its name, so that it is detected for no existing model."""
    call = Call(f"<{name}:call>", Name(), f"<{name}:arguments>", Object(), f"</{name}:call>")
    format_ = ToolFormat(name, call=call, separator="\n", lead="\n", reasoning=("<think>", "</think>"))
    return Proposal(format_, write_calls(format_, [WrittenCall(NAME, EXAMPLE)]))
