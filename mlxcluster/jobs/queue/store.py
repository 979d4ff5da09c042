"""A queue's whole state, in SQLite, so that it can be killed at any moment."""

import contextlib
import json
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlxcluster.errors import InputError
from mlxcluster.jobs.queue.reserve import BOOKKEEPING, CLEANING, Reserve

VERSION = 1
# How many records are deleted, and how many pages are moved, in one step of cleaning.
STEP_RECORDS, STEP_PAGES = 200, 128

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
        self.reserve = Reserve(path.with_suffix(".reserve"))
        has_room = self.reserve.make_room(0, CLEANING)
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
            advice = "Restore it, or move it away to start with no jobs."
            advice = advice if has_room else "Its disk is full. Free some room there."
            raise InputError(f"Cannot use the job store {path}: {error}. {advice}") from error

    def close(self) -> None:
        self._db.close()

    @contextlib.contextmanager
    def transaction(self, *, durable: bool = False) -> Iterator[None]:
        """A commit survives a crash. A `durable` one waits for the disk, to survive a power cut."""
        changes = self._db.total_changes
        if durable:
            self._db.execute("PRAGMA synchronous = FULL")
        try:
            with self._db:
                self._db.execute("BEGIN IMMEDIATE")
                yield
                # Only for a write, since whatever fills the disk takes all that is left unused.
                if self._db.total_changes > changes:
                    self.reserve.make_room(0, BOOKKEEPING)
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

    @contextlib.contextmanager
    def cleaning(self) -> Iterator[None]:
        """A context for deletions, even on a full disk. Their space then returns to the disk."""
        wiping = self.value("PRAGMA secure_delete")
        # Otherwise all deleted pages are overwritten first.
        self._db.execute("PRAGMA secure_delete = FAST")
        self.reserve.give_up()
        try:
            self._empty_the_log()
            yield
            for _ in range(0, self.value("PRAGMA freelist_count"), STEP_PAGES):
                self._db.executescript(f"PRAGMA incremental_vacuum({STEP_PAGES});")
                self._make_room_for_a_step()
            self._empty_the_log()
        finally:
            self._db.execute(f"PRAGMA secure_delete = {'FAST' if wiping == 2 else wiping}")
            self.reserve.refill()

    def delete_output(self, job: int) -> None:
        """While cleaning. In steps, since every page that changes goes through the log."""
        some = f"SELECT id FROM records WHERE job = ? AND kind = 'output' LIMIT {STEP_RECORDS}"
        while self.rows(f"DELETE FROM records WHERE id IN ({some})", job).rowcount:
            self._make_room_for_a_step()

    def _make_room_for_a_step(self) -> None:
        if not self.reserve.make_room(1 << 24, CLEANING):
            self._empty_the_log()

    def _empty_the_log(self) -> None:
        with contextlib.suppress(sqlite3.OperationalError):  # It fits once enough is deleted.
            self._db.executescript("PRAGMA wal_checkpoint(TRUNCATE);")
