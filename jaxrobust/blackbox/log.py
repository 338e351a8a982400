"""A file of every query and answer, from which a run resumes without paying again."""

import json
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Integer

from jaxrobust.errors import InputError, refusing
from jaxrobust.runtime.files import PathLike, check_is_file, check_version, check_writable

VERSION = 1
HOLDOUT = -1
"""Takes the place of a target's row for the queries that belong to none."""

_APPLICATION = int.from_bytes(b"JRBQ")
_INPUT_TYPE = "<f4"
_TABLES = (
    "CREATE TABLE run (shape TEXT, identity TEXT, max_queries INTEGER)",
    "CREATE TABLE queries (id INTEGER PRIMARY KEY, target INTEGER, number INTEGER, input BLOB)",
    "CREATE TABLE answers (id INTEGER PRIMARY KEY REFERENCES queries, answer TEXT)",
    "CREATE INDEX queries_by_target ON queries (target, number)",
)

Key = tuple[int, int]
"""A target's row, and how many queries it had before this one."""


@dataclass(frozen=True)
class LoggedQueries:
    """Every row that a teacher was sent, in order."""

    target: Integer[np.ndarray, " queries"]
    """The row of `x` that each query was for, or -1 for a hold-out input."""
    x: Float[np.ndarray, " queries *features"]
    """What was sent."""
    answers: list[Any]
    """A list of numbers, a dict from classes to scores, or None if no usable answer came."""


def read_log(path: PathLike) -> LoggedQueries:
    """Read the file that an attack's `log=` wrote, once the run has ended or been killed."""
    path = Path(path).expanduser()
    check_is_file(path)
    with _guarded(path), closing(sqlite3.connect(path, timeout=0)) as database:
        shape = _run_of(database, path)[0]
        rows = database.execute(
            "SELECT target, input, answer FROM queries LEFT JOIN answers USING (id) ORDER BY id"
        ).fetchall()
        x = _inputs(bytearray().join(row[1] for row in rows), shape)
        answers = [_answer(row[2] or "null") for row in rows]
    return LoggedQueries(np.array([row[0] for row in rows], np.int32), x, answers)


class QueryLog:
    """A query is on disk before it is sent, and its answer before it is used."""

    def __init__(self, database: sqlite3.Connection, path: Path, shape: tuple[int, ...]) -> None:
        self.database, self.path, self.shape = database, path, shape
        (self.count,) = database.execute("SELECT count(*) FROM queries").fetchone()

    def recall(self, key: Key) -> tuple[np.ndarray, Any] | None:
        """The input and its answer, if that query was answered."""
        with _guarded(self.path):
            found = self.database.execute(
                "SELECT input, answer FROM queries JOIN answers USING (id) "
                "WHERE target = ? AND number = ?",
                key,
            ).fetchone()
            return None if found is None else (_inputs(found[0], self.shape)[0], _answer(found[1]))

    def add_queries(self, keys: Sequence[Key], x: np.ndarray) -> range:
        """Returns their ids."""
        ids = range(self.count, self.count + len(keys))
        blobs = (row.astype(_INPUT_TYPE).tobytes() for row in x)
        rows = ((index, *key, blob) for index, key, blob in zip(ids, keys, blobs, strict=True))
        with _guarded(self.path), self.database:
            self.database.executemany("INSERT INTO queries VALUES (?, ?, ?, ?)", rows)
        self.count += len(keys)
        return ids

    def add_answers(self, answers: Mapping[int, Any]) -> None:
        rows = ((index, json.dumps(a, default=np.ndarray.tolist)) for index, a in answers.items())
        with _guarded(self.path), self.database:
            self.database.executemany("INSERT INTO answers VALUES (?, ?)", rows)


@contextmanager
def opened(
    path: PathLike, shape: tuple[int, ...], identity: dict[str, Any], max_queries: int, resume: bool
) -> Iterator[QueryLog]:
    """`identity` is all that must be the same for a run to resume."""
    path = Path(path).expanduser()
    if path.is_file() and not resume:
        raise InputError(f"{path} already exists; ask to resume it, or choose another name")
    check_writable(path, overwrite=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    with _guarded(path):
        database = sqlite3.connect(path, timeout=0)
    with closing(database):
        with _guarded(path), database:
            # The lock is kept until the end, so that two runs never pay for the same queries.
            database.execute("PRAGMA locking_mode = EXCLUSIVE")
            database.execute("BEGIN EXCLUSIVE")
            if not path.stat().st_size:
                _create(database, shape, identity)
            _check_same_run(database, path, identity, max_queries)
            database.execute("UPDATE run SET max_queries = ?", (max_queries,))
            log = QueryLog(database, path, shape)
        yield log


def _create(database: sqlite3.Connection, shape: tuple[int, ...], identity: dict[str, Any]) -> None:
    marks = f"PRAGMA application_id = {_APPLICATION}", f"PRAGMA user_version = {VERSION}"
    for statement in *marks, *_TABLES:
        database.execute(statement)
    database.execute("INSERT INTO run VALUES (?, ?, 0)", (json.dumps(shape), json.dumps(identity)))


def _run_of(database: sqlite3.Connection, path: Path) -> tuple[tuple[int, ...], Any, int]:
    if database.execute("PRAGMA application_id").fetchone() != (_APPLICATION,):
        raise InputError(f"{path} is not a jaxrobust query log")
    (version,) = database.execute("PRAGMA user_version").fetchone()
    check_version(path, version, VERSION)
    shape, identity, max_queries = database.execute("SELECT * FROM run").fetchone()
    return tuple(json.loads(shape)), json.loads(identity), max_queries


def _check_same_run(
    database: sqlite3.Connection, path: Path, identity: dict[str, Any], max_queries: int
) -> None:
    _, stored, most = _run_of(database, path)
    if changed := [name for name in stored if stored[name] != identity[name]]:
        raise InputError(f"{path} is the log of a run with a different {' and '.join(changed)}")
    if max_queries < most:
        raise InputError(f"{path} is the log of a run with max_queries={most}, which may only rise")


def _guarded(path: Path) -> AbstractContextManager[None]:
    return refusing(f"cannot use the query log {path}:", sqlite3.Error, ValueError)


def _inputs(content: bytes | bytearray, shape: tuple[int, ...]) -> np.ndarray:
    return np.frombuffer(content, _INPUT_TYPE).reshape(-1, *shape)


def _answer(text: str) -> Any:
    return json.loads(text, object_hook=lambda row: {int(k): score for k, score in row.items()})
