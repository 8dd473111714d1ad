"""Scores and outputs kept on disk, so that a repeated run does not pay twice. Any number of runs may share the file."""

import hashlib
import json
import logging
import os
import sqlite3
import threading
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from filelock import FileLock

from promptopt.models.interface import Decoding, Input, Precision, Request, TaskLM
from promptopt.settings import CacheSettings

log = logging.getLogger(__name__)

# The format's version is in the name, so that releases can share a folder.
FILE_NAME = "scores-v1.sqlite"
Value = TypeVar("Value")


def default_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("PROMPTOPT_CACHE") or Path(base) / "promptopt")


def open_store(settings: CacheSettings | None) -> AbstractContextManager["ScoreStore | None"]:
    return nullcontext() if settings is None or not settings.enabled else disk_store(settings)


def disk_store(settings: CacheSettings) -> AbstractContextManager["ScoreStore"]:
    folder = Path(settings.dir).expanduser() if settings.dir else default_folder()
    return closing(ScoreStore(folder, int(settings.max_mb * 2**20)))


class ScoreStore:
    """A bounded map from keys to float32 vectors. Whatever goes wrong with it, a run goes on."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.path = folder / FILE_NAME
        self.max_bytes = max_bytes
        self._connection: sqlite3.Connection | None = None
        self._inode = 0
        self._usable = True
        self.read_only = False
        self._lock = threading.Lock()

    def remembered(self, context: object, items: Sequence[Any], compute: Callable[[Any], np.ndarray]) -> np.ndarray:
        """A vector for each item, computed only if it is not stored. `context` is all else that decides it."""
        return np.array(self._vectors(context, items, compute), np.float32)

    def remembered_texts(
        self, context: object, items: Sequence[Any], compute: Callable[[Any], list[list[str]]]
    ) -> list[list[str]]:
        """The same for lists of texts, which are stored as the bytes of their JSON, one in each entry of a vector."""

        def encoded(some: Any) -> list[np.ndarray]:
            return [np.frombuffer(json.dumps(texts).encode(), np.uint8) for texts in compute(some)]

        return [json.loads(each.astype(np.uint8).tobytes()) for each in self._vectors(context, items, encoded)]

    def _vectors(self, context: object, items: Sequence[Any], compute: Callable[[Any], Any]) -> list[np.ndarray]:
        salt = hashlib.blake2b(json.dumps(context).encode()).digest()
        keys = [hashlib.blake2b(json.dumps(each).encode(), digest_size=16, key=salt).digest() for each in items]
        known = self.get(keys)
        if missing := {key: each for key, each in zip(keys, items, strict=True) if key not in known}:
            vectors = compute(list(missing.values()))
            fresh = dict(zip(missing, vectors, strict=True))
            if not self.read_only and all(np.isfinite(each).all() for each in vectors):
                self.put(fresh)
            known |= fresh
        return [known[key] for key in keys]

    def get(self, keys: Sequence[bytes]) -> dict[bytes, np.ndarray]:
        def read(connection: sqlite3.Connection) -> dict[bytes, np.ndarray]:
            found, stale, now = {}, [], int(time.time())
            for key in keys:
                for value, check, used in connection.execute("SELECT value, crc, used FROM scores WHERE key=?", [key]):
                    if not isinstance(value, bytes) or zlib.crc32(key + value) != check:
                        raise sqlite3.DatabaseError("a stored score fails its checksum")
                    found[key] = np.frombuffer(value, "<f4")
                    if used != now:
                        stale.append((now, key))
            with connection:
                connection.executemany("UPDATE scores SET used=? WHERE key=?", stale)
            return found

        return self._attempt(read) or {}

    def put(self, scores: dict[bytes, np.ndarray]) -> None:
        def write(connection: sqlite3.Connection) -> None:
            values = {key: vector.astype("<f4").tobytes() for key, vector in scores.items()}
            rows = [(key, value, zlib.crc32(key + value), int(time.time())) for key, value in values.items()]
            with connection:
                connection.executemany("INSERT OR IGNORE INTO scores VALUES (?, ?, ?, ?)", rows)
            self._trim(connection)

        self._attempt(write)

    def close(self) -> None:
        if self._connection is not None:
            with suppress(sqlite3.Error):
                self._connection.close()
            self._connection = None

    def _trim(self, connection: sqlite3.Connection) -> None:
        """Drop the least recently used quarter until the file fits."""
        size = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        while connection.execute(size).fetchone()[0] > self.max_bytes:
            with connection:
                oldest = "SELECT rowid FROM scores ORDER BY used, rowid LIMIT (SELECT count(*) / 4 + 1 FROM scores)"
                if not connection.execute(f"DELETE FROM scores WHERE rowid IN ({oldest})").rowcount:
                    return
            connection.execute("VACUUM")

    def _attempt(self, action: Callable[[sqlite3.Connection], Value]) -> Value | None:
        if not self._usable:
            return None
        try:
            try:
                with self._lock:
                    return action(self._connection or self._open())
            except sqlite3.DatabaseError as error:
                code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
                if code not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
                    raise
                self._set_aside(error)
        except (OSError, sqlite3.Error) as error:
            log.warning("Cannot use the score cache %s (%s). Going on without it.", self.path, error)
            self.close()
            self._usable = False
        return None

    def _open(self) -> sqlite3.Connection:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # The cache holds embeddings of the user's texts, and what models wrote about them.
        self.path.touch(0o600)
        self.path.chmod(0o600)
        with FileLock(f"{self.path}.lock"):
            # The default journal, unlike WAL, is safe on the network drives that hold many home folders.
            connection = sqlite3.connect(self.path, timeout=60, isolation_level="IMMEDIATE", check_same_thread=False)
            self._connection = connection
            self._inode = self.path.stat().st_ino
            connection.execute("PRAGMA synchronous=NORMAL")
            connection.execute(
                "CREATE TABLE IF NOT EXISTS scores (key BLOB PRIMARY KEY, value BLOB, crc INT, used INT)"
            )
        return connection

    def _set_aside(self, error: Exception) -> None:
        self.close()
        aside = self.path.with_suffix(".damaged")
        with FileLock(f"{self.path}.lock"), suppress(FileNotFoundError):
            if self.path.stat().st_ino == self._inode:  # if not, another run has already replaced it
                self.path.replace(aside)
                Path(f"{self.path}-journal").unlink(missing_ok=True)
        log.warning("The score cache was damaged (%s). It is set aside as %s, and starts anew.", error, aside)


class CachedLM:
    """A task LM that asks the store first. `identity` names the model, its revision and its length limit."""

    def __init__(self, lm: TaskLM, store: ScoreStore, identity: str) -> None:
        self.lm = lm
        self.store = store
        self.identity = identity

    def __getattr__(self, name: str) -> Any:
        return getattr(self.lm, name)

    def score(self, inputs: Sequence[Input], words: Sequence[str], precision: Precision) -> np.ndarray:
        context = [self.identity, precision, list(words)]
        found = self.store.remembered(context, inputs, lambda some: self.lm.score(some, words, precision))
        return found.reshape(len(inputs), len(words))

    def generate(self, requests: Sequence[Request], decoding: Decoding) -> list[list[str]]:
        # Greedy decoding draws no random numbers, so runs with other seeds share its outputs.
        keyed = [each._replace(seed=0) if decoding.top_k == 1 else each for each in requests]
        context = [self.identity, "generate", decoding]
        return self.store.remembered_texts(context, keyed, lambda some: self.lm.generate(some, decoding))
