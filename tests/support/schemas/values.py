"""Draws values for a JSON Schema, and spoils them. `jsonschema` is the only judge of what is valid."""

import copy

import jsonschema
from rstr.xeger import Xeger

STRINGS = (
    *("a", "two words", "src/main.py", "https://example.org/a?b=c&d", "é🌊", "it's", 'say "hi"', "C:\\temp", ""),
    *("one\ntwo < three", "[draft] x", "{name}", "(1, 2", "-rf", "3 apples", "true story", " padded ", "<b>bold</b>"),
)
FREE_KEYS = ("name", "X-Api-Key", "og:image", "two words", "a.b/c", "größe", "it's", "f(x)", "a=b", "list[0]")
NUMBERS = (0, 1, -1, 7, 42, 1000, 2**40, 0.5, -2.25, 3e-05, 1.5e21, 6.6e-134)
FORMATTED = {
    "date": ("2026-02-28", "2024-02-29"),
    "time": ("08:30:00Z", "23:59:59.5+05:30"),
    "date-time": ("2026-12-27T10:00:00Z", "1999-01-31T23:59:59.123-08:00"),
    "email": ("ann@example.org", "o'hara+tag@mail.example.co.uk"),
    "uuid": ("123e4567-e89b-12d3-a456-426614174000",),
    "ipv4": ("192.0.2.1",),
}
WRONG_VALUES = (None, True, -3, 10**12, 0.5, "wrong", "", [], [None], {}, "x" * 300)
TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")


class ValueDrawer:
    """Its values have only keys that the schema declares, or free keys where it declares none or invites more."""

    def __init__(self, root, random):
        self.root, self.random = root, random
        self.validator = jsonschema.validators.validator_for(root, jsonschema.Draft202012Validator)(root)

    def valid_values(self, count):
        drawn = (self._draw(self.root, 0) for _ in range(count))
        return [value for value in drawn if isinstance(value, dict) and self.validator.is_valid(value)]

    def spoiled(self, value):
        """Return a copy in which one part is missing or replaced. It is not always invalid."""
        value = copy.deepcopy(value)
        if places := list(_places(value)):
            container, key = self.random.choice(places)
            if self.random.random() < 0.3:
                del container[key]
            else:
                container[key] = self.random.choice(WRONG_VALUES)
        return value

    def _draw(self, schema, depth):
        """Each part is drawn until it fits the option that was chosen for it."""
        for _ in range(8):
            chosen = self._choose_options(schema)
            value = self._of_one_type(chosen, depth)
            if self.validator.evolve(schema=chosen).is_valid(value):
                return value
        return _UNFIT

    def _choose_options(self, schema):
        if not isinstance(schema, dict):
            return {}
        schema = dict(schema)
        parts = list(schema.pop("allOf", ()))
        parts += [self.random.choice(schema.pop(key)) for key in ("anyOf", "oneOf") if key in schema]
        if "$ref" in schema:
            target = self.root
            for step in schema.pop("$ref").split("/")[1:]:
                target = target[int(step) if isinstance(target, list) else step]
            parts.append(target)
        if "if" in schema and self.random.random() < 0.7:
            parts += [schema.pop("if"), schema.pop("then", {})]
            schema.pop("else", None)
        for part in map(self._choose_options, parts):
            merged = {"properties": schema.get("properties", {}) | part.get("properties", {})}
            merged["required"] = [*schema.get("required", ()), *part.get("required", ())]
            schema = schema | part | {key: value for key, value in merged.items() if value}
        return schema

    def _of_one_type(self, schema, depth):
        random = self.random
        if "const" in schema or "enum" in schema:
            return random.choice(schema.get("enum") or [schema.get("const")])
        types = schema.get("type", "object" if "properties" in schema else TYPES if depth < 3 else "string")
        match types if isinstance(types, str) else random.choice(types):
            case "string":
                if "pattern" in schema and random.random() < 0.7:
                    return "".join(filter(str.isprintable, Xeger(random).xeger(schema["pattern"])))
                return random.choice(FORMATTED.get(schema.get("format"), STRINGS))
            case "integer" | "number" as type_:
                bounds = [value for key, value in schema.items() if key.endswith("imum")]
                number = random.choice([*NUMBERS, *(bound + step for bound in bounds for step in (-1, 0, 0, 1))])
                return int(number) if type_ == "integer" else number
            case "array":
                count = schema.get("minItems", 0) + (random.randint(0, 2) if depth < 4 else 0)
                items = [*schema.get("prefixItems", ()), *[schema.get("items", {})] * count][:count]
                return [value for item in items if (value := self._draw(item, depth + 1)) is not _UNFIT]
            case "object":
                return self._object(schema, depth)
            case type_:
                return random.random() < 0.5 if type_ == "boolean" else None

    def _object(self, schema, depth):
        random, declared = self.random, schema.get("properties", {})
        others = schema.get("additionalProperties", not declared and depth > 0)
        keys = [*schema.get("required", ()), *(key for key in declared if depth < 4 and random.random() < 0.6)]
        keys += random.sample(FREE_KEYS, random.randint(0, 2)) if others is not False and depth < 4 else []
        random.shuffle(keys)
        drawn = {key: self._draw(declared.get(key, others), depth + 1) for key in dict.fromkeys(keys)}
        return {key: value for key, value in drawn.items() if value is not _UNFIT}


_UNFIT = object()


def _places(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield value, key
        yield from _places(item)
