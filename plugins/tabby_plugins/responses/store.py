"""Keeps responses in data_dir/responses, within the operator's limits on age and on each key's space."""

import asyncio
import logging
import sqlite3
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

import msgspec

from tabby_core.api import ApiError, Config, JsonObject
from tabby_plugins.responses.database import connect, opened_to_read
from tabby_plugins.responses.input_items import with_ids
from tabby_plugins.responses.records import Records, StoredResponse
from tabby_plugins.responses.settings import StoreSettings

logger = logging.getLogger(__name__)

T = TypeVar("T")
Work = Callable[[Records], T]

_SECONDS_BETWEEN_SWEEPS = 60


class ResponseStore:
    """The stored responses of one server. An `owner` is the hash of an API key, and sees only its own responses.

    The public methods run on the event loop. They pass their work to the store's one thread, so a request always finds
    what was saved before it arrived. The file is created when the first response is saved.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._file = config.data_dir.absolute() / "responses" / "responses.sqlite"
        self._thread = ThreadPoolExecutor(1, "response-store")
        self._connection: sqlite3.Connection | None = None
        self._logged_failure = ""

    @property
    def settings(self) -> StoreSettings:
        return self._config.section(StoreSettings)

    def save(self, owner: str, input_items: list[JsonObject], response: JsonObject) -> Future[bool]:
        """Start to store a response. The result says whether it was stored: a failure is logged, and not raised."""
        return self._thread.submit(self._save, owner, input_items, response)

    async def response(self, owner: str, response_id: str) -> StoredResponse | None:
        return await self._run(lambda records: records.response(owner, response_id), only_reads=True)

    async def items(self, owner: str, item_ids: Sequence[str]) -> list[JsonObject | None]:
        found = await self._run(lambda records: [records.item(owner, item_id) for item_id in item_ids], only_reads=True)
        return found or [None] * len(item_ids)

    async def delete(self, owner: str, response_id: str) -> bool:
        return bool(await self._run(lambda records: records.delete(owner, response_id)))

    def not_found(self, name: str, *, status: int, code: str, param: str | None = None) -> ApiError:
        """Return the error for a response or an item that is not stored. It does not say if another key has it."""
        reason = "it was deleted, has expired, was made with store: false or with another key, or never existed"
        if not self.settings.enabled:
            reason = "this server stores no responses (response_store.enabled), so send store: false and all the items"
        return ApiError(f"{name} was not found: {reason}", status=status, code=code, param=param)

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        """Delete expired responses even while no request comes, and close the file when the server stops."""
        sweeper = asyncio.create_task(self._sweep())
        try:
            yield
        finally:
            sweeper.cancel()
            await asyncio.wrap_future(self._thread.submit(self._close))

    async def _sweep(self) -> None:
        while True:
            with suppress(ApiError):  # the failure has been logged
                await self._run(lambda records: records.shrink_each_to(self.settings.max_bytes))
            await asyncio.sleep(_SECONDS_BETWEEN_SWEEPS)

    async def _run(self, work: Work[T], *, only_reads: bool = False) -> T | None:
        """Return the result of the work, or None if the store is off or has no file yet."""
        if not self.settings.enabled:
            return None
        return await asyncio.wrap_future(self._thread.submit(self._read if only_reads else self._transact, work))

    def _save(self, owner: str, input_items: list[JsonObject], response: JsonObject) -> bool:
        stored = StoredResponse(response, with_ids(input_items))
        max_bytes = self.settings.max_bytes
        too_large = ApiError("it takes too much of response_store.max_megabytes", status=413)

        def add(records: Records) -> None:
            records.add(owner, stored)
            records.shrink_to(owner, max_bytes)
            if not records.has(owner, response["id"]):
                raise too_large  # this rolls back, so nothing is deleted for a response that does not fit

        try:
            if len(msgspec.json.encode(stored)) > max_bytes / 2:  # one response may take at most half of the space
                raise too_large
            self._transact(add, creates=True)
        except ApiError as error:
            if error is too_large:  # any other failure has been logged
                logger.warning("%s is not stored: %s", response["id"], error.message)
            return False
        self._logged_failure = ""  # the store works again, so the next failure is logged
        return True

    def _read(self, work: Work[T]) -> T | None:
        """Do work that only reads, even if the file cannot be written, as on a full disk."""
        with suppress(ApiError):  # the failure has been logged
            return self._transact(work)
        try:
            with opened_to_read(self._file) as connection:
                return work(Records(connection))
        except (OSError, sqlite3.Error) as error:
            raise self._failure(error) from error

    def _transact(self, work: Work[T], *, creates: bool = False) -> T | None:
        """Expire old responses and do the work, in one transaction. Without a file, return None unless it `creates`."""
        try:
            if not self._file.exists():
                self._close()  # the operator may have deleted the file
                if not creates:
                    return None
            connection = self._connection = self._connection or connect(self._file)
            records = Records(connection)
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                records.delete_older_than(self.settings.max_age_days * 24 * 60 * 60)
                result = work(records)
            if records.has_deleted:  # the write-ahead log still holds the deleted text
                with suppress(sqlite3.OperationalError):  # the work is committed, even if the disk has no room for this
                    connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        except (OSError, sqlite3.Error) as error:
            self._close()
            raise self._failure(error) from error
        return result

    def _failure(self, error: OSError | sqlite3.Error) -> ApiError:
        """Return the error for the client. A lasting fault, such as a full disk, is logged only once."""
        reason = (error.strerror if isinstance(error, OSError) else None) or str(error)
        if reason != self._logged_failure:
            logger.error("Responses are not stored, because %s cannot be used: %s", self._file, reason)
        self._logged_failure = reason
        return ApiError(f"the store of responses cannot be used: {reason}", status=503, code="store_unavailable")

    def _close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None
