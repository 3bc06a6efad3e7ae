"""Brings the vectors up to date with the keyword index. Only the definitions whose text is new are embedded."""

import hashlib
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from tabby_core.api import Services
from tabby_plugins.code_search import store
from tabby_plugins.code_search.embedder import PROBE, Embedder
from tabby_plugins.code_search.vectors import Header, Matrix, Place, UnusableVectorsError, Vectors, normalised
from tabby_plugins.code_search.words import words

TEXTS_PER_REQUEST = 128

_MAX_CHARACTERS = 600  # A definition's start says what it is for, and the rest would only add to the time.
_BLANKS = re.compile(r"\s+")

Tracker = Callable[[Sequence[list[int]]], Iterable[list[int]]]  # wraps the list of batches to show progress


async def update_vectors(
    folder: Path, services: Services, model: str, track: Tracker, *, rebuild: bool
) -> tuple[int, int]:
    """Write a vector for each definition of the index in `folder`. Return how many are new, and how many were kept.

    The caller must hold the index's write lock. A run that fails or is interrupted saves what it has, for the next one.
    """
    embedder = await Embedder.open(services, model)
    probes = normalised([*await embedder.queries([PROBE]), *await embedder.documents([PROBE])])
    vectors = {} if rebuild else _stored_rows(folder, probes)  # by the digest of their text
    searcher = store.open_index(folder).searcher()
    texts: dict[int, str] = {}  # by digest
    places: list[tuple[int, Place]] = []  # for each definition, its text's digest and where the index has it
    for found in store.all_definitions(searcher):
        text = _text_of(found)
        digest = int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])
        texts[digest] = text
        file = store.file_key(found.git_url, found.filepath)
        places.append((digest, Place(file, found.owner, found.name, found.kind, found.language)))
    kept = sum(digest in vectors for digest, _ in places)

    # Texts of one length go together, because a batch is padded to its longest.
    missing = sorted(texts.keys() - vectors.keys(), key=lambda digest: len(texts[digest]))
    batches = [missing[start : start + TEXTS_PER_REQUEST] for start in range(0, len(missing), TEXTS_PER_REQUEST)]
    try:
        for batch in track(batches):
            new_vectors = await embedder.documents([texts[digest] for digest in batch])
            vectors.update(zip(batch, normalised(new_vectors), strict=True))
    finally:
        digests = [digest for digest, _ in places if digest in vectors]
        embedded_places = [place for digest, place in places if digest in vectors]
        # Search uses the vectors only if the header has the index's digest, so an incomplete file gets none.
        index_digest = store.content_digest(searcher) if len(embedded_places) == len(places) else ""
        header = Header(embedder.model, index_digest, embedded_places)
        width = probes.shape[1]  # the matrix needs it even if it has no rows
        rows = np.array([vectors[digest] for digest in digests], np.float32).reshape(-1, width)
        Vectors(header, probes, np.array(digests, np.uint64), rows).write(folder)
    return len(places) - kept, kept


def _stored_rows(folder: Path, probes: Matrix) -> dict[int, Matrix]:
    """Return the vectors that this model has given before, by the digests of their texts."""
    with suppress(UnusableVectorsError):
        if (stored := Vectors.read(folder)).are_from(probes):
            return dict(zip(stored.text_digests.tolist(), stored.rows, strict=True))
    return {}


def _text_of(found: store.StoredDefinition) -> str:
    """Return the text to embed. It starts with the names as plain words, which a model of prose reads best."""
    title = " ".join(words(" ".join([*store.package_and_module(found.filepath), found.owner, found.name])))
    return _BLANKS.sub(" ", f"{title}: {found.remarks} {found.body}")[:_MAX_CHARACTERS]
