"""Splits code into words, so that `parseConfig`, `parse_config` and `parse config` all match each other."""

import re
from functools import lru_cache

from tantivy import Filter, TextAnalyzerBuilder, Tokenizer

IDENTIFIER = re.compile(r"\w{1,200}")

ANALYZER = TextAnalyzerBuilder(Tokenizer.simple()).filter(Filter.lowercase()).build()
_CAPITAL_OF_INNER_WORD = re.compile(r"[A-Z](?:(?<=[^\WA-Z_].)|(?<=[A-Z].)(?=[a-z]))")


def for_analyzer(text: str) -> str:
    """Put a space before each inner word of a name such as `parseHTTPConfig`, which `ANALYZER` would not split."""
    return _CAPITAL_OF_INNER_WORD.sub(lambda capital: " " + capital[0], text)


def words(text: str) -> list[str]:
    return ANALYZER.analyze(for_analyzer(text))


@lru_cache(maxsize=4096)
def name_key(name: str) -> str:
    """Return the key that all spellings of a name share, such as "parseconfig"."""
    return "".join(words(name))
