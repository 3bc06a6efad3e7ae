"""The paths of routes. A segment may be a parameter: `{id}`, or at the end `{id:path}`, which may hold slashes."""

import re

_PARAMETER = re.compile(r"\{([A-Za-z_]\w*)(?::(str|path))?\}")


def is_valid_path(path: str) -> bool:
    segments = path.split("/")
    names = parameter_names(path)
    are_whole = all(_PARAMETER.fullmatch(segment) or not re.search("[{}]", segment) for segment in segments)
    return are_whole and len(set(names)) == len(names) and not any(":path}" in segment for segment in segments[:-1])


def parameter_names(path: str) -> list[str]:
    return [name for name, _ in _PARAMETER.findall(path)]


def path_pattern(path: str) -> str:
    """Return the path as Litestar spells it, with numbers for names. Two paths that clash have the same pattern."""
    names = parameter_names(path)
    return _PARAMETER.sub(lambda match: f"{{p{names.index(match[1])}:{match[2] or 'str'}}}", path)


def openapi_path(path: str) -> str:
    return _PARAMETER.sub(r"{\1}", path)
