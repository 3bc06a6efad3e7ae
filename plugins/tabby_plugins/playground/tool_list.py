"""Reads the list of tools that a user has typed or pasted, and gives each of its mistakes a place in the text."""

import json
from typing import Any, NamedTuple

from msgspec import Struct

from tabby_core.api import ApiError, Fault, JsonObject, Services, Tool, read_field, run_in_worker
from tabby_plugins.playground.json_places import Problem, beyond_json, offset_of, syntax_error

Path = tuple[str | int, ...]

_KNOWN_KEYS = {"type", "name", "description", "parameters", "input_schema", "strict", "cache_control"}
_MOST_PROBLEMS = 20  # finding the place of each takes another pass over the text


class PastedTool(Struct):
    """A tool in the shape of any of the chat protocols, because users paste tools from their own requests."""

    function: "PastedTool | None" = None
    name: str = ""
    description: str | None = None
    parameters: JsonObject | None = None
    input_schema: JsonObject | None = None
    strict: bool | None = None

    def tool(self) -> Tool:
        own = self.function or self
        return Tool(own.name, own.description or "", own.parameters or own.input_schema, bool(own.strict))


class ToolList(Struct):
    """The answer of `POST /playground/tools`."""

    problems: list[Problem]
    names: list[str] = []
    # The tools in OpenAI's shape. They stay text, because JavaScript would reorder their keys and round their numbers.
    json: str = "[]"


async def read_tool_list(text: str, services: Services) -> ToolList:
    """Check a text that holds a list of tools, one tool, or a whole request that has `tools`."""
    if text.startswith("\ufeff"):
        text = " " + text[1:]  # a space in place of the byte order mark keeps the offsets
    if not text.strip():
        return ToolList([])
    try:
        entries = await run_in_worker(_Entries, text)
    except json.JSONDecodeError as error:
        return ToolList([syntax_error(error)])
    except RecursionError:
        return ToolList([Problem("The JSON nests too deeply.", 0)])
    except ValueError:  # Python's decoder accepts the text, but it has a value such as NaN
        return ToolList([await run_in_worker(beyond_json, text)])
    return await run_in_worker(entries.report, await services.check_tools(entries.tools))


class _Mistake(NamedTuple):
    path: Path
    message: str
    is_fatal: bool = True


class _Entries:
    """The tools in one JSON text, with the paths at which they stand. Make it on a worker, as that may take a while."""

    def __init__(self, text: str) -> None:
        self.tools: list[Tool] = []
        self._text = text
        self._places: list[dict[str | int, Path]] = []  # for each tool, the paths of its name and its parameters
        self._mistakes: list[_Mistake] = []
        value = json.loads(text)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()  # raises for NaN or a lone surrogate
        for path, entry in _entries_in(value):
            self._add(path, entry)

    def report(self, faults: list[Fault]) -> ToolList:
        """Return the tools and the placed mistakes. `faults` are those that the core found in `self.tools`."""
        mistakes = list(self._mistakes)
        for fault in faults:
            tool_index, key, *inner_path = fault.path
            key_path = self._places[int(tool_index)][key]
            is_refused = fault.kind == "tool"  # only this kind makes the server refuse a request
            mistakes.append(_Mistake((*key_path, *inner_path), fault.message, is_fatal=is_refused))
        mistakes.sort(key=lambda mistake: not mistake.is_fatal)  # the fatal ones must not be left out
        problems = []
        for path, message, is_fatal in mistakes[:_MOST_PROBLEMS]:
            full_message = f"{_spelled(path)}: {message}" if path else message
            problems.append(Problem(full_message, offset_of(self._text, path), is_fatal))
        problems.sort(key=lambda problem: problem.offset)
        declared = json.dumps(list(map(_declaration, self.tools)), ensure_ascii=False)
        return ToolList(problems, [tool.name for tool in self.tools], declared)

    def _add(self, path: Path, entry: Any) -> None:
        """Add the tool at this path and note its mistakes. One of the wrong shape or without a name is left out."""
        try:
            tool = read_field(entry, PastedTool).tool()
        except ApiError as refusal:
            # The message is "param: reason", and the param is a dotted path within the entry.
            keys = refusal.param.split(".") if refusal.param else []
            _, _, reason = refusal.message.partition(": ")
            self._mistakes.append(_Mistake((*path, *keys), f"{reason}."))
            return
        if entry.get("function"):  # OpenAI's chat API nests the declaration under this key
            for key in entry.keys() - {"type", "function", "cache_control"}:
                message = 'This key is ignored. It belongs inside "function".'
                self._mistakes.append(_Mistake((*path, key), message, is_fatal=False))
            path = (*path, "function")
            entry = entry["function"]
        if not tool.name:
            self._mistakes.append(_Mistake(path, 'This tool has no "name".'))
            return
        for key in entry.keys() - _KNOWN_KEYS:
            message = 'This key is ignored. A schema belongs in "parameters".'
            self._mistakes.append(_Mistake((*path, key), message, is_fatal=False))
        schema_key = "parameters" if entry.get("parameters") else "input_schema"
        self.tools.append(tool)
        self._places.append({"name": (*path, "name"), "parameters": (*path, schema_key)})


def _entries_in(value: Any) -> list[tuple[Path, Any]]:
    path: Path = ()
    if isinstance(value, dict) and "tools" in value:
        path, value = ("tools",), value["tools"]
    if isinstance(value, list):
        return [((*path, index), entry) for index, entry in enumerate(value)]
    return [(path, value)]


def _spelled(path: Path) -> str:
    """Spell a path as JavaScript would, such as `[0].parameters`."""
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")


def _declaration(tool: Tool) -> JsonObject:
    fields = {"name": tool.name, "description": tool.description, "parameters": tool.parameters, "strict": tool.strict}
    return {"type": "function", "function": {key: value for key, value in fields.items() if value}}
