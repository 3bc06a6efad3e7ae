"""An embedding engine on the toy model, and a way to hold its passes."""

import threading

from tabby_backends.common.embedding.engine import EmbeddingEngine
from tabby_core.stepping.settings import SteppingSettings
from tests.backends.common.toy_embedder import ToyEmbedder


class Gate:
    """Records the passes, and holds the first until `open`, so that a test can queue requests behind it."""

    def __init__(self):
        self.passes = []
        self._opened = threading.Event()
        self.open = self._opened.set

    def __call__(self, texts):
        self.passes.append(texts)
        assert self._opened.wait(30)


def toy_engine(on_pass=None, refusal_file=None, *, isolate=False):
    settings = SteppingSettings(task="embed", isolate=isolate)
    return EmbeddingEngine(ToyEmbedder, on_pass, refusal_file, settings=settings, progress=lambda *_: None)
