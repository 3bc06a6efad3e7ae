"""Shorthand for loading an embedding model and comparing its vectors."""

import numpy as np

from tabby_backends.transformers import TransformersBackend, TransformersSettings, load_embedding_model
from tabby_core.models.files.folder import local_source


def load(folder, **keys):
    source = local_source(folder)
    settings = TransformersSettings(
        **{"task": TransformersBackend().task_of(source, TransformersSettings()), "threads": 1} | keys
    )
    return load_embedding_model(source, settings, lambda *_: None)


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, np.reshape(theirs, ours.shape), rtol=1e-3, atol=1e-4)
