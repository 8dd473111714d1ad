"""Opening a file, or standard input, with the reader for its format."""

import io
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from promptopt.data.delimited import read_delimited
from promptopt.data.folders import read_class_folders
from promptopt.data.json_records import read_json, starts_json
from promptopt.data.limits import MAX_FILE_BYTES, check_size
from promptopt.data.lines import decode_lines, identify
from promptopt.data.parquet import read_parquet
from promptopt.data.records import PIPE_SAMPLE_ROWS, Reading, Record, Records, peek
from promptopt.data.workbook import read_workbook
from promptopt.errors import UserError

_JSON = (".json", ".jsonl", ".ndjson")
SUFFIXES = (".csv", ".tsv", ".tab", ".txt", *_JSON, ".parquet", ".xlsx", ".xlsm")
_UNREAD = (".pkl", ".pickle", ".xls", ".xml", ".html", ".rtf", ".arrow", ".arff", ".spacy")
# Prediction takes files of any size, so only this much of one decides its encoding.
_STREAMED_BYTES = 16_000_000


def open_records(path: Path | None, reading: Reading) -> Records:
    """Reads standard input when `path` is None. The file is closed when its rows end."""
    source = "standard input" if path is None else str(path)
    with ExitStack() as stack:
        try:
            if path and path.is_dir():
                if records := read_class_folders(path, reading):
                    return records
                raise UserError(
                    f"{path} is a folder, but not one of class folders. Set data.dir={path}, or name a file."
                )
            if path and reading.labelled:
                check_size(source, path.stat().st_size)
            stream = stack.enter_context(path.open("rb")) if path else _standard_input()
            if path and stream.seekable():
                head = stream.read(MAX_FILE_BYTES if reading.labelled else _STREAMED_BYTES)
                stream.seek(0)
            else:
                head, reading = stream.peek(), replace(reading, sample_rows=PIPE_SAMPLE_ROWS)
            records = _read(stream, head, source, path.suffix.lower() if path else "", reading)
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


def _read(stream: io.BufferedReader, head: bytes, source: str, suffix: str, reading: Reading) -> Records:
    found = identify(head)
    kind = str(found["mime_type"])
    if kind.endswith((".parquet", ".sheet", "/zip")) or suffix == ".parquet":
        read = read_parquet if "parquet" in kind + suffix else read_workbook
        return read(stream if stream.seekable() else io.BytesIO(stream.read()), source, reading)
    if suffix in _UNREAD or not kind.startswith(("text/", "application/octet-stream")):
        fix = "Unpack it if it is compressed, or else save its rows as CSV, JSON Lines, xlsx or Parquet."
        raise UserError(f"{source} looks like {suffix if suffix in _UNREAD else kind}, which is not read. {fix}")
    start, lines = peek(decode_lines(stream, source, found["encoding"], reading), 20)
    if start and start[0][1].strip().lower() in {"```", "```text", *(f"```{each[1:]}" for each in SUFFIXES)}:
        lines = (line for line in lines if not line[1].startswith("```"))  # the fence of a Markdown code block
    first = next((text for _, text in start if text.strip() and not text.startswith(("//", "```"))), "")
    if suffix in _JSON or starts_json(first):
        return read_json(lines, source, reading)
    return read_delimited(lines, source, suffix, reading)
