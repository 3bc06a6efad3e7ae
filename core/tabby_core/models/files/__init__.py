"""Finds a model's files on disk or on the Hugging Face hub, and reads the small ones.

The hub's library is imported late, because that is slow and most servers never need it.
"""
