"""The queries that write, read and delete stored responses. `database` describes the tables."""

import hashlib
import sqlite3
import time
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct

from tabby_core.api import JsonObject

_SHARED_FIELDS = ("instructions", "tools", "text")  # these can be large, and rarely change between turns

_HISTORY = """
WITH RECURSIVE history AS (
    SELECT id, parent, document FROM steps WHERE id = ?
    UNION ALL
    SELECT steps.id, steps.parent, steps.document FROM steps JOIN history ON steps.id = history.parent
)
SELECT json FROM history JOIN documents ON documents.id = history.document ORDER BY history.id
"""
_DELETE_UNUSED_STEP = """
DELETE FROM steps WHERE id = :step
AND NOT EXISTS (SELECT 1 FROM steps WHERE parent = :step)
AND NOT EXISTS (SELECT 1 FROM responses WHERE last_step = :step)
"""
_DELETE_UNUSED_DOCUMENT = """
DELETE FROM documents WHERE id = :document
AND NOT EXISTS (SELECT 1 FROM steps WHERE document = :document)
AND NOT EXISTS (SELECT 1 FROM shared_fields WHERE document = :document)
"""


class StoredResponse(Struct, frozen=True):
    """A response object, and all the items that it answered. Those include the items of earlier responses."""

    response: JsonObject
    input: list[JsonObject]


class Records:
    """The stored responses, during one transaction. `ResponseStore` makes it, and it runs on the store's thread."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._execute = connection.execute
        self.has_deleted = False

    def add(self, owner: str, stored: StoredResponse) -> None:
        """Store a response. Every item must have an id."""
        response = stored.response
        step = 0  # the parent of a history's first step
        for item in stored.input:
            step = self._step(step, self._document(owner, item, item["id"]))
        for item in response["output"]:
            step = self._step(step, self._document(owner, item, item["id"], is_output=True))
        own_fields = {name: value for name, value in response.items() if name not in ("output", *_SHARED_FIELDS)}
        row = (response["id"], owner, time.time(), step, len(stored.input), msgspec.json.encode(own_fields))
        self._execute("INSERT INTO responses VALUES (?, ?, ?, ?, ?, ?)", row)
        for name in _SHARED_FIELDS:
            document = self._document(owner, response[name])
            self._execute("INSERT INTO shared_fields VALUES (?, ?, ?)", (response["id"], name, document))

    def response(self, owner: str, response_id: str) -> StoredResponse | None:
        query = "SELECT json, last_step, input_count FROM responses WHERE id = ? AND owner = ?"
        if not (row := self._execute(query, (response_id, owner)).fetchone()):
            return None
        own_fields, last_step, input_count = row
        items = [msgspec.json.decode(json) for (json,) in self._execute(_HISTORY, (last_step,))]
        query = "SELECT name, json FROM shared_fields JOIN documents ON documents.id = document WHERE response = ?"
        shared = {name: msgspec.json.decode(json) for name, json in self._execute(query, (response_id,))}
        response = msgspec.json.decode(own_fields) | shared | {"output": items[input_count:]}
        return StoredResponse(response, items[:input_count])

    def item(self, owner: str, item_id: str) -> JsonObject | None:
        """Return the item with this id. The server's own outranks a client's copy, which may lack fields."""
        query = "SELECT json FROM documents WHERE item_id = ? AND owner = ? ORDER BY is_output DESC, id DESC"
        json = self._value(query, (item_id, owner))
        return msgspec.json.decode(json, type=JsonObject) if json else None

    def has(self, owner: str, response_id: str) -> bool:
        return bool(self._value("SELECT 1 FROM responses WHERE id = ? AND owner = ?", (response_id, owner)))

    def delete(self, owner: str, response_id: str) -> bool:
        """Delete a response, and return whether there was one."""
        if is_stored := self.has(owner, response_id):
            self._delete(response_id)
        return is_stored

    def delete_older_than(self, seconds: float) -> None:
        query = "SELECT id FROM responses WHERE stored_at < ?"
        for (response_id,) in self._execute(query, (time.time() - seconds,)).fetchall():
            self._delete(response_id)

    def shrink_each_to(self, max_bytes: float) -> None:
        for (owner,) in self._execute("SELECT owner FROM owners").fetchall():
            self.shrink_to(owner, max_bytes)

    def shrink_to(self, owner: str, max_bytes: float) -> None:
        """Delete an owner's oldest responses until the rest take no more than this. No other owner loses any."""
        query = """
        SELECT id FROM responses JOIN owners USING (owner) WHERE owner = ? AND bytes > ? ORDER BY stored_at LIMIT 1
        """
        while oldest := self._value(query, (owner, max_bytes)):
            self._delete(oldest)

    def _delete(self, response_id: str) -> None:
        """Delete a response with all that only it uses. So the history of every other response stays whole."""
        self.has_deleted = True
        step = self._value("SELECT last_step FROM responses WHERE id = ?", (response_id,))
        fields = self._execute("SELECT document FROM shared_fields WHERE response = ?", (response_id,))
        documents = [document for (document,) in fields]
        self._execute("DELETE FROM responses WHERE id = ?", (response_id,))
        self._execute("DELETE FROM shared_fields WHERE response = ?", (response_id,))
        while step:  # go back through the history, up to the first step that another response uses
            parent, document = self._execute("SELECT parent, document FROM steps WHERE id = ?", (step,)).fetchone()
            if not self._execute(_DELETE_UNUSED_STEP, {"step": step}).rowcount:
                break
            documents.append(document)
            step = parent
        for document in documents:
            self._execute(_DELETE_UNUSED_DOCUMENT, {"document": document})
        self._execute("DELETE FROM owners WHERE bytes = 0")

    def _document(self, owner: str, value: object, item_id: str | None = None, *, is_output: bool = False) -> int:
        """Return the row that holds this value, and add one if there is none."""
        json = msgspec.json.encode(value)
        digest = hashlib.sha256(owner.encode() + b"\n" + json).digest()
        known = self._value("SELECT id FROM documents WHERE digest = ?", (digest,))
        row = (digest, owner, item_id, is_output, json)
        return known or self._insert("INSERT INTO documents VALUES (NULL, ?, ?, ?, ?, ?)", row)

    def _step(self, parent: int, document: int) -> int:
        known = self._value("SELECT id FROM steps WHERE parent = ? AND document = ?", (parent, document))
        return known or self._insert("INSERT INTO steps VALUES (NULL, ?, ?)", (parent, document))

    def _insert(self, statement: str, parameters: Sequence[object]) -> int:
        row_id = self._execute(statement, parameters).lastrowid
        assert row_id
        return row_id

    def _value(self, query: str, parameters: Sequence[object]) -> Any:
        """Return the first column of the query's first row, or None if it has no row."""
        row = self._execute(query, parameters).fetchone()
        return row[0] if row else None
