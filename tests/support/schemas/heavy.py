"""Wide, deep and long schemas, patterns and grammars, each made for a size."""

from tests.support.client import function_tool


def _object(properties, required=()):
    return {"type": "object", "properties": properties, "required": list(required)}


def _chain_of_references(size):
    count = min(size, 20_000)
    links = {f"d{n}": _object({"next": {"$ref": f"#/$defs/d{n + 1}"}}) for n in range(count)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{count}": {"type": "null"}}}


def _doubling(name, size):
    depth = min(size, 60)
    rules = "".join(f"{name}{n}: {name}{n + 1} {name}{n + 1}\n" for n in range(depth))
    return f'start: /[xy]/ {name}0\n{rules}{name}{depth}: "a"'


def _chain_of_rules(size):
    count = min(size, 20_000)  # 5,000 rules run into the limit on time, and this many into that on length
    return "root ::= r0\n" + "".join(f'r{n} ::= "a" r{n + 1}\n' for n in range(count)) + f'r{count} ::= "b"'


def _names(size):
    return [f"p{n}" for n in range(min(size, 60_000))]


# A dict is a schema, a tuple holds a pattern, and a string is a grammar.
HEAVY = {
    "many properties": lambda size: _object({name: {"type": "string"} for name in _names(size)}),
    "many required": lambda size: _object({name: {"type": "boolean"} for name in _names(size)}, _names(size)),
    "many members": lambda size: _object({"a": {"enum": _names(size)}}, "a"),
    "many options": lambda size: _object({"a": {"oneOf": [_object({name: {}}, [name]) for name in _names(size)]}}),
    "chain of references": _chain_of_references,
    "long constant": lambda size: _object({"a": {"const": "x" * size}}, "a"),
    "long minimum": lambda size: _object({"a": {"type": "string", "minLength": size, "pattern": "^a*$"}}, "a"),
    "long maximum": lambda size: _object({"a": {"type": "string", "maxLength": size**2}}, "a"),
    "many items": lambda size: _object({"a": {"type": "array", "items": {"const": 1}, "minItems": size}}, "a"),
    "counted pattern": lambda size: (f"[xy]a{{{size}}}",),
    "nested counts": lambda size: (f"[xy]((a{{{size}}}){{{size}}}){{{size}}}",),
    "long pattern": lambda size: ("a?" * size,),
    "deep pattern": lambda size: ("(a" * size + ")" * size,),
    "many alternatives": lambda size: ("|".join(_names(size)),),
    "doubling rules": lambda size: _doubling("r", size),
    "doubling terminals": lambda size: _doubling("R", size),
    "counted terminal": lambda size: f'%llguidance {{"no_forcing": false}}\nstart: /[xy]a{{{size}}}/',
    "chain of rules": _chain_of_rules,
    "deep grammar": lambda size: "root ::= " + "(" * size + '"a"' + ")" * size,
}


def placements(heavy):
    """Return the fields of each request that could carry this."""
    if isinstance(heavy, str):
        return [{"grammar_string": heavy}]
    schema = heavy if isinstance(heavy, dict) else _object({"a": {"type": "string", "pattern": f"^{heavy[0]}$"}}, "a")
    tool = function_tool("f", {})
    tool["function"]["parameters"] = schema
    fields = [{"json_schema": schema}, {"tools": [tool], "tool_choice": "required"}]
    return fields if isinstance(heavy, dict) else [{"regex_pattern": heavy[0]}, *fields]
