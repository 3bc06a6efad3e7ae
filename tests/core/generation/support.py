"""Tools, a schema and a scripted engine that the tests of enforcement share."""

from tabby_core.syntax.writer import WrittenCall, write_calls
from tabby_core.testing import ScriptedBackend
from tests.support.client import function_tool
from tests.support.inspection import installed_plugins


class EnforcingBackend(ScriptedBackend):
    """Its engines say what they enforce by their length: 1 is nothing, 2 JSON schemas, 3 also grammars."""

    def load(self, source, facts, settings, progress):
        engine = super().load(source, facts, settings, progress)
        engine.constraints = frozenset(["json_schema", "grammar"][: (settings.max_seq_len or 2) - 1])
        return engine


FORMATS = installed_plugins().formats


COUNT = function_tool("count", {"n": {"enum": [3, 4]}}, ["n"], strict=True)


PLAN = function_tool("plan", {"n": {"type": "integer"}}, ["n"])


VERDICT = {"type": "object", "properties": {"high": {"type": "boolean"}}, "required": ["high"]}


def written(format_name, *calls):
    return write_calls(FORMATS[format_name], [WrittenCall(name, {"n": n}) for name, n in calls])
