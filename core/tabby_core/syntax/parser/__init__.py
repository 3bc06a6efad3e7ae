"""Turns a model's text into events as it streams. Start with `reply.py`, which runs the other readers."""
