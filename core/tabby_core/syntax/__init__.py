"""Parses, writes and constrains tool calls, for any format that a `ToolFormat` describes.

Start with `parser/` (text to events), `writer.py` (calls to text) and `grammar/` (tools to a grammar). Besides the
glossary's terms, these are used throughout:
- A block is one wrapper with its calls, or one unwrapped call.
- A call's head is all that comes before its arguments, its body holds the arguments, and its tail closes it.
- In a format with `at_start`, calls have no opener, and count only at the start of the answer or after `lead`.
- Layout is the whitespace around a marker. The writer writes it, and the parser accepts any amount of it.
"""
