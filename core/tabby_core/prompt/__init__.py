"""Turns a conversation into the token ids of its prompt.

Chat templates differ widely in what they accept. So when a model loads, `probe.py` renders small sample conversations,
and `traits.py` records what the template did with them. For each request, `builder.py` then has `history.py` reshape
the conversation to suit the template, and renders it. `escaping.py` keeps the user's text from becoming control tokens,
and `encoder.py` turns the result into ids.
"""
