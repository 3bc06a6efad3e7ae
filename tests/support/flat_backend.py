"""The real step loop and masks on a model without weights, which finds every token equally likely."""

import logging
import os
import time
from pathlib import Path

import numpy as np

from tabby_core.api import Backend, SetupError, hookimpl
from tabby_core.stepping.engine import SteppingEngine
from tabby_core.stepping.process import runner_loader
from tabby_core.stepping.runner import Runner
from tabby_core.stepping.settings import Sizes, SteppingSettings

# A prompt of just one of these tokens makes the model misbehave.
CRASH, HANG, RAISE = 101, 102, 103


class FlatRunner(Runner):
    sizes, vocab_size, device, rewinds = Sizes(context=4096, cache=8192, chunk=256, batch=4), 49152, "cpu", True

    def __init__(self, folder, progress):
        """It writes its process id to the file `pid`, and does not load while the file `broken` exists."""
        if Path(folder, "broken").exists():
            raise SetupError("the weights are broken")
        Path(folder, "pid").write_text(str(os.getpid()))
        logging.getLogger("tabby_backends.flat").warning("Flat is loading")
        print("Native libraries print")
        progress(1, 1)

    def forward(self, feeds):
        prompts = [list(feed.tokens) for feed in feeds if not feed.position]
        if [CRASH] in prompts:
            os.kill(os.getpid(), 9)
        if [RAISE] in prompts:
            raise ValueError("a bad token")
        time.sleep(3600 if [HANG] in prompts else 0.002)
        return [np.zeros(self.vocab_size, np.float32) for feed in feeds if feed.wants_logits]

    def truncate(self, slot, length):
        pass

    def copy(self, source, target, length):
        pass

    def close(self):
        pass


class FlatBackend(Backend):
    name = "flat"
    settings = SteppingSettings

    def score(self, source, settings):
        return 1

    def load(self, source, facts, settings, progress):
        return SteppingEngine(runner_loader(FlatRunner, source.folder, progress=progress, isolate=settings.isolate))

    @hookimpl
    def tabby_backends(self):
        return [self]
