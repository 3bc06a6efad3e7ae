"""A server that several named keys share, and a model without weights on the real step loop."""

import threading
from contextlib import chdir, contextmanager

import numpy as np

from tabby_core.api import IMAGE_TYPES, Backend, hookimpl
from tabby_core.stepping.engine import SteppingEngine
from tabby_core.stepping.runner import Runner
from tabby_core.stepping.settings import Sizes, SteppingSettings
from tests.support.client import served
from tests.support.raw_http import send_request

KEYS = """
api_key: [key-of-nobody, key-of-ann, key-of-bob, key-of-cy]
admin_key: key-of-admin
key_names: {ann: key-of-ann, bob: key-of-bob, cy: key-of-cy}
"""


def key_of(who):
    return {"authorization": f"Bearer key-of-{who}"}


def send_as(who, url, body, path="/v1/chat/completions"):
    """Send a request on a bare socket, and return the socket without reading from it."""
    return send_request(url, body, path, key=f"key-of-{who}")


@contextmanager
def team_server(folder, config, *plugins, keys=KEYS, **options):
    """Yield a client that sends Ann's key, unless a request has other headers."""
    (folder / "api_tokens.yml").write_text(keys)
    config = config | {"network": {"disable_auth": False} | config.get("network", {})}
    with chdir(folder), served(config, *plugins, **options) as client:
        client.headers.update(key_of("ann"))
        yield client


class CountingRunner(Runner):
    """It always writes one token, counts what it reads, and waits in a pass while `may_run` is clear."""

    vocab_size, device, rewinds, media_types = 49152, "cpu", True, IMAGE_TYPES
    can_save, state_key = True, "counting"

    def __init__(self, batch):
        self.sizes = Sizes(context=4096, cache=16384, chunk=256, batch=batch)
        self.tokens_read = self.images_measured = 0
        self.may_run, self.is_held = threading.Event(), threading.Event()
        self.may_run.set()

    def forward(self, feeds):
        if not self.may_run.is_set():
            self.is_held.set()
            self.may_run.wait(60)
        self.tokens_read += sum(len(feed.tokens) for feed in feeds)
        row = np.zeros(self.vocab_size, np.float32)
        row[100], row[101] = 40, 20
        return [row for feed in feeds if feed.wants_logits]

    def media_ids(self, attachment):
        self.images_measured += 1
        return [1] * 64

    def save(self, slot):
        return b"state"

    def restore(self, slot, state):
        pass

    def truncate(self, slot, length):
        pass

    def copy(self, source, target, length):
        pass

    def close(self):
        pass


class CountingBackend(Backend):
    name, settings = "counting", SteppingSettings

    def score(self, source, settings):
        return 1

    def load(self, source, facts, settings, progress):
        self.runner = CountingRunner(settings.max_batch_size)
        return SteppingEngine.configured(lambda: self.runner, settings)

    @hookimpl
    def tabby_backends(self):
        return [self]
