"""What the tests of the llamacpp backend share: sources, jobs, runners and the library's own logprobs."""

from contextlib import closing
from pathlib import Path

import numpy as np

from tabby_backends.llamacpp import LlamaCppBackend, LlamaCppSettings, load_runner
from tabby_core.api import Draft, Job, ModelSource, Sampling
from tabby_core.models.files.folder import local_source

BACKEND = LlamaCppBackend()


def source(*files, variant=None):
    return ModelSource(Path("M"), files, variant=variant)


ONE_THREAD = {"threads": 1}


def job(prompt, max_tokens=8):
    return Job(prompt=prompt, max_tokens=max_tokens, sampling=Sampling(temperature=0), logprobs=0)


def open_runner(file, **settings):
    facts = BACKEND.read_facts(local_source(file))
    return closing(load_runner(file, facts, LlamaCppSettings(threads=1, **settings), lambda *_: None))


def library_logprobs(file, prompt, reply):
    """Return the reply's logprobs from the library's own class, computed in one pass with nothing cached."""
    from llama_cpp import Llama

    llama = Llama(str(file), n_ctx=256, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False)
    llama.eval(prompt + reply)
    logprobs = Llama.logits_to_logprobs(llama.scores[len(prompt) - 1 : len(prompt) + len(reply) - 1])
    llama.close()
    return logprobs[np.arange(len(reply)), reply]


class SpoiltCopy:
    """Drafts a known reply, with every fifth token wrong."""

    def __init__(self, reply):
        self.reply = [token if index % 5 < 4 else 3 for index, token in enumerate(reply)]

    def propose(self, output, most):
        tokens = self.reply[len(output) : len(output) + min(most, 7)]
        return Draft(tokens, [0.9**index for index in range(len(tokens))])

    def finish(self, output):
        pass
