"""Tunes OpenMP, on whose threads torch computes."""

import os


def limit_spinning() -> None:
    """Shorten the threads' busy waits. Call this before importing torch, which is when OpenMP reads its settings.

    By default a thread spins for milliseconds at each barrier. Once another program takes a core, the threads spend
    their time slices waiting for each other, and decoding is ten times slower than it need be. With too few spins,
    a thread falls asleep between two products of one layer, and an idle machine loses a third of its speed.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")
