"""The definitions' vectors on disk: vectors.npz in the index's folder, a NumPy archive with a version of its own.

The keyword index does not depend on this file, so the file can be deleted, and a release without vectors ignores it.
"""

import zipfile
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike, NDArray

FILE_NAME = "vectors.npz"
FORMAT_VERSION = 1

_NEIGHBOURS = 100
_SAME_MODEL = 0.98  # Another backend or an 8-bit copy gives a cosine above this, and another model does not.

Matrix = NDArray[np.float32]


class UnusableVectorsError(Exception):
    """The vectors are missing, damaged, out of date or from another model. The message says which."""


class Place(NamedTuple):
    """The fields by which the keyword index finds a vector's definition."""

    file: str  # a `file_key`
    owner: str
    name: str
    kind: str
    language: str


class Header(Struct):
    """What the archive holds besides its arrays."""

    model: str  # only for messages
    index_digest: str  # the `content_digest` of the index that the vectors cover, or "" if they cover only part of it
    places: list[Place]  # one for each vector
    version: int = FORMAT_VERSION


class _Version(Struct):
    version: int


class Vectors(Struct, frozen=True, dict=True, eq=False):
    """The contents of the file. All vectors have a length of 1."""

    header: Header
    probes: Matrix  # the vectors of a fixed text, as a query and as a document, which identify the model
    text_digests: NDArray[np.uint64]  # of the text behind each row, so that no text is embedded twice
    rows: Matrix

    @classmethod
    def read(cls, folder: Path) -> "Vectors":
        try:
            with (folder / FILE_NAME).open("rb") as file, np.load(file) as archive:
                header = archive["header"].tobytes()
                # The version is read by itself first, because another format's header may not decode.
                version = msgspec.json.decode(header, type=_Version).version
                if version != FORMAT_VERSION:
                    raise UnusableVectorsError(f"the vectors have format {version}, and not {FORMAT_VERSION}")
                arrays = archive["probes"], archive["text_digests"], archive["rows"].astype(np.float32)
                return cls(msgspec.json.decode(header, type=Header), *arrays)
        except FileNotFoundError:
            raise UnusableVectorsError("the index has no vectors") from None
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, msgspec.DecodeError) as error:
            raise UnusableVectorsError(f"the vectors cannot be read ({error})") from error

    def write(self, folder: Path) -> None:
        """Replace the file in one step, so that a server never reads half of it."""
        unfinished = folder / f"{FILE_NAME}.unfinished"
        with unfinished.open("wb") as file:
            header = np.frombuffer(msgspec.json.encode(self.header), np.uint8)
            rows = self.rows.astype(np.float16)  # this halves the file
            np.savez(file, header=header, probes=self.probes, text_digests=self.text_digests, rows=rows)
        unfinished.replace(folder / FILE_NAME)

    def are_from(self, probes: ArrayLike) -> bool:
        """Return whether the model that gave these probes also gave the vectors. The second probe may be missing."""
        given = normalised(probes)
        if given.shape[1] != self.probes.shape[1]:
            return False
        return bool((given * self.probes[: len(given)]).sum(axis=1).min() >= _SAME_MODEL)

    def nearest(self, query: Sequence[float], kinds: Sequence[str], languages: Sequence[str]) -> dict[Place, float]:
        """Return the nearest definitions, of these kinds and languages if any are given, and their nearness."""
        allowed = np.ones(len(self.rows), bool)
        row_kinds, row_languages = self._kinds_and_languages
        if kinds:
            allowed &= np.isin(row_kinds, kinds)
        if languages:
            allowed &= np.isin(row_languages, languages)
        # einsum uses one thread. A matrix product would start threads that take cores from the models.
        cosines = np.einsum("ij,j->i", self.rows, normalised([query])[0])
        candidates = np.flatnonzero(allowed)
        best = candidates[np.argsort(-cosines[candidates])[:_NEIGHBOURS]]
        if not len(best):
            return {}
        # Models differ widely in the cosines that they give, so nearness runs from 0 for the last to 1 for the first.
        highest, lowest = cosines[best[0]], cosines[best[-1]]
        nearness = (cosines[best] - lowest) / max(highest - lowest, 1e-6)
        # Overloads have the same place. The nearest of them counts, because in reverse order it is written last.
        return {self.header.places[row]: float(value) for row, value in zip(best[::-1], nearness[::-1], strict=True)}

    @cached_property
    def _kinds_and_languages(self) -> tuple[NDArray[np.str_], NDArray[np.str_]]:
        places = self.header.places
        return np.array([place.kind for place in places], str), np.array([place.language for place in places], str)


def normalised(vectors: ArrayLike) -> Matrix:
    matrix = np.asarray(vectors, np.float32)
    result: Matrix = matrix / np.maximum(np.linalg.norm(matrix, axis=1, keepdims=True), 1e-12)
    return result
