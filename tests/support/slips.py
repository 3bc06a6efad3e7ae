"""Calls as models misspell them, each with the arguments that it means."""

from tabby_core.api import Elements, Parameters
from tabby_core.syntax.writer import WrittenCall, write_calls

# Texts whose quotes a model may forget to escape, and that still have one reading.
WITH_BARE_QUOTES = (
    '# the "main" loop\nrun()\n',
    'print("hi")',
    'print("a", "b", end="")\n',
    'd["a"] = d["b"]',
    '"quoted" and "quoted"',
    '{"debug": true}',
    '{"a": "b", "c": {"d": "e"}}\n',
    'x = ["a", "b"]; y = ", ".join(x)',
    '<a href="x">"<b>"</a>',
    'def f():\n    """Doc."""\n    return f("a")\n',
    's = ")" + "}"',
    'a 5" nail',
)


def has_quoted_strings(format_):
    body = format_.call.body
    return not (isinstance(body, Parameters | Elements) or body.values.raw_quote)


def spelled(format_, name, arguments, old, new):
    text = write_calls(format_, [WrittenCall(name, arguments)])
    assert old in text
    return text.replace(old, new, 1)


def with_bare_quotes(format_, name, arguments):
    text = write_calls(format_, [WrittenCall(name, arguments)])
    assert '\\"' in text
    return text.replace('\\"', '"')


def slips(format_, name):
    """Yield calls to a tool with the string `path` and the integer `lines`, as texts with their arguments."""
    body, plain = format_.call.body, {"lines": 731, "path": "a.txt"}
    if has_quoted_strings(format_):
        for path in WITH_BARE_QUOTES:
            for arguments in ({"lines": 1, "path": path}, {"path": path, "lines": 1}):
                yield with_bare_quotes(format_, name, arguments), arguments
        for path in (r"\b\w+ing\b", r"C:\Users\fred", r"\d+\.\d"):
            yield spelled(format_, name, plain, "a.txt", path), plain | {"path": path}
        for path in ("New York", "2027-03-01", "/tmp/a.txt", "07:30"):
            yield spelled(format_, name, plain, '"a.txt"', path), plain | {"path": path}
        yield spelled(format_, name, plain, "731", '"731"'), plain
        yield spelled(format_, name, plain, "731", "3 + 4"), plain | {"lines": "3 + 4"}
    elif isinstance(body, Parameters):
        closer = body.value[1]
        yield spelled(format_, name, plain, "a.txt" + body.frame + closer + body.gap, "a.txt" + body.frame), plain
        yield spelled(format_, name, plain, "731" + body.frame + closer + body.gap, "731" + body.frame), plain
    yield spelled(format_, name, plain, "731", "731.0"), plain
