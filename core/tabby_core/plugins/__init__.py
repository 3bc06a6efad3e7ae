"""Finds and loads plugins, and settles which of them provides what. Start with `loading.py`."""
