"""Finds out from a chat template how its model writes tool calls and reasoning. Start with `reply_style.py`."""
