"""Test helpers for plugin authors: a scripted backend, a server on a thread, and conformance kits.

A conformance kit is a base class with the tests that every plugin of one kind must pass. The kits need pytest, so each
is imported from its own module: `formats`, `backends`, `reasoning` and `search`.
"""

from tabby_core.testing.scripted import ScriptedBackend
from tabby_core.testing.serving import RunningServer, serve

__all__ = ["RunningServer", "ScriptedBackend", "serve"]
