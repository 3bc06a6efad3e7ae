"""Opens the SQLite file of stored responses, and defines its tables.

Conversations repeat themselves: each turn has the history, the tools and the instructions of the turn before it. So
each JSON value is kept once, in `documents`, and the histories form a tree in `steps`, in which they share their
beginnings. A response points to the last step of its history. `owners` has the space that each API key takes.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

FORMAT_VERSION = 2

_TABLES = """
CREATE TABLE IF NOT EXISTS documents (
    id INTEGER PRIMARY KEY,
    digest BLOB NOT NULL UNIQUE,  -- of the owner and the JSON, so that two owners share nothing
    owner TEXT NOT NULL,  -- the hash of an API key
    item_id TEXT,  -- null unless the document is an item
    is_output INTEGER NOT NULL,  -- whether the server wrote the item
    json BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS documents_by_item_id ON documents (item_id);

CREATE TABLE IF NOT EXISTS steps (
    id INTEGER PRIMARY KEY,
    parent INTEGER NOT NULL,  -- the step before it, or 0
    document INTEGER NOT NULL,
    UNIQUE (parent, document)
);
CREATE INDEX IF NOT EXISTS steps_by_document ON steps (document);

CREATE TABLE IF NOT EXISTS responses (
    id TEXT PRIMARY KEY,
    owner TEXT NOT NULL,
    stored_at REAL NOT NULL,  -- in seconds since 1970
    last_step INTEGER NOT NULL,  -- its history is its input and then its output; 0 if both are empty
    input_count INTEGER NOT NULL,
    json BLOB NOT NULL  -- the response object, without `output` and without the fields in `shared_fields`
);
CREATE INDEX IF NOT EXISTS responses_by_age ON responses (stored_at);
CREATE INDEX IF NOT EXISTS responses_by_last_step ON responses (last_step);

CREATE TABLE IF NOT EXISTS shared_fields (
    response TEXT NOT NULL,
    name TEXT NOT NULL,
    document INTEGER NOT NULL,
    PRIMARY KEY (response, name)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS shared_fields_by_document ON shared_fields (document);
"""

# For each table, SQL for the owner of a `{row}` and for about how many bytes it takes, with its entries in the indexes.
_ROW_SIZES = {
    "documents": ("{row}.owner", "length({row}.json) + 2 * coalesce(length({row}.item_id), 0) + 180"),
    "steps": ("(SELECT owner FROM documents WHERE id = {row}.document)", "50"),
    "responses": ("{row}.owner", "length({row}.json) + 700"),
}


def _counting(table: str, owner: str, size: str) -> str:
    """Return the statements that add a table's rows to `owners`, and keep that sum up to date."""
    add = "ON CONFLICT (owner) DO UPDATE SET bytes = bytes + excluded.bytes"
    return f"""
INSERT INTO owners SELECT {owner.format(row=table)}, sum({size.format(row=table)}) FROM {table} GROUP BY 1 {add};
CREATE TRIGGER IF NOT EXISTS {table}_added AFTER INSERT ON {table} BEGIN
    INSERT INTO owners VALUES ({owner.format(row="new")}, {size.format(row="new")}) {add};
END;
CREATE TRIGGER IF NOT EXISTS {table}_deleted AFTER DELETE ON {table} BEGIN
    UPDATE owners SET bytes = bytes - ({size.format(row="old")}) WHERE owner = {owner.format(row="old")};
END;
"""


# Format 2 adds this to the tables of format 1. It counts anew, so it does no harm if two servers both run it.
_SPACE_OF_OWNERS = """
CREATE TABLE IF NOT EXISTS owners (owner TEXT PRIMARY KEY, bytes INTEGER NOT NULL) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS responses_by_owner ON responses (owner, stored_at);
DELETE FROM owners;
""" + "".join(_counting(table, *sizes) for table, sizes in _ROW_SIZES.items())

_UPGRADE = f"BEGIN IMMEDIATE; {_TABLES} {_SPACE_OF_OWNERS} PRAGMA user_version = {FORMAT_VERSION}; COMMIT;"

_SETTINGS = """
PRAGMA auto_vacuum = FULL;  -- the file shrinks when rows are deleted
PRAGMA secure_delete = ON;  -- deleted rows are overwritten
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;  -- a commit survives a kill without waiting for the disk
PRAGMA wal_autocheckpoint = 64;  -- this and the next line keep the log near 256 KB
PRAGMA journal_size_limit = 262144;
"""


def connect(file: Path) -> sqlite3.Connection:
    """Open the database, which is created or upgraded if need be. This may raise `OSError` or `sqlite3.Error`."""
    file.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    # SQLite gives its -wal and -shm files the mode of this file.
    if file.exists():
        file.chmod(0o600)
    else:
        file.touch(0o600)
    connection = sqlite3.connect(file, isolation_level=None)  # callers begin their own transactions
    try:
        connection.executescript(_SETTINGS if _format_of(connection) == FORMAT_VERSION else _SETTINGS + _UPGRADE)
    except sqlite3.Error:
        connection.close()
        raise
    return connection


@contextmanager
def opened_to_read(file: Path) -> Iterator[sqlite3.Connection]:
    """Open the database in a way that needs no space on the disk. It may be of an older format."""
    # Even a reader would make the files -wal and -shm. An immutable database needs neither, but its log is not read. So
    # if there is a log, the file is opened as usual, and an exclusive lock makes -shm unnecessary.
    has_log = file.with_name(f"{file.name}-wal").exists()
    with closing(sqlite3.connect(f"{file.as_uri()}?{'mode=rw' if has_log else 'immutable=1'}", uri=True)) as connection:
        connection.execute("PRAGMA locking_mode = EXCLUSIVE")
        _format_of(connection)  # this raises if the format is too new
        yield connection


def _format_of(connection: sqlite3.Connection) -> int:
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if version > FORMAT_VERSION:
        reason = f"a newer tabby-core wrote it in format {version}, and this one reads up to format {FORMAT_VERSION}"
        raise sqlite3.NotSupportedError(reason)
    return version
