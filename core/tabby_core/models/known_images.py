"""Remembers the images that a model has been sent, because a client sends its whole history with every turn."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from cachetools import LRUCache

from tabby_core.runtime.threads import WorkerPool

_IMAGES_KEPT = 1024


class KnownImage(NamedTuple):
    """What checking an image and asking the engine for its ids gave."""

    media_type: str
    ids: Sequence[int]


class KnownImages:
    """The latest images of one model, by their digests. It is used on the event loop."""

    def __init__(self) -> None:
        self.threads = WorkerPool(2, "measure")  # these wait for the engine to give a new image's ids
        self._images: LRUCache[bytes, KnownImage] = LRUCache(_IMAGES_KEPT)

    def get(self, digest: bytes) -> KnownImage | None:
        return self._images.get(digest)

    def add(self, digest: bytes, media_type: str, ids: Sequence[int]) -> None:
        self._images[digest] = KnownImage(media_type, array("q", ids))
