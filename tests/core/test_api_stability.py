"""Code that was written against a release keeps working.

To record additions: python -m tests.core.test_api_stability
"""

import ast
import json
import sys
from importlib import resources
from pathlib import Path

import pytest

from tests.support.api_surface import surface

SNAPSHOT = Path(__file__).with_name("api_snapshot.json")


def options(type_text):
    """The members of a union."""

    def members(node):
        return members(node.left) | members(node.right) if isinstance(node, ast.BinOp) else {ast.unparse(node)}

    return members(ast.parse(type_text, mode="eval").body) if type_text else set()


def parameter_faults(before, after):
    positions = {name: index for index, (name, *_) in enumerate(after)}
    for index, (name, type_, *default) in enumerate(before):
        if name not in positions or (positions[name] != index and not name.startswith("*")):
            yield f"{name} is gone or has moved"
            continue
        _, new_type, *new_default = after[positions[name]]
        if not options(type_) <= options(new_type):
            yield f"{name} took {type_}, and takes {new_type}"
        if default and new_default != default:
            yield f"{name} had the default {default}, and has {new_default}"
    known = {name for name, *_ in before}
    yield from (f"{name} is new and required" for name, _, *default in after if name not in known and not default)


def entry_faults(old, new):
    """Why code that was written for `old` would fail with `new`. A union may grow, unless it is a result."""
    yield from parameter_faults(old.get("parameters", []), new.get("parameters", []))
    if not options(old.get("type")) <= options(new.get("type")):
        yield f"its type was {old['type']}, and is {new.get('type')}"
    for key in ("returns", "async", "value"):
        if key in old and old[key] != new.get(key):
            yield f"'{key}' was {old[key]}, and is {new.get(key)}"
    yield from (f"{member} is newly abstract" for member in new.get("abstract", ()) if member not in old["abstract"])


def faults(recorded, current):
    return [
        f"{name}: {fault}"
        for name, old in recorded.items()
        for fault in (entry_faults(old, current[name]) if name in current else ["it is gone"])
        # pluggy passes a hook only the arguments that its implementation names.
        if not (name.startswith("Hooks.") and fault.endswith("is new and required"))
    ]


def test_nothing_public_has_gone_or_changed():
    assert faults(json.loads(SNAPSHOT.read_text()), surface()) == []


def test_the_snapshot_has_the_documented_names_and_no_others():
    assert surface().keys() == json.loads(SNAPSHOT.read_text()).keys()


def test_the_snapshot_covers_the_step_loop_and_the_test_kits():
    recorded = json.loads(SNAPSHOT.read_text())
    assert recorded["stepping.engine.SteppingEngine.submit"]["async"] is True
    assert ["*chunk_size", "int", "4"] in recorded["testing.ScriptedBackend"]["parameters"]


A, B, K = ["a", "int"], ["b", "str | None", "None"], ["*k", "bool", "False"]
FUNCTION = {"parameters": [A, B, K], "returns": "int", "async": False}


@pytest.mark.parametrize(
    ("change", "is_fault"),
    [
        ({"parameters": [A, B, ["c", "int", "0"], ["*l", "int", "0"], K]}, False),
        ({"parameters": [["a", "int | str", "0"], B, K]}, False),
        ({"parameters": [B, K]}, True),
        ({"parameters": [A, ["c", "int", "0"], B, K]}, True),
        ({"parameters": [A, ["b", "str | None"], K]}, True),
        ({"parameters": [A, B]}, True),
        ({"parameters": [A, B, K, ["*l", "int"]]}, True),
        ({"parameters": [["a", "str"], B, K]}, True),
        ({"parameters": [A, ["b", "None", "None"], K]}, True),
        ({"parameters": [A, B, ["*k", "bool", "True"]]}, True),
        ({"returns": "int | None"}, True),
        ({"async": True}, True),
    ],
)
def test_only_additions_pass(change, is_fault):
    assert bool(faults({"f": FUNCTION}, {"f": FUNCTION | change})) == is_fault


def test_the_api_is_marked_as_typed():
    assert resources.files("tabby_core").joinpath("py.typed").is_file()


if __name__ == "__main__":
    if found := SNAPSHOT.exists() and faults(json.loads(SNAPSHOT.read_text()), surface()):
        sys.exit("\n".join(["Only additions can be recorded:", *found]))
    lines = (f"{json.dumps(name)}: {json.dumps(entry, ensure_ascii=False)}" for name, entry in surface().items())
    SNAPSHOT.write_text("{\n" + ",\n".join(lines) + "\n}\n")
