"""Opening a file, a folder of texts or standard input with the reader for its format."""

import io
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from promptopt.data.binary_files import read_parquet, read_workbook
from promptopt.data.delimited import read_delimited, read_single_quoted
from promptopt.data.examples import split_of
from promptopt.data.json_records import JSON_START, read_json
from promptopt.data.limits import MAX_FILE_BYTES, check_lines, check_size
from promptopt.data.lines import decode_lines, identify, matching_lines, read_lines
from promptopt.data.records import Reading, Record, Records, peek
from promptopt.data.remarks import explained, listed
from promptopt.errors import UserError

_JSON = (".json", ".jsonl", ".ndjson")
SUFFIXES = (".csv", ".tsv", ".tab", ".txt", *_JSON, ".parquet", ".xlsx", ".xlsm")
_BY_LINE = (".csv", ".tsv", ".tab", ".txt", ".jsonl", ".ndjson")
_UNREAD = (".pkl", ".pickle", ".xls", ".xml", ".html", ".rtf", ".arrow", ".arff", ".spacy")
_STREAMED_BYTES = 16_000_000  # prediction takes files of any size, so only this much of one decides its encoding


def open_records(path: Path | None, reading: Reading) -> Records:
    """Reads standard input when `path` is None. The file is closed when its rows end."""
    source = "standard input" if path is None else str(path)
    with ExitStack() as stack, explained(f"Cannot read {source}", "Check its name and content.", (OSError, ValueError)):
        if path and (records := _read_class_folders(path, reading) if path.is_dir() else _read_pair(path, reading)):
            return records
        stream = stack.enter_context(path.open("rb")) if path else getattr(sys.stdin, "buffer", None)
        if not isinstance(stream, io.BufferedReader):  # notebooks and test runners replace standard input
            stream = io.BufferedReader(io.BytesIO(stream.read() if stream else sys.stdin.read().encode()))
        head = stream.peek()
        if path and stream.seekable():
            check_size(source, path.stat().st_size if reading.labelled else 0)
            head = stream.read(MAX_FILE_BYTES if reading.labelled else _STREAMED_BYTES)
            stream.seek(0)
            if reading.labelled and path.suffix.lower() in _BY_LINE:
                check_lines(source, head)
        records = _read(stream, head, source, path.suffix.lower() if path else "", reading)
        return replace(records, rows=_closing(records.rows, stack.pop_all()))


def entries(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX")))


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
    if suffix in _JSON or JSON_START.match(first):
        return read_json(lines, source, reading)
    return (read_single_quoted if reading.single_quotes else read_delimited)(lines, source, suffix, reading)


def _read_class_folders(folder: Path, reading: Reading) -> Records:
    """A row for each text file, labelled by the folder that it is in."""
    paths = [path for each in entries(folder) if each.is_dir() for path in entries(each)]
    texts = [path for path in paths if path.is_file() and path.suffix.lower() in ("", ".txt", ".text", ".md", ".eml")]
    if 2 * len(texts) <= len(paths) or any(split_of(path.parent.name) for path in paths):
        problem = f"{folder} holds {listed([each.name for each in entries(folder)]) or 'nothing'}"
        fix = "Set data.dir to a folder with a train file, data.hub to one in the hub's layout, or name one file."
        raise UserError(f"{problem}, and not a folder of text files for each class. {fix}")
    if others := sorted(str(path.relative_to(folder)) for path in set(paths) - set(texts)):
        reading.remarks.warnings.append(f"{folder}: read only the text files, and not {listed(others)}")
    read = ((f"{at.parent.name}/{at.name}", "\n".join(read_lines(at, reading)).strip(), at.parent.name) for at in texts)
    return Records(str(folder), [], ((n, {"id": n, "text": text, "label": label}) for n, text, label in read), "file")


def _read_pair(path: Path, reading: Reading) -> Records | None:
    """X_text.txt with X_labels.txt, line for line, and the class names in mapping.txt. None for any other file."""
    beside, mapping = path.parent / path.name.replace("_text.txt", "_labels.txt"), path.parent / "mapping.txt"
    if beside == path or not reading.labelled or not beside.is_file():
        return None
    texts = "\n".join(read_lines(path, reading)).rstrip().split("\n")
    labels = matching_lines(beside, len(texts), f"lines of {path.name}", reading)
    names = dict(line.split(maxsplit=1) for line in read_lines(mapping, reading) if line) if mapping.is_file() else {}
    rows = ({"text": text, "label": names.get(label, label)} for text, label in zip(texts, labels, strict=True))
    return Records(str(path), [], enumerate(rows, 1), "line")
