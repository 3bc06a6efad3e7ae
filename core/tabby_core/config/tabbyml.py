"""Recognises TabbyML's config.toml, which is not read here, so that its owner learns where to go on."""

import tomllib
from pathlib import Path

_SECTIONS = frozenset({"repositories", "server", "model", "completion", "answer", "additional_languages"})
_ADVICE = "tabby-core takes a config.yml instead, and docs/moving/tabbyml.md gives its key for each setting"


def advice_on(file: Path) -> str | None:
    try:
        sections = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError):
        return None
    return None if _SECTIONS.isdisjoint(sections) else f"{file} is TabbyML's config. {_ADVICE}"
