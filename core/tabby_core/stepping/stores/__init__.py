"""Keeps the states of slots outside the runner's cache, in RAM or on disk, so that a prompt is not computed twice."""
