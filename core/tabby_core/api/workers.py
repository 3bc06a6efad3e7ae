"""Runs a plugin's blocking work away from the event loop."""

from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Given = TypeVarTuple("Given")


async def run_in_worker(function: Callable[[*Given], T], *arguments: *Given) -> T:
    """Call the function on one of the threads that are kept for plugins. One API key gets at most half of them."""
    from tabby_core.runtime.threads import PLUGIN_WORKERS  # that module imports this package

    return await PLUGIN_WORKERS.run(lambda: function(*arguments))
