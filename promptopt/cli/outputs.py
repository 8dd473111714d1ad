"""`predict` writes its answers as lines, to the standard output or to a file that a later job can go on with."""

import json
import logging
import os
import shutil
import zlib
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from tqdm import tqdm

from promptopt.data.examples import counted
from promptopt.data.sources import InputRow
from promptopt.data.table import cell_text
from promptopt.errors import UserError
from promptopt.predictor import Answer
from promptopt.runs.export import Export
from promptopt.runs.folder import locked
from promptopt.runs.formatting import csv_line
from promptopt.runs.loading import Asking
from promptopt.runs.records import Record
from promptopt.runs.storage import private, read_record, to_json, write_atomically, writing

log = logging.getLogger(__name__)

NEAREST = [f"nearest_{rank}{part}" for rank in (1, 2, 3) for part in ("", "_label")]


def added_columns(export: Export, asking: Asking, student: bool) -> list[str]:
    wanted = {"prediction": export.predicts, "prompt": export.policy} | {f"p_{label}": True for label in export.labels}
    wanted |= dict.fromkeys(NEAREST, asking.explain) | {"cut": True, "by_student": student}
    return [name for name, is_wanted in wanted.items() if is_wanted]


def _cells(answer: Answer) -> dict[str, Any]:
    nearest = dict.fromkeys(NEAREST, "") | dict(zip(NEAREST, chain(*answer.nearest), strict=False))
    was_judged = answer.unanswered in (None, "confidence", "scope")
    probabilities = {f"p_{label}": round(p, 6) if was_judged else None for label, p in answer.probabilities.items()}
    return vars(answer) | probabilities | nearest


class RowFormat:
    """It turns the input's rows and their answers into lines of CSV or JSON."""

    def __init__(self, as_json: bool, columns: Sequence[str], added: Sequence[str]) -> None:
        self._as_json = as_json
        self._columns = columns
        self._added = added
        # An earlier prediction in the input is kept, under another name.
        self._renamed = {column: _free_name(column, [*columns, *added]) for column in added}
        self.header = "" if as_json else csv_line([*(self._renamed.get(name, name) for name in columns), *added])

    def checked(self, row: InputRow) -> InputRow:
        if not self._as_json and (late := set(row.cells) - set(self._columns)):
            raise UserError(f"The column {min(late)!r} first appears far into the file. Use --format jsonl.")
        return row

    def line(self, row: InputRow, answer: Answer) -> str:
        found = _cells(answer)
        added = {name: found[name] for name in self._added}
        if self._as_json:
            kept = {self._renamed.get(name, name): cell for name, cell in row.cells.items()}
            return json.dumps(kept | added, ensure_ascii=False, default=str) + "\n"
        cells = (json.dumps(cell) if isinstance(cell, bool) else cell for cell in added.values())
        cells = ("; ".join(cell) if isinstance(cell, list) else cell for cell in cells)
        return csv_line([*(cell_text(row.cells.get(name)) for name in self._columns), *cells])


class Printed:
    """The rows go to the standard output, where nothing is kept for a later start."""

    rows = 0

    def __init__(self, header: str) -> None:
        self.add(header, 0)

    def add(self, text: str, rows: int) -> None:
        with tqdm.external_write_mode():
            print(text, end="", flush=True)
        self.rows += rows

    def finish(self) -> None:
        """Nothing is left to do."""


class JobState(Record):
    """An output file starts with `size` bytes that have this `checksum`. With all of `pending`, it has `rows` rows."""

    format: Literal[2] = 2
    # Everything that decides the output, by the name that an error gives it.
    job: dict[str, str]
    rows: int
    size: int
    checksum: int
    pending: str


class OutputFile(Printed):
    """The file is only ever added to. Each chunk is put in a journal first, so one that was cut short can be ended."""

    def __init__(self, path: Path, job: dict[str, str], header: str, stack: ExitStack) -> None:
        """It holds the file, and a lock, until `stack` closes."""
        folder = path.parent / f".{path.name}.job"
        # What the models made of the rows that teach a student is kept here.
        self.cache = folder / "cache"
        self._journal_file = folder / "journal.json"
        self._path = path
        self._job = job
        self._size = 0
        self._checksum = 0
        if path.exists() and (not path.is_file() or (path.stat().st_size and not self._journal_file.exists())):
            raise UserError(f"{path} already exists, and predict never overwrites anything. Choose another --output.")
        stack.enter_context(locked(folder))
        with writing(path):
            self._file = stack.enter_context(open(path, "a+b", buffering=0, opener=private))  # noqa: SIM115
            if path.stat().st_size:
                self._go_on(read_record(self._journal_file, JobState))
                return
        self.add(header, 0)

    def add(self, text: str, rows: int) -> None:
        content = text.encode(errors="backslashreplace")
        journal = JobState(
            job=self._job, rows=self.rows + rows, size=self._size, checksum=self._checksum, pending=content.decode()
        )
        write_atomically(self._journal_file, to_json(journal))
        self._append(content)
        self.rows += rows

    def finish(self) -> None:
        """Leave none of the user's texts beside the output."""
        self.add("", 0)
        shutil.rmtree(self.cache, ignore_errors=True)
        log.info(f"{self._path} is complete, with {counted(self.rows, 'row')}.")

    def _go_on(self, journal: JobState) -> None:
        fix = "Choose another --output, or delete that file to start again."
        if changed := [name for name, value in self._job.items() if journal.job.get(name) != value]:
            raise UserError(f"The {changed[0]} has changed since {self._path} was begun. {fix}")
        self._file.seek(0)
        while block := self._file.read(min(2**20, journal.size - self._size)):
            self._count(block)
        pending = journal.pending.encode()
        tail = self._file.read(len(pending) + 1)
        if (self._size, self._checksum) != (journal.size, journal.checksum) or not pending.startswith(tail):
            raise UserError(f"{self._path} is not as predict left it. {fix}")
        self._count(tail)
        self._append(pending[len(tail) :])
        self.rows = journal.rows
        log.info(f"{self._path} already has {counted(self.rows, 'row')}.")

    def _append(self, content: bytes) -> None:
        self._count(content)
        with writing(self._path):
            while content:
                content = content[self._file.write(content) :]
            os.fsync(self._file.fileno())

    def _count(self, content: bytes) -> None:
        self._size += len(content)
        self._checksum = zlib.crc32(content, self._checksum)


def _free_name(column: str, taken: list[str]) -> str:
    return _free_name(f"input_{column}", taken) if column in taken else column
