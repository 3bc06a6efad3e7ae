import logging

import pytest

from tabby_core.runtime.logs import LogFormatter
from tabby_core.testing import ScriptedBackend
from tests.support.client import served
from tests.support.models import model_folder
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def backend():
    return ScriptedBackend("Hello there.")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return model_folder(tmp_path_factory.mktemp("models"), tokenizer=True, context_length=2048)


@pytest.fixture(scope="module")
def client(backend, folder):
    config = {"model": {"model_name": folder, "backend": "scripted"}, "network": {"sse_ping_interval": 0.05}}
    with served(config, backend) as client:
        yield client


class LogLines(logging.Handler):
    """The log as the command line writes it. A line is formatted on the thread that logs it, as it is there."""

    def __init__(self):
        super().__init__()
        self.setFormatter(LogFormatter())
        self.lines = []

    def emit(self, record):
        self.lines.append(self.format(record))

    def having(self, *texts):
        return [line for line in self.lines if all(text in line for text in texts)]

    def wait_for(self, *texts, count=1):
        wait_until(lambda: len(self.having(*texts)) >= count)
        return self.having(*texts)


@pytest.fixture
def log(caplog):
    caplog.set_level("INFO", "tabby_core")
    logging.getLogger().addHandler(handler := LogLines())
    yield handler
    logging.getLogger().removeHandler(handler)
