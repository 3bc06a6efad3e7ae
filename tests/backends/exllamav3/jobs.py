"""Shorthand for loading an engine and giving it jobs."""

from tabby_backends.exllamav3 import ExLlamaV3Backend
from tabby_core.api import Job, Sampling
from tabby_core.testing.engines import drive

PROMPT = "The weather in the city is"
STOP = 1
QUICK = {"warmup": False, "isolate": False}  # In this process, a test can also look into the library.
JOB_FIELDS = frozenset(Job.__struct_fields__)


def load(folder, **settings):
    return drive(ExLlamaV3Backend(), folder, QUICK | settings)


def job(driver, prompt=PROMPT, max_tokens=12, **options):
    """Return a job, which is greedy by default. The options may be fields of `Job` or of `Sampling`."""
    fields = {name: options.pop(name) for name in JOB_FIELDS & set(options)}
    ids = driver.prompt(prompt) if isinstance(prompt, str) else prompt
    return Job(prompt=ids, max_tokens=max_tokens, sampling=Sampling(**{"temperature": 0.0} | options), **fields)


def run(driver, *arguments, **options):
    """Run a job that must not fail, and return its token ids."""
    outcome = driver.run(job(driver, *arguments, **options))
    assert outcome.done
    return outcome.token_ids


def token(driver, text):
    return driver.tokenizer.pieces.index(text if isinstance(text, bytes) else text.encode())


def spell(driver, token_ids):
    return b"".join(driver.tokenizer.pieces[token_id] for token_id in token_ids).decode(errors="replace")


def count_passes(driver, monkeypatch):
    """Return a list that gets the shape of the input of each decoding pass."""
    shapes, model = [], loaded_model(driver).model
    forward = model.forward
    monkeypatch.setattr(
        model, "forward", lambda input_ids, params: shapes.append(input_ids.shape) or forward(input_ids, params)
    )
    return shapes


def fail_passes(library, monkeypatch, when, error):
    original = library.Model.forward

    def forward(model, input_ids, params):
        if when(input_ids, params):
            raise error
        return original(model, input_ids, params)

    monkeypatch.setattr(library.Model, "forward", forward)


def loaded_model(driver):
    return driver.engine._batch._model.model


def generator(driver):
    return driver.engine._batch._model.generator
