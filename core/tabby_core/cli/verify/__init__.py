"""Finds out whether a model's tool calls work, by holding short conversations with it."""
