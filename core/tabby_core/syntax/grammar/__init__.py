"""Grammars in llguidance's Lark, derived from a format and the tools' schemas.

They describe bytes, not tokens. The vocabulary that they are compiled for treats a format's markers as ordinary text,
so one grammar serves whether a marker is a token, several tokens or part of one.

These terms are used throughout:
- A terminal, or lexeme, is a regular expression that llguidance's lexer matches in one piece. The lexer is greedy and
  never goes back. In a terminal, `&` intersects and `~` negates.
- A symbol is the name of a rule or a terminal, or any other piece of Lark. Most functions here return symbols, which
  they make with `rules.py`. They return None if no value is valid.
- A branch is one alternative of a flattened JSON Schema, with a single `type`, which may be "enum" (`branches.py`).
- A bare key or value has no quotes, and a free key is one that the schema does not name.
"""
