"""What the tests of the llamacpp backend share: sources, jobs, runners and the library's own logprobs."""

import random
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from tabby_backends.llamacpp import LlamaCppBackend, LlamaCppSettings
from tabby_backends.llamacpp.companions import Companions
from tabby_core.api import Draft, Job, ModelSource, Sampling
from tabby_core.models.files.folder import local_source
from tabby_core.stepping.pass_times import PassTimes
from tests.backends.llamacpp.tiny import TOKENS

BACKEND = LlamaCppBackend()


def source(*files, variant=None):
    return ModelSource(Path("M"), files, variant=variant)


ONE_THREAD = {"threads": 1}
IN_PROCESS = ONE_THREAD | {"isolate": False}


def job(prompt, max_tokens=8, **fields):
    return Job(prompt=prompt, max_tokens=max_tokens, **{"sampling": Sampling(temperature=0), "logprobs": 0} | fields)


def random_tokens(count, seed=0):
    return random.Random(seed).choices(range(3, len(TOKENS)), k=count)


def open_runner(file, projector=None, **settings):
    from tabby_backends.llamacpp.loading import load_runner

    facts = BACKEND.read_facts(local_source(file))
    companions = Companions(projector=projector)
    return closing(load_runner(file, facts, LlamaCppSettings(threads=1, **settings), companions, lambda *_: None))


def library_logprobs(file, prompt, reply):
    """Return the reply's logprobs from the library's own class, computed in one pass with nothing cached."""
    from llama_cpp import Llama

    llama = Llama(str(file), n_ctx=len(prompt + reply), n_threads=1, n_threads_batch=1, logits_all=True, verbose=False)
    llama.eval(prompt + reply)
    logprobs = Llama.logits_to_logprobs(llama.scores[len(prompt) - 1 : len(prompt) + len(reply) - 1])
    llama.close()
    return logprobs[np.arange(len(reply)), reply]


def assert_logprobs(file, prompt, outcome):
    expected = library_logprobs(file, prompt, outcome.token_ids)
    assert [entry.logprob for entry in outcome.logprobs] == pytest.approx(expected, abs=0.02)


def make_rows_free(monkeypatch):
    """Let every pass seem to take the same time, so that the choice of drafts does not depend on the machine."""
    monkeypatch.setattr(PassTimes, "measured", lambda self: dict.fromkeys(range(1, 99), 1.0))


class NoCopies:
    """A job speculates only if it has a drafter. This one finds nothing."""

    def propose(self, output, most):
        return Draft()

    def finish(self, output):
        pass


class Copy(NoCopies):
    """Drafts a known reply, with a wrong token at each of the places `wrong`, and expects none."""

    def __init__(self, reply, wrong=()):
        self.reply = [token ^ (index in wrong) for index, token in enumerate(reply)]

    def propose(self, output, most):
        tokens = self.reply[len(output) : len(output) + most]
        return Draft(tokens, [0.99**count for count in range(1, len(tokens) + 1)])


class SpoiltCopy(NoCopies):
    """Drafts a known reply, with every fifth token wrong."""

    def __init__(self, reply):
        self.reply = [token if index % 5 < 4 else 3 for index, token in enumerate(reply)]

    def propose(self, output, most):
        tokens = self.reply[len(output) : len(output) + min(most, 7)]
        return Draft(tokens, [0.9**index for index in range(len(tokens))])
