"""`tabby-core serve` with an instant in-process backend, for measuring the server from outside.

A request chooses its output as it does on the replay engine: with `Script(...).embedded()` in its prompt.
"""

import asyncio
import gc
import logging
import re
import sys
from itertools import chain, repeat
from pathlib import Path

import msgspec

from tabby_core.api import Route, hookimpl
from tabby_core.config.layers import Configuration
from tabby_core.http.server import Server
from tabby_core.plugins.loading import Plugins
from tabby_core.testing import ScriptedBackend
from tests.support.replay_engine import Script

ROOT = Path(__file__).resolve().parents[2]
SCRIPTED_SERVER = [
    sys.executable,
    "-c",
    f"import sys; sys.path.insert(0, {str(ROOT)!r}); import {__name__} as s; s.main()",
]


def steps(job):
    found = re.search(r"replay:([0-9a-f]+):", job.prompt[-5000:]) if isinstance(job.prompt, str) else None
    if found is None:
        return "Done."
    script = msgspec.json.decode(bytes.fromhex(found[1]), type=Script)
    head, _, body = script.text.rpartition("\0")  # only what follows a NUL is repeated
    return chain([head], chain.from_iterable(repeat([body, script.delay] if script.delay else [body], script.repeat)))


class Census:
    @hookimpl
    def tabby_routes(self, services):
        async def count(request):
            gc.collect()
            running = sum(model.running + model.waiting for model in services.models.loaded())
            return {"tasks": len(asyncio.all_tasks()), "running": running, "objects": len(gc.get_objects())}

        return [Route("GET", "/census", count)]


def main():
    logging.basicConfig(level=logging.INFO)
    backends = [ScriptedBackend(steps)]
    if "puppet" in Path("config.yml").read_text():
        from tests.support.puppet import PuppetBackend  # imports numpy, which would count in the other measurements

        backends.append(PuppetBackend())
    plugins = Plugins(extra=[*backends, Census()])
    Server(Configuration(plugins)).run(lambda _name: lambda _done, _total: None, lambda: None)
