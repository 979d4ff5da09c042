"""All that a queue knows, in SQLite, so that it can be killed at any moment."""

import contextlib
import json
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlxcluster.errors import InputError

VERSION = 1

# Columns of the type JSON are decoded when they are read.
_SCHEMA = f"""
BEGIN;
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    key TEXT NOT NULL UNIQUE,  -- The client's, so that a submit can be repeated. Names its folder.
    session TEXT NOT NULL,
    sender TEXT NOT NULL,
    spec JSON NOT NULL,
    state TEXT NOT NULL,
    outcome JSON,  -- Set once decided. The job ends when its last process has.
    placement JSON,
    output_bytes INTEGER NOT NULL DEFAULT 0,
    submitted_at REAL NOT NULL,
    started_at REAL,
    ended_at REAL
);
CREATE INDEX jobs_by_state ON jobs (state);
CREATE INDEX jobs_by_session ON jobs (session);
CREATE TABLE tasks (
    job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
    number INTEGER NOT NULL,
    state TEXT NOT NULL,
    attempts INTEGER NOT NULL DEFAULT 0,
    failure JSON,  -- The first of this attempt's.
    workers JSON,
    PRIMARY KEY (job, number)
);
CREATE INDEX tasks_by_state ON tasks (job, state, number);
-- Apart from the rows that change, since SQLite rewrites a row whole.
CREATE TABLE parcels (
    job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
    number INTEGER NOT NULL,  -- A task's arguments, or at -1 the listing of the job's files.
    data BLOB NOT NULL,
    PRIMARY KEY (job, number)
);
-- One node's part in one attempt at a task, until its worker has said how that ended.
CREATE TABLE runs (
    id TEXT PRIMARY KEY,
    job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
    task INTEGER NOT NULL,
    node INTEGER NOT NULL,
    worker TEXT NOT NULL,
    gpus JSON NOT NULL
);
CREATE INDEX runs_by_job ON runs (job);
-- Events, output, results and ends, in order. Clients follow it by id.
CREATE TABLE records (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
    at REAL NOT NULL,
    kind TEXT NOT NULL,
    about JSON NOT NULL,
    data BLOB NOT NULL
);
CREATE INDEX records_by_job ON records (job, id);
CREATE TABLE workers (
    id TEXT PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    address TEXT NOT NULL,
    is_own INTEGER NOT NULL,
    resources JSON NOT NULL,
    heard INTEGER NOT NULL,  -- The number of its last message that took effect.
    left_at REAL
);
PRAGMA user_version = {VERSION};
COMMIT;
"""

sqlite3.register_converter("JSON", json.loads)


class Store:
    """For one thread at a time."""

    def __init__(self, path: Path) -> None:
        self.folder = path.parent
        try:
            self._db = sqlite3.connect(
                path,
                detect_types=sqlite3.PARSE_DECLTYPES,
                isolation_level=None,
                check_same_thread=False,
            )
            self._db.row_factory = sqlite3.Row
            if (version := self.value("PRAGMA user_version")) > VERSION:
                self._db.close()
                raise InputError(f"{path} is from a newer mlxcluster. Upgrade this one.")
            if not version:
                self._db.executescript(f"PRAGMA auto_vacuum = INCREMENTAL; {_SCHEMA}")
            self._db.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA foreign_keys = ON;"
                "SELECT count(*) FROM jobs, runs, workers LIMIT 1;"
            )
        except sqlite3.Error as error:
            raise InputError(
                f"Cannot use the job store {path}: {error}. Restore it, or move it away to start "
                "with no jobs."
            ) from error

    def close(self) -> None:
        self._db.close()

    @contextlib.contextmanager
    def transaction(self, *, durable: bool = False) -> Iterator[None]:
        """Any outlasts the process. A `durable` one waits for the disk, to outlast a power cut."""
        if durable:
            self._db.execute("PRAGMA synchronous = FULL")
        try:
            with self._db:
                self._db.execute("BEGIN IMMEDIATE")
                yield
        finally:
            if durable:
                self._db.execute("PRAGMA synchronous = NORMAL")

    def rows(self, query: str, *values: Any) -> sqlite3.Cursor:
        """Dicts and lists among the values are stored as JSON."""
        plain = [json.dumps(x) if isinstance(x, dict | list) else x for x in values]
        return self._db.execute(query, plain)

    def all(self, query: str, *values: Any) -> list[sqlite3.Row]:
        return self.rows(query, *values).fetchall()

    def one(self, query: str, *values: Any) -> Any:
        return self.rows(query, *values).fetchone()

    def value(self, query: str, *values: Any) -> Any:
        return row[0] if (row := self.one(query, *values)) else None

    def insert(self, table: str, **columns: Any) -> int:
        marks = ", ".join("?" * len(columns))
        query = f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({marks})"
        return self.rows(query, *columns.values()).lastrowid or 0

    def update(self, table: str, where: dict[str, Any], **columns: Any) -> None:
        changes = ", ".join(f"{name} = ?" for name in columns)
        tests = " AND ".join(f"{name} = ?" for name in where)
        self.rows(f"UPDATE {table} SET {changes} WHERE {tests}", *columns.values(), *where.values())

    def record(self, job: int, kind: str, about: dict[str, Any], data: bytes = b"") -> None:
        self.insert("records", job=job, at=time.time(), kind=kind, about=about, data=data)

    def shrink(self) -> None:
        self._db.executescript("PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(TRUNCATE);")
