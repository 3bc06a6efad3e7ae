"""Turns a model's text into events as it streams.

Start with `cursor.py`, which explains why every reader is a generator, and then read `reply.py`.
"""
