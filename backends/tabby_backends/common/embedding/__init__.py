"""Runs a model that embeds or ranks. Start with `engine.py`."""
