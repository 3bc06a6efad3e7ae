"""Serves SmolLM2 under the names of several formats, from one copy of its weights."""

from contextlib import contextmanager

from tabby_backends.transformers import TransformersBackend
from tabby_core.api import hookimpl
from tabby_core.models.files.tokenizer import read_tokenizer
from tests.support.client import served
from tests.support.files import smollm2_folder
from tests.support.inspection import installed_plugins

FORMATS = list(installed_plugins().formats)


class OneEngine(TransformersBackend):
    name = "one_engine"
    engine = tokenizer = None

    def read_tokenizer(self, source):
        self.tokenizer = self.tokenizer or read_tokenizer(source.folder)
        return self.tokenizer

    def load(self, *arguments):
        self.engine = self.engine or super().load(*arguments)
        return self.engine

    @hookimpl
    def tabby_backends(self):
        return [self]


@contextmanager
def smollm2_in_formats(formats=FORMATS, **settings):
    backend = OneEngine()
    models = [{"model_name": smollm2_folder(), "alias": name, "tool_format": name} for name in formats]
    with served({"model": {"backend": backend.name} | settings, "models": models}, backend) as client:
        client.engine = backend.engine
        yield client
