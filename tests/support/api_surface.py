"""Describes the public API as JSON data, so that two releases can be compared.

The public names are those of `tabby_core.api`, and any other that the docs or the scaffolds show. Each gets one entry,
which may have these keys:

- `parameters`: for each, its name, its type and, if it has one, its default. A `*` marks a keyword-only parameter.
- `returns` and `async`: a function's result type, and whether it must be awaited.
- `type` and `value`: those of an attribute or a constant.
- `abstract`: the members that a subclass must write.
"""

import dataclasses
import inspect
import pkgutil
import re
import types
import typing

import msgspec

from tabby_core import api
from tabby_core.api.hooks import Hooks
from tests.support.files import ROOT

_MODULE_PREFIX = re.compile(r"\b(?:[a-z_]\w*\.)+(?=[A-Za-z_])")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_PLAIN_VALUES = (str, bytes, int, float, tuple, list, dict, frozenset, type(None), msgspec.Struct)


_IMPORT = re.compile(r"^ *from (tabby_(?:core|formats|backends|plugins)[\w.]*) import (\([^)]*|.*)", re.MULTILINE)
_DOTTED_NAME = re.compile(r"`(tabby_(?:core|formats|backends|plugins)\.[\w.]+)")


def documented_names():
    """The dotted names that the user docs and the scaffolds import or mention."""
    scaffolds = ROOT.glob("core/tabby_core/cli/new_plugin/scaffolds/**/*.jinja")
    text = "\n".join(file.read_text() for file in (ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *scaffolds))
    imports = (line for line in _IMPORT.findall(text) if "{" not in line[1])  # a scaffold fills those in from the API
    imported = (f"{module}.{name}" for module, names in imports for name in re.findall(r"\w+", names.partition("#")[0]))
    return sorted({*imported, *_DOTTED_NAME.findall(text)})


def surface():
    named = {name: getattr(api, name) for name in api.__all__} | {"Hooks": Hooks}
    for name in documented_names():
        value = pkgutil.resolve_name(name)
        if not inspect.ismodule(value) and not name.startswith("tabby_core.api."):
            # A bundled format must keep its name, but its description may be corrected.
            named[name.removeprefix("tabby_core.")] = value if name.startswith("tabby_core.") else object()
    return {name: entry for public, value in named.items() for name, entry in _entries(public, value)}


def _entries(name, value):
    if inspect.isfunction(value):
        yield name, _function(value)
    elif typing.get_origin(value):
        yield name, {"type": type_text(value)}
    elif inspect.isclass(value) and value.__module__.startswith("tabby_core"):
        yield from _class_entries(name, value)
    else:
        yield name, _constant(value)


def _class_entries(name, class_):
    has_constructor = hasattr(class_, "__struct_fields__") or (
        inspect.isfunction(class_.__init__) and not getattr(class_, "_is_protocol", False)
    )
    parameters = _parameters(class_) if has_constructor else []
    yield name, {"parameters": parameters, "abstract": sorted(getattr(class_, "__abstractmethods__", ()))}
    bases = [base for base in reversed(class_.__mro__) if base.__module__.startswith("tabby_core")]
    annotations = {key: type_ for base in bases for key, type_ in inspect.get_annotations(base).items()}
    for member in sorted({*annotations, *(key for base in bases for key in vars(base))}):
        if not member.startswith("_") and not member.startswith(("test_", "pytestmark")):
            yield f"{name}.{member}", _member(getattr(class_, member, inspect.Parameter.empty), annotations.get(member))


def _member(value, annotation):
    if inspect.isfunction(value) or inspect.ismethod(value):
        return _function(value)
    if isinstance(value, property):
        return {"returns": type_text(inspect.signature(value.fget).return_annotation)}
    return ({"type": type_text(annotation)} if annotation else {}) | _constant(value)


def _constant(value):
    is_instance_of_dataclass = dataclasses.is_dataclass(value) and not inspect.isclass(value)
    return {"value": value_text(value)} if isinstance(value, _PLAIN_VALUES) or is_instance_of_dataclass else {}


def _function(function):
    return {
        "parameters": _parameters(function),
        "returns": type_text(inspect.signature(function).return_annotation),
        "async": inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function),
    }


def _parameters(function):
    described = []
    for parameter in inspect.signature(function).parameters.values():
        name = "*" * (parameter.kind is parameter.KEYWORD_ONLY) + parameter.name
        default = () if parameter.kind is parameter.VAR_POSITIONAL else parameter.default
        defaults = [] if default is parameter.empty else [value_text(default)]
        described.append([name, type_text(parameter.annotation), *defaults])
    return described


def value_text(value):
    """A struct shows only what differs from its defaults, so that a new field does not change the text."""
    if isinstance(value, msgspec.Struct) or dataclasses.is_dataclass(value):
        defaults = {name: given.default for name, given in inspect.signature(type(value)).parameters.items()}
        changed = (name for name, default in defaults.items() if getattr(value, name) != default)
        return f"{type(value).__name__}({', '.join(f'{name}={getattr(value, name)!r}' for name in changed)})"
    if isinstance(value, frozenset):
        return repr(sorted(value))
    return _ADDRESS.sub("", repr(value))


def type_text(type_):
    """A type without module names, spelled alike on every Python. A `Literal` becomes a union of its values."""
    origin, arguments = typing.get_origin(type_), typing.get_args(type_)
    if type_ is inspect.Parameter.empty:
        return ""
    if type_ is ...:
        return "..."
    if isinstance(type_, typing.ForwardRef):
        return type_.__forward_arg__
    if isinstance(type_, str):
        return type_
    if isinstance(type_, list):
        return f"[{', '.join(map(type_text, type_))}]"
    if origin is typing.Literal:
        return " | ".join(map(repr, arguments))
    if origin in (typing.Union, types.UnionType):
        return " | ".join(map(type_text, arguments))
    if origin is typing.Annotated:
        return f"Annotated[{type_text(arguments[0])}, {_MODULE_PREFIX.sub('', repr(arguments[1]))}]"
    if getattr(origin, "__name__", "") == "ndarray":  # each version of numpy spells an array's shape in its own way
        return f"NDArray[{type_text(*typing.get_args(arguments[1]))}]"
    if origin:
        return f"{type_text(origin)}[{', '.join(map(type_text, arguments))}]"
    return "None" if type_ is type(None) else getattr(type_, "__name__", None) or repr(type_)
