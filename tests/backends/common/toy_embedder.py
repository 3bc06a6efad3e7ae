"""An embedding model without weights, whose inputs can make it fail. A child process can import it."""

import os
import threading

import numpy as np

from tabby_backends.common.embedding.inputs import InputBuilder, Layout, TextEncoder
from tabby_backends.common.embedding.model import BatchLimits, EmbeddingModel
from tabby_core.api import SetupError

START, END, SEPARATOR = 1, 2, 3
RAISE, CRASH, NAN, HANG, PID = "!", "#", "?", "~", "@"


def letters(text):
    """Each character but a space is a token, and so is `<s>`."""
    return plain_letters(text.replace("<s>", chr(SEPARATOR)))


def plain_letters(text):
    return [ord(letter) for letter in text if letter != " "]


VOCABULARY = TextEncoder(letters, plain_letters, ["<s>"], 128)


class ToyEmbedder(EmbeddingModel):
    """A vector is the sum of the input's ids and its length. `on_pass` sees the texts of each pass before it runs."""

    device = "cpu"
    limits = BatchLimits(tokens=64, inputs=8, pads=True)

    def __init__(self, on_pass, refusal_file, progress):
        if refusal_file and refusal_file.exists():
            raise SetupError("the weights are gone")
        self._on_pass = on_pass
        self.inputs = InputBuilder(VOCABULARY, {"": Layout([[START], [END]])}, 100)

    def forward(self, items):
        texts = [bytes(item.ids[1:-1]).decode() for item in items]
        if self._on_pass:
            self._on_pass(texts)
        if RAISE in texts:
            raise RuntimeError("a kernel failed")
        if CRASH in texts:
            os._exit(7)
        if HANG in texts:
            threading.Event().wait()
        special = {NAN: [np.nan, 0], PID: [os.getpid(), 0]}
        return np.array([special.get(text) or vector_of(text) for text in texts], np.float32)

    def close(self):
        pass


def vector_of(text):
    return [sum(letters(text)), len(text)]
