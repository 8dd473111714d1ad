"""What models computed, kept so that nothing is paid for twice. Any number of runs may share the file on disk."""

import hashlib
import json
import logging
import math
import sqlite3
import threading
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from promptopt.models.keys import default_folder
from promptopt.progress import RowProgress
from promptopt.settings import CacheSettings

log = logging.getLogger(__name__)

# The format's version is in the name, so that releases can share a folder.
FILE_NAME = "scores-v1.sqlite"
CHUNK = 128
# It gives a vector for each item of a list.
Compute = Callable[[Any], Any]


class Store:
    """A bounded map from a model's inputs to float32 vectors. Whatever goes wrong with its file, a run goes on."""

    def __init__(
        self,
        settings: CacheSettings | None,
        *,
        writes: bool = True,
        most: float = math.inf,
        show_progress: bool = False,
    ) -> None:
        """A classifier in use meets rows without end, so its store clears its memory once that holds `most` vectors."""
        folder = Path(settings.dir).expanduser() if settings and settings.dir else default_folder()
        self.path = folder / FILE_NAME
        self.max_bytes = int(settings.max_mb * 2**20) if settings else 0
        self.writes = writes
        self.most = most
        self.show_progress = show_progress
        # A measure of speed leaves out the time that models took to load, and is void if the disk had their answers.
        self.loading_seconds = 0.0
        self.last_loading_seconds = 0.0
        self.disk_hits = 0
        self.embedding_seconds = 0.0
        self._has_disk = settings is not None and settings.enabled
        self._memory: dict[bytes, np.ndarray] = {}
        self._rows: object = None
        self._connection: sqlite3.Connection | None = None
        self._inode = 0
        self._lock = threading.Lock()

    def keep_for(self, rows: object) -> None:
        """Forget what other rows left. A vector's last digits depend on its batch, and earlier calls must not show."""
        if rows != self._rows:
            self._memory = {}
            self._rows = rows

    def features(self, identity: str | None, what: str, items: Sequence[Any], compute: Compute) -> np.ndarray:
        """Return [items, width] from memory, then from the disk if there is an `identity`, and then from `compute`."""
        if len(self._memory) > self.most:
            self._memory = {}
        context = [identity, what]
        keys = _keys(context, items)
        missing = {key: item for key, item in zip(keys, items, strict=True) if key not in self._memory}
        # Items of like length need less padding.
        order = sorted(missing, key=lambda key: len(json.dumps(missing[key])))
        with closing(RowProgress("Reading rows", self.show_progress and len(order) > CHUNK, len(order))) as progress:
            for start in range(0, len(order), CHUNK):
                chunk = order[start : start + CHUNK]
                some = [missing[key] for key in chunk]
                found = self.vectors(context, some, compute) if identity else compute(some)
                self._memory.update(zip(chunk, np.array(found, np.float32), strict=True))
                progress.advance(len(chunk))
        return np.stack([self._memory[key] for key in keys])

    def vectors(self, context: object, items: Sequence[Any], compute: Compute) -> Sequence[np.ndarray]:
        """Return a vector for each item, from the disk or else from `compute`. `context` is all else that decides it.

        A search asks for too many scores, and repeats too few, to keep them in memory.
        """
        if not self._has_disk:
            return compute(items)
        keys = _keys(context, items)
        known = self._attempt(_read, keys) or {}
        self.disk_hits += len(known)
        if missing := {key: item for key, item in zip(keys, items, strict=True) if key not in known}:
            fresh = dict(zip(missing, compute(list(missing.values())), strict=True))
            if self.writes and all(np.isfinite(each).all() for each in fresh.values()):
                self._attempt(_write, fresh, self.max_bytes)
            known |= fresh
        return [known[key] for key in keys]

    def texts(self, context: object, items: Sequence[Any], compute: Compute) -> list[list[str]]:
        """This is `vectors` for lists of texts. Each byte of a list's JSON takes one entry of a vector."""

        def encoded(some: Any) -> list[np.ndarray]:
            return [np.frombuffer(json.dumps(texts).encode(), np.uint8) for texts in compute(some)]

        return [json.loads(each.astype(np.uint8).tobytes()) for each in self.vectors(context, items, encoded)]

    def close(self) -> None:
        if self._connection is not None:
            with suppress(sqlite3.Error):
                self._connection.close()
            self._connection = None

    def _attempt(self, action: Callable[..., Any], *arguments: Any) -> Any:
        if not self._has_disk:
            return None
        try:
            try:
                with self._lock:
                    return action(self._connection or self._open(), *arguments)
            except sqlite3.DatabaseError as error:
                code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
                if code not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
                    raise
                self._set_aside(error)
        except (OSError, sqlite3.Error) as error:
            log.warning("Cannot use the score cache %s (%s). Going on without it.", self.path, error)
            self.close()
            self._has_disk = False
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
            # Waiting for the disk is not worth it. After a power cut, the checksums show any damage.
            connection.execute("PRAGMA synchronous=OFF")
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


def _keys(context: object, items: Sequence[Any]) -> list[bytes]:
    salt = hashlib.blake2b(json.dumps(context).encode()).digest()
    return [hashlib.blake2b(json.dumps(each).encode(), digest_size=16, key=salt).digest() for each in items]


def _read(connection: sqlite3.Connection, keys: Sequence[bytes]) -> dict[bytes, np.ndarray]:
    found = {}
    stale = []
    now = int(time.time())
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


def _write(connection: sqlite3.Connection, vectors: dict[bytes, np.ndarray], max_bytes: int) -> None:
    """Add the vectors, and then drop the least recently used quarter until the file fits."""
    values = {key: vector.astype("<f4").tobytes() for key, vector in vectors.items()}
    rows = [(key, value, zlib.crc32(key + value), int(time.time())) for key, value in values.items()]
    with connection:
        connection.executemany("INSERT OR IGNORE INTO scores VALUES (?, ?, ?, ?)", rows)
    size = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
    oldest = "SELECT rowid FROM scores ORDER BY used, rowid LIMIT (SELECT count(*) / 4 + 1 FROM scores)"
    while connection.execute(size).fetchone()[0] > max_bytes:
        with connection:
            if not connection.execute(f"DELETE FROM scores WHERE rowid IN ({oldest})").rowcount:
                return
        connection.execute("VACUUM")
