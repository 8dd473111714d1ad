"""Opening a file, or standard input, with the reader that its content calls for."""

import io
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from promptopt.data.decoding import Line, decode_lines
from promptopt.data.delimited import read_delimited
from promptopt.data.json_files import read_json, starts_json
from promptopt.data.limits import check_rows, check_size
from promptopt.data.parquet import read_parquet
from promptopt.data.records import PIPE_SAMPLE_ROWS, Reading, Record, Records
from promptopt.data.workbook import read_workbook
from promptopt.errors import UserError

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
SUFFIXES = (".csv", ".tsv", ".tab", ".txt", *_JSON_SUFFIXES, ".parquet", ".xlsx", ".xlsm")

_REFUSED = {
    b"\xd0\xcf\x11\xe0": "is an old (.xls) or password-protected workbook. Save it as plain xlsx or CSV",
    b"\x1f\x8b": "is compressed with gzip. Unpack it first",
    b"\xfd7zXZ": "is compressed with xz. Unpack it first",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd. Unpack it first",
    b"%PDF-": "is a PDF. Export the table as CSV or xlsx",
    b"{\\rtf": "is rich text. Save it as plain text",
    b"\x80\x04": "is a pickle, which is never loaded. Save it as CSV or Parquet",
    b"\x80\x05": "is a pickle, which is never loaded. Save it as CSV or Parquet",
    b"ARROW1": "is an Arrow file. Save it as Parquet",
    b"\xff\xff\xff\xff": "is an Arrow file. Set data.dir to its `datasets` folder, or save it as Parquet",
    b"SQLite format 3": "is a database. Export the table as CSV",
    b"<!DOCTYPE html": "is a web page. Download the data file itself",
    b"<!doctype html": "is a web page. Download the data file itself",
    b"<?xml": "is XML. Save it as CSV or xlsx",
    b"version https://git-lfs": "is a Git LFS pointer. Fetch the data with `git lfs pull`",
}


def open_records(path: Path | None, reading: Reading) -> Records:
    """Reads standard input when `path` is None. The file is closed when its rows end."""
    source = "standard input" if path is None else str(path)
    with ExitStack() as stack:
        try:
            if path is None:
                stream = _standard_input()
            else:
                if reading.labelled:
                    check_size(source, path.stat().st_size)
                stream = stack.enter_context(path.open("rb"))
            if path is None or not stream.seekable():
                reading = replace(reading, sample_rows=PIPE_SAMPLE_ROWS)
            records = _read(stream, source, path.suffix.lower() if path else "", reading, stack)
        except OSError as error:
            raise UserError(f"Cannot read {source}: {error.strerror or error}.") from None
        return replace(records, rows=_closing(records.rows, stack.pop_all()))


def _standard_input() -> io.BufferedReader:
    stream = getattr(sys.stdin, "buffer", None)
    if isinstance(stream, io.BufferedReader):
        return stream
    # Notebooks and test runners put other objects there.
    return io.BufferedReader(io.BytesIO(stream.read() if stream else sys.stdin.read().encode()))


def _closing(rows: Iterator[Record], stack: ExitStack) -> Iterator[Record]:
    with stack:
        yield from rows


def _read(stream: io.BufferedReader, source: str, suffix: str, reading: Reading, stack: ExitStack) -> Records:
    head = stream.peek(32)
    for mark, problem in _REFUSED.items():
        if head.startswith(mark):
            raise UserError(f"{source} {problem}.")
    if head.startswith(b"PK\x03\x04"):
        return read_workbook(_seekable(stream, stack), source, reading)
    if head.startswith(b"PAR1\x15") or suffix == ".parquet":
        return read_parquet(_seekable(stream, stack), source, reading)
    if reading.labelled and suffix != ".json" and stream.seekable():
        _count_rows(stream, source)
    lines = _unfenced(decode_lines(stream, source, reading))
    first = next((line for line in lines if line[1].strip()), None)
    if first is None:
        return Records(source, [], iter(()), is_json=suffix in _JSON_SUFFIXES)
    start = [first]
    while start[-1][1].startswith("//") and len(start) < 20 and (line := next(lines, None)):
        start.append(line)
    read = read_json if suffix in _JSON_SUFFIXES or starts_json(start[-1][1]) else read_delimited
    return read(chain(start, lines), source, suffix, reading)


def _count_rows(stream: io.BufferedReader, source: str) -> None:
    """Refuses too many rows without parsing them. Line breaks in quotes and empty rows don't count."""
    count = quotes = 0
    while block := stream.read(1 << 20):
        pieces = block.split(b'"')
        outside = b"x".join(pieces[quotes % 2 :: 2]).translate(None, b"\r\t\0 ,;")
        quotes += len(pieces) - 1
        # Less one for the header, or for the row that the block cuts in two.
        count += len(outside.split()) - 1
        check_rows(source, count)
    stream.seek(0)


def _seekable(stream: io.BufferedReader, stack: ExitStack) -> BinaryIO:
    if stream.seekable():
        return stream
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(stream, copy)
    copy.seek(0)
    return copy


def _unfenced(lines: Iterator[Line]) -> Iterator[Line]:
    """Drops the Markdown code fence around data that was copied from a chat or a README."""
    first = next(lines, None)
    if first is None:
        return
    if first[1].strip().lower() not in {"```", *("```" + suffix[1:] for suffix in SUFFIXES), "```text"}:
        yield first
        yield from lines
        return
    held: list[Line] = []
    for line in lines:
        if line[1].strip():
            yield from held
            held = []
        if line[1].strip() == "```" or held:
            held.append(line)
        else:
            yield line
