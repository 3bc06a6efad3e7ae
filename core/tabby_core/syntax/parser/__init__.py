"""Turns a model's text into events as it streams.

Start with `cursor.py`, which explains the `Reading` generators that all readers are, and then `reply.py`.
"""
