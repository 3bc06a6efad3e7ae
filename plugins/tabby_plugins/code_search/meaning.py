"""Finds the definitions that are nearest in meaning to a query."""

import asyncio
import logging
import threading
from collections.abc import Sequence
from pathlib import Path

from tantivy import Searcher

from tabby_core.api import ApiError, Services
from tabby_plugins.code_search.embedder import PROBE, Embedder
from tabby_plugins.code_search.store import content_digest, revision
from tabby_plugins.code_search.vectors import FILE_NAME, Place, UnusableVectorsError, Vectors

logger = logging.getLogger(__name__)

SECONDS_TO_WAIT = 10  # for the model, which may have to load first


class MeaningSearch:
    """Searches the vectors. It must be made on the event loop, and several worker threads may call it at once."""

    def __init__(self, folder: Path, services: Services, model: str) -> None:
        self._folder = folder
        self._services = services
        self._model = model
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._read_for: tuple[object, ...] = ()  # the searcher and the file's revision at the last read
        self._vectors: Vectors | str = ""  # or the reason why there are none
        self._complaint: str | None = None

    def nearest(
        self, searcher: Searcher, text: str, kinds: Sequence[str], languages: Sequence[str]
    ) -> dict[Place, float]:
        """Return the definitions nearest to the text. If that cannot be done, log why and return none."""
        try:
            vectors = self._current(searcher)
            embedding = asyncio.run_coroutine_threadsafe(self._embed(text), self._loop)
            query, probe = embedding.result(2 * SECONDS_TO_WAIT)  # this timeout is for an event loop that has stopped
            if not vectors.are_from([probe]):
                raise UnusableVectorsError(f"the vectors come from another model, then named {vectors.header.model!r}")
        except UnusableVectorsError as error:
            complaint = f"{error}: run `tabby-core index`"
        except ApiError as error:
            complaint = f"code_search.embedding_model cannot be used: {error}"
        except TimeoutError:
            complaint = f"code_search.embedding_model gave no answer in {SECONDS_TO_WAIT} seconds"
        else:
            self._complaint = None
            return vectors.nearest(query, kinds, languages)
        if complaint != self._complaint:  # A lasting cause is logged once, and not for every search.
            self._complaint = complaint
            logger.warning("Searching by keywords only, because %s", complaint)
        return {}

    async def _embed(self, text: str) -> Sequence[Sequence[float]]:
        async with asyncio.timeout(SECONDS_TO_WAIT):
            embedder = await Embedder.open(self._services, self._model)
            return await embedder.queries([text, PROBE])

    def _current(self, searcher: Searcher) -> Vectors:
        """Return the vectors of this state of the index. The file is read again only if it or the index has changed."""
        with self._lock:
            state = (searcher, revision(self._folder, FILE_NAME))
            if state != self._read_for:
                try:
                    vectors = Vectors.read(self._folder)
                    is_current = vectors.header.index_digest == content_digest(searcher)
                    self._vectors = vectors if is_current else "the vectors are older than the index, or incomplete"
                except UnusableVectorsError as error:
                    self._vectors = str(error)
                self._read_for = state
            if isinstance(self._vectors, str):
                raise UnusableVectorsError(self._vectors)
            return self._vectors
