"""The paths of routes. A segment may be a parameter: `{id}`, or at the end `{id:path}`, which may hold slashes."""

import re
from collections.abc import Sequence
from difflib import get_close_matches

from tabby_core.api import Route

_PARAMETER = re.compile(r"\{([A-Za-z_]\w*)(?::(str|path))?\}")


def is_valid_path(path: str) -> bool:
    segments = path.split("/")
    names = parameter_names(path)
    has_stray_brace = any(re.search("[{}]", segment) and not _PARAMETER.fullmatch(segment) for segment in segments)
    repeats_a_name = len(set(names)) < len(names)
    has_path_before_end = any(":path}" in segment for segment in segments[:-1])
    return not (has_stray_brace or repeats_a_name or has_path_before_end)


def parameter_names(path: str) -> list[str]:
    return [name for name, _ in _PARAMETER.findall(path)]


def path_pattern(path: str) -> str:
    """Return the path as Litestar spells it, with numbers for names. Two paths that clash have the same pattern."""
    names = parameter_names(path)

    def numbered(parameter: re.Match[str]) -> str:
        name, type_ = parameter.groups(default="str")
        return f"{{p{names.index(name)}:{type_}}}"

    return _PARAMETER.sub(numbered, path)


def openapi_path(path: str) -> str:
    return _PARAMETER.sub(r"{\1}", path)


def route_suggestion(method: str, path: str, routes: Sequence[Route]) -> str:
    """Return the part of a 404's message that names the nearest route, or nothing if none is near."""
    # Where a path has several methods, that of the request comes last, and so wins.
    in_order = sorted(routes, key=lambda route: route.method == method)
    methods = {openapi_path(route.path): route.method for route in in_order}
    # The usual mistake is a base URL with too much or too little, so paths that end alike come first.
    given = path.lower()
    alike = [known for known in methods if known != "/" and (given.endswith(known) or known.endswith(given))]
    matches = get_close_matches(given, alike, n=1, cutoff=0) or get_close_matches(given, methods, n=1, cutoff=0.7)
    return f"; the nearest is {methods[matches[0]]} {matches[0]}" if matches else ""
