"""Draws a seeded sample from the Berkeley Function Calling Leaderboard (BFCL).

The questions and their answers are the work of the Gorilla team at UC Berkeley, under the Apache 2.0 licence. They are
read from the `bfcl-eval` wheel at run time, and none of them is kept in this repository.
"""

import json
import zipfile
from dataclasses import dataclass
from random import Random

# Each category has an equal share of the sample, drawn from these files.
CATEGORIES = {
    "simple": ["simple_python"],
    "multiple": ["multiple"],
    "parallel": ["parallel"],
    "live": ["live_simple", "live_multiple", "live_parallel", "live_parallel_multiple"],
    "irrelevance": ["irrelevance"],
}

# BFCL names types as Python does.
_JSON_TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}


@dataclass(frozen=True)
class Case:
    """One question. `expected` has, for each call, the tool's name and the acceptable values of each argument."""

    id: str
    category: str
    messages: list
    tools: list
    expected: list


def sample(wheel, count, seed, max_characters=None):
    """The categories take turns, so a smaller sample is the start of a larger one."""
    with zipfile.ZipFile(wheel) as archive:
        pools = [
            [case for name in files for case in _read_cases(archive, name, category)]
            for category, files in CATEGORIES.items()
        ]
    if max_characters:
        pools = [
            [case for case in pool if len(json.dumps([case.messages, case.tools])) <= max_characters] for pool in pools
        ]
    for pool in pools:
        Random(seed).shuffle(pool)
    return [case for row in zip(*pools, strict=False) for case in row][:count]


def _read_cases(archive, name, category):
    def rows(folder):
        return map(json.loads, archive.read(f"bfcl_eval/data/{folder}BFCL_v4_{name}.json").splitlines())

    answers = {} if category == "irrelevance" else {row["id"]: row["ground_truth"] for row in rows("possible_answer/")}
    for row in rows(""):
        expected = [(_tool_name(tool), values) for call in answers.get(row["id"], ()) for tool, values in call.items()]
        yield Case(row["id"], category, row["question"][0], list(map(_as_tool, row["function"])), expected)


def _as_tool(function):
    declared = {
        "name": _tool_name(function["name"]),
        "description": function["description"],
        "parameters": _as_json_schema(function["parameters"]),
    }
    return {"type": "function", "function": declared}


def _tool_name(name):
    """OpenAI's API allows no dot in a name, so BFCL replaces it too."""
    return name.replace(".", "_")


def _as_json_schema(value):
    if not isinstance(value, dict):
        return value
    schema = {key: _as_json_schema(item) for key, item in value.items()}
    if isinstance(schema.get("type"), str):
        schema["type"] = _JSON_TYPES.get(schema["type"], schema["type"])
    return schema
