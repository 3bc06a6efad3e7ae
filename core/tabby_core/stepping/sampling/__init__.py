"""Chooses tokens from logits. Start at `sampler`, which puts the other modules together.

A row has up to 262,144 logits, and a GPU's whole pass may take less time than it takes to sort them. So most tokens
cost one pass over the row, which finds only maxima, and a copy if there are penalties.
"""
