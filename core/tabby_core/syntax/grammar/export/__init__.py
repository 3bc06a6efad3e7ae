"""Writes the grammar of a whole reply for an engine that enforces grammars by itself.

`replies` joins the grammars of calls and answers, which `lark_reader` reads into `expressions`, with free text and
reasoning. `gbnf` and `lark_writer` write the result in the syntax that an engine takes. The result may be looser than
the grammar of an embedded backend, so the server still checks what comes back.
"""
