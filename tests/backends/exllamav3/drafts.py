"""A drafter for tests, and the means to count its drafts."""

import pytest

from tabby_core.api import Draft, Output
from tabby_core.testing.engines import collect


class Knowing:
    """A drafter that knows the reply, but gets every eleventh token wrong."""

    def __init__(self, reply):
        self.reply = [5 if index % 11 == 10 else token for index, token in enumerate(reply)]
        self.seen, self.finished = [], None

    def propose(self, output, most):
        self.seen.append(list(output))
        tokens = self.reply[len(output) :][:most]
        return Draft(tokens, [0.99] * len(tokens))

    def finish(self, output):
        self.finished = list(output)


@pytest.fixture(autouse=True)
def equal_times(library, monkeypatch):
    """Give every pass the same time, so that the length of a draft does not depend on this machine's load."""
    monkeypatch.setattr(
        "tabby_backends.exllamav3.generator.PassTimes.measured", lambda *_: dict.fromkeys(range(1, 17), 1.0)
    )


def run_counted(driver, request):
    """Return a job's token ids, and its counts of drafted and accepted tokens."""

    async def submit():
        output = Output()
        await driver.engine.submit(request, output)
        return (await collect(output)).token_ids, output.drafted_tokens, output.accepted_tokens

    return driver.wait(submit())
