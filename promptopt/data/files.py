"""Opening a file, a folder of texts or standard input with the reader for its format."""

import io
import json
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import chardet

from promptopt.data.delimited import read_delimited, read_single_quoted
from promptopt.data.examples import split_of
from promptopt.data.grid import read_workbook
from promptopt.data.nested import JSON_START, read_json
from promptopt.data.remarks import counted, explained, listed, quoted
from promptopt.data.table import (
    MAX_FILE_BYTES,
    MAX_ROWS,
    MAX_STORED_ROW,
    Line,
    ReadOptions,
    Record,
    Records,
    check_length,
    check_rows,
    check_size,
    column_names,
    peek,
    unpacked_bytes,
)
from promptopt.errors import UserError

_JSON = (".json", ".jsonl", ".ndjson")
SUFFIXES = (".csv", ".tsv", ".tab", ".txt", *_JSON, ".parquet", ".xlsx", ".xlsm")
_BY_LINE = (".csv", ".tsv", ".tab", ".txt", ".jsonl", ".ndjson")
_UNREAD = (".pkl", ".pickle", ".xls", ".xml", ".html", ".rtf", ".arrow", ".arff", ".spacy")
_HEAD_BYTES = 16_000_000  # This much of a file decides its encoding.
_ENCODINGS = """ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be cp1250 cp1251 cp1252 cp1253
cp1254 cp1255 cp1256 cp1257 cp874 koi8-r mac-roman cp932 euc-jp gb18030 big5 cp949"""
_SET_ENCODING = "Set data.encoding to the file's encoding, such as cp1252, cp1250 or shift_jis, or save it as UTF-8."


def open_records(path: Path | None, options: ReadOptions) -> Records:
    """This reads standard input when `path` is None. The file is closed when its rows end."""
    source = "standard input" if path is None else str(path)
    with ExitStack() as stack, explained(f"Cannot read {source}", "Check its name and content.", (OSError, ValueError)):
        if path and (records := _read_class_folders(path, options) if path.is_dir() else _read_pair(path, options)):
            return records
        stream = stack.enter_context(path.open("rb")) if path else getattr(sys.stdin, "buffer", None)
        if not isinstance(stream, io.BufferedReader):  # Notebooks and test runners replace standard input.
            stream = io.BufferedReader(io.BytesIO(stream.read() if stream else sys.stdin.read().encode()))
        head = stream.peek()
        size = path.stat().st_size if path else 0
        suffix = path.suffix.lower() if path else ""
        if path and stream.seekable():
            check_size(source, size if options.labelled else 0)
            head = stream.read(_HEAD_BYTES)
            if options.labelled and suffix in _BY_LINE:
                _check_line_count(stream, source, head)
            stream.seek(0)
        records = _read(stream, head, size, source, suffix, options)
        return replace(records, rows=_closing(records.rows, stack.pop_all()))


def entries(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX")))


def _closing(rows: Iterator[Record], stack: ExitStack) -> Iterator[Record]:
    with stack:
        yield from rows


def _check_line_count(stream: BinaryIO, source: str, head: bytes) -> None:
    """A text file with too many rows is refused at once, where parsing them all would take half a minute."""
    count = head.count(b"\n") + sum(chunk.count(b"\n") for chunk in iter(lambda: stream.read(_HEAD_BYTES), b""))
    if count >= MAX_ROWS and not head.lstrip().startswith((b"[", b"{\n", b"{\r")):
        is_json = head.lstrip().startswith(b"{")
        stream.seek(0)
        lines = stream if is_json else io.BytesIO(re.sub(rb'"[^"]*"', b"x", stream.read()))
        filled = sum(1 for line in lines if line.strip(b" ,;\t\r\n\0"))
        check_rows(source, filled if is_json else filled - 1)


def _read(stream: BinaryIO, head: bytes, size: int, source: str, suffix: str, options: ReadOptions) -> Records:
    found = _detect(head)
    kind = str(found["mime_type"])
    if kind.endswith((".parquet", ".sheet", "/zip")) or suffix == ".parquet":
        read = read_parquet if "parquet" in kind + suffix else read_workbook
        return read(stream if stream.seekable() else io.BytesIO(stream.read()), source, options)
    if suffix in _UNREAD or not kind.startswith(("text/", "application/octet-stream")):
        fix = "Unpack it if it is compressed, or else save its rows as CSV, JSON Lines, xlsx or Parquet."
        raise UserError(f"{source} looks like {suffix if suffix in _UNREAD else kind}, which is not read. {fix}")
    encoding = _encoding(found, head, source, options)
    # A JSON document may be one long line. In any other file, a line is at most one row.
    is_document = head.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \r\n").startswith((b"[", b"{")) and suffix not in _BY_LINE
    longest = MAX_FILE_BYTES if is_document and size <= MAX_FILE_BYTES else MAX_STORED_ROW
    start, lines = peek(_decode(stream, source, encoding, longest), 20)
    if start and start[0][1].strip().lower() in {"```", "```text", *(f"```{each[1:]}" for each in SUFFIXES)}:
        lines = (line for line in lines if not line[1].startswith("```"))  # the fence of a Markdown code block
    first = next((text for _, text in start if text.strip() and not text.startswith(("//", "```"))), "")
    if suffix in _JSON or JSON_START.match(first):
        return read_json(lines, source, options)
    return (read_single_quoted if options.single_quotes else read_delimited)(lines, source, suffix, options)


def _read_class_folders(folder: Path, options: ReadOptions) -> Records:
    """A row for each text file, labelled by the folder that it is in."""
    paths = [path for each in entries(folder) if each.is_dir() for path in entries(each)]
    texts = [path for path in paths if path.is_file() and path.suffix.lower() in ("", ".txt", ".text", ".md", ".eml")]
    if 2 * len(texts) <= len(paths) or any(split_of(path.parent.name) for path in paths):
        problem = f"{folder} holds {listed([each.name for each in entries(folder)]) or 'nothing'}"
        fix = "Set data.dir to a folder with a train file, data.hub to one in the hub's layout, or name one file."
        raise UserError(f"{problem}, and not a folder of text files for each class. {fix}")
    if others := sorted(str(path.relative_to(folder)) for path in set(paths) - set(texts)):
        options.remarks.warnings.append(f"{folder}: read only the text files, and not {listed(others)}")
    read = ((f"{at.parent.name}/{at.name}", "\n".join(map(str.strip, read_lines(at, options))), at) for at in texts)
    rows = ((name, {"id": name, "text": text.strip(), "label": at.parent.name}) for name, text, at in read)
    return Records(str(folder), [], rows, "file")


def _read_pair(path: Path, options: ReadOptions) -> Records | None:
    """X_text.txt with X_labels.txt, line for line, and the class names in mapping.txt. None for any other file."""
    beside = path.parent / path.name.replace("_text.txt", "_labels.txt")
    mapping = path.parent / "mapping.txt"
    if beside == path or not options.labelled or not beside.is_file():
        return None
    texts = "\n".join(map(str.strip, read_lines(path, options))).rstrip().split("\n")
    labels = matching_lines(beside, len(texts), f"lines of {path.name}", options)
    listing = read_lines(mapping, options) if mapping.is_file() else []
    names = dict(line.strip().split(maxsplit=1) for line in listing if line.strip())
    rows = ({"text": text, "label": names.get(label, label)} for text, label in zip(texts, labels, strict=True))
    return Records(str(path), [], enumerate(rows, 1), "line")


def _detect(head: bytes) -> chardet.DetectionDict:
    return chardet.detect(
        head, max_bytes=_HEAD_BYTES, include_encodings=_ENCODINGS.split(), no_match_encoding=None, compat_names=False
    )


def _encoding(found: chardet.DetectionDict, head: bytes, source: str, options: ReadOptions) -> str:
    """data.encoding covers all of a run's files at once, so it gives way where a file is Unicode."""
    guess = found["encoding"] or ""
    if options.encoding and not guess.startswith("utf"):
        options.remarks.notes.append(f"Read {source} as {options.encoding}")
        return options.encoding
    if guess.startswith(("ascii", "utf-8")):
        return "utf-8"
    if guess.startswith("utf"):
        options.remarks.notes.append(f"Read {source} as {guess}")
        return guess
    if not guess and found["confidence"]:
        raise UserError(f"{source} is not a text file. If it is one, set data.encoding.")
    unusual = [(number, line) for number, line in enumerate(head.splitlines(), 1) if not line.isascii()]
    in_utf8 = {number for number, line in unusual if line.decode(errors="ignore").encode() == line}
    if in_utf8 and (others := dict(unusual).keys() - in_utf8):
        problem = f"{source} mixes encodings: line {min(in_utf8)} is UTF-8, and line {min(others)} is not"
        raise UserError(f"{problem}. Save all of it as UTF-8. If it has only one after all, set data.encoding.")
    # Ids and dates lower the confidence in any encoding, so the library's own default does not need it.
    if guess != "cp1252" and found["confidence"] <= chardet.MINIMUM_THRESHOLD:
        raise UserError(f"{source} is not UTF-8, and its encoding cannot be told for sure. {_SET_ENCODING}")
    for number, line in unusual[:1]:
        check = f"If line {number}, {quoted(line.decode(guess, 'replace'), 200)}, looks wrong, set data.encoding."
        options.remarks.warnings.append(f"{source} is not UTF-8, and was read as {guess}. {check}")
    return guess


def _decode(stream: BinaryIO, source: str, encoding: str, longest: int) -> Iterator[Line]:
    """Each line ends in `\\n`, whatever the file uses."""
    with explained(f"{source} cannot be read as {encoding}", _SET_ENCODING), ExitStack() as stack:
        text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
        stack.callback(lambda: stream.closed or text.detach())  # The stream may be standard input, so it stays open.
        for number, line in enumerate(iter(lambda: text.readline(longest + 1), ""), 1):
            starts = range(0, len(line) - MAX_STORED_ROW, MAX_STORED_ROW)
            if len(line) > longest or any(line.find('"', at, at + MAX_STORED_ROW) < 0 for at in starts):
                check_length(f"{source}, line {number}", len(line))
            if not line.isascii() and re.search("[\udc80-\udcff]", line):
                problem = f"{source}, line {number} is not valid {encoding}: the file has another, or mixes encodings"
                raise UserError(f"{problem}. {_SET_ENCODING}")
            # Joined files have a byte-order mark at each seam, and DOS tools end a file with Ctrl-Z.
            yield number, line.lstrip("\ufeff").rstrip("\n\x1a") + "\n"


def read_lines(path: Path, options: ReadOptions) -> list[str]:
    """This returns every line, empty ones too, since such files match each other line for line."""
    with explained(f"Cannot read {path}", "Check the file and its name."), path.open("rb") as file:
        check_size(str(path), path.stat().st_size)
        stream = file if file.seekable() else io.BytesIO(file.read())
        head = stream.read(_HEAD_BYTES)
        stream.seek(0)
        lines = _decode(stream, str(path), _encoding(_detect(head), head, str(path), options), MAX_STORED_ROW)
        texts = [text.removesuffix("\n") for _, text in islice(lines, MAX_ROWS + 1)]
    check_rows(str(path), len(texts))
    return texts


def matching_lines(path: Path, count: int, what: str, options: ReadOptions) -> list[str]:
    """One line for each of `count` things. Empty lines after those do not count."""
    lines = [line.strip() for line in read_lines(path, options)]
    if len(lines) < count or any(lines[count:]):
        raise UserError(f"{path} has {counted(len(lines), 'line')}, but it needs one for each of the {count:,} {what}.")
    return lines[:count]


def read_parquet(stream: BinaryIO, source: str, options: ReadOptions) -> Records:
    import pyarrow.parquet

    failure = f"{source} cannot be read as Parquet", "Write or download it again."
    with explained(*failure):
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        check_rows(source, file.metadata.num_rows if options.labelled else 0)
        sizes = [_unpacked_size(stream, file.metadata, group, source) for group in range(file.num_row_groups)]
        check_size(source, sum(sizes) if options.labelled else max(sizes, default=0), unpacked=True)
    columns = column_names(file.schema_arrow.names)
    names = {}
    with suppress(TypeError, KeyError, ValueError, AttributeError):
        features = json.loads(file.schema_arrow.metadata[b"huggingface"])["info"]["features"]
        names = {column: list(map(str, kind["names"])) for column, kind in features.items() if "names" in kind}

    def rows() -> Iterator[dict[str, Any]]:
        # No row is larger than its group, so this bounds the memory of a batch.
        batch_size = min(max(MAX_FILE_BYTES // max([1, *sizes]), 1), 512)
        with explained(*failure):
            for batch in file.iter_batches(batch_size, use_threads=False):
                if batch.nbytes > MAX_STORED_ROW * len(batch):
                    check_length(f"A row of {source}", batch.nbytes)
                yield from batch.rename_columns(columns).to_pylist()

    return Records(source, columns, enumerate(rows(), 1), class_names=names)


def _unpacked_size(stream: BinaryIO, metadata: Any, group: int, source: str) -> int:
    """Parquet stores a repeated value once, so the size that a row group states may be a millionth of the real one."""
    import pyarrow.parquet

    size = metadata.row_group(group).total_byte_size
    for index in range(metadata.num_columns):
        chunk = metadata.row_group(group).column(index)
        size += chunk.num_values * max(metadata.schema.column(index).length, 8)
        check_size(source, size, unpacked=True)
        if chunk.total_uncompressed_size > MAX_STORED_ROW * max(chunk.num_values, 1):
            check_length(f"A row of {source}", chunk.total_uncompressed_size)
        if chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page:
            file = pyarrow.parquet.ParquetFile(stream, metadata=metadata, read_dictionary=[chunk.path_in_schema])
            column = file.reader.read_row_group(group, column_indices=[index], use_threads=False).column(0)
            size += sum(map(unpacked_bytes, column.chunks))
    return int(size)
