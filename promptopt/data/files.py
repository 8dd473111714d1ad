"""Opening a file, a folder of texts or standard input with the reader for its format."""

import io
import json
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import chardet
from chardet.registry import get_candidates

from promptopt.data.delimited import read_delimited, read_single_quoted
from promptopt.data.examples import split_of
from promptopt.data.grid import read_workbook
from promptopt.data.nested import JSON_START, read_json
from promptopt.data.remarks import counted, explained, listed, quoted
from promptopt.data.table import (
    MAX_FILE_BYTES,
    Line,
    ReadOptions,
    Record,
    Records,
    check_lines,
    check_rows,
    check_size,
    column_names,
    peek,
)
from promptopt.errors import UserError

_JSON = (".json", ".jsonl", ".ndjson")
SUFFIXES = (".csv", ".tsv", ".tab", ".txt", *_JSON, ".parquet", ".xlsx", ".xlsm")
_BY_LINE = (".csv", ".tsv", ".tab", ".txt", ".jsonl", ".ndjson")
_UNREAD = (".pkl", ".pickle", ".xls", ".xml", ".html", ".rtf", ".arrow", ".arff", ".spacy")
_STREAMED_BYTES = 16_000_000  # prediction takes files of any size, so only this much of one decides its encoding
_FIX = "Set data.encoding to the file's encoding, such as cp1252, cp1250 or shift_jis, or save it as UTF-8."
_ENCODINGS = [*(each.name for each in get_candidates(chardet.EncodingEra.MODERN_WEB)), "mac-roman"]
# Text in Cyrillic, Greek, Hebrew, Arabic or Thai has whole words beyond ASCII.
_WITHOUT_OTHER_ALPHABETS = [each for each in _ENCODINGS if not re.fullmatch(r"cp125[1356]|cp874|koi8.*|tis.*", each)]
# A curly quote or a dash, or an accented letter within a word, as UTF-8 spells them.
_UTF8_LATIN = re.compile(rb"\xe2\x80[\x93-\xa6]|[a-z]\xc3[\xa0-\xbf]")


def open_records(path: Path | None, options: ReadOptions) -> Records:
    """Reads standard input when `path` is None. The file is closed when its rows end."""
    source = "standard input" if path is None else str(path)
    with ExitStack() as stack, explained(f"Cannot read {source}", "Check its name and content.", (OSError, ValueError)):
        if path and (records := _read_class_folders(path, options) if path.is_dir() else _read_pair(path, options)):
            return records
        stream = stack.enter_context(path.open("rb")) if path else getattr(sys.stdin, "buffer", None)
        if not isinstance(stream, io.BufferedReader):  # notebooks and test runners replace standard input
            stream = io.BufferedReader(io.BytesIO(stream.read() if stream else sys.stdin.read().encode()))
        head = stream.peek()
        if path and stream.seekable():
            check_size(source, path.stat().st_size if options.labelled else 0)
            head = stream.read(MAX_FILE_BYTES if options.labelled else _STREAMED_BYTES)
            stream.seek(0)
            if options.labelled and path.suffix.lower() in _BY_LINE:
                check_lines(source, head)
        records = _read(stream, head, source, path.suffix.lower() if path else "", options)
        return replace(records, rows=_closing(records.rows, stack.pop_all()))


def entries(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX")))


def _closing(rows: Iterator[Record], stack: ExitStack) -> Iterator[Record]:
    with stack:
        yield from rows


def _read(stream: io.BufferedReader, head: bytes, source: str, suffix: str, options: ReadOptions) -> Records:
    found = identify(head)
    kind = str(found["mime_type"])
    if kind.endswith((".parquet", ".sheet", "/zip")) or suffix == ".parquet":
        read = read_parquet if "parquet" in kind + suffix else read_workbook
        return read(stream if stream.seekable() else io.BytesIO(stream.read()), source, options)
    if suffix in _UNREAD or not kind.startswith(("text/", "application/octet-stream")):
        fix = "Unpack it if it is compressed, or else save its rows as CSV, JSON Lines, xlsx or Parquet."
        raise UserError(f"{source} looks like {suffix if suffix in _UNREAD else kind}, which is not read. {fix}")
    start, lines = peek(decode_lines(stream, source, found["encoding"], options), 20)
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
    read = ((f"{at.parent.name}/{at.name}", "\n".join(read_lines(at, options)).strip(), at.parent.name) for at in texts)
    return Records(str(folder), [], ((n, {"id": n, "text": text, "label": label}) for n, text, label in read), "file")


def _read_pair(path: Path, options: ReadOptions) -> Records | None:
    """X_text.txt with X_labels.txt, line for line, and the class names in mapping.txt. None for any other file."""
    beside, mapping = path.parent / path.name.replace("_text.txt", "_labels.txt"), path.parent / "mapping.txt"
    if beside == path or not options.labelled or not beside.is_file():
        return None
    texts = "\n".join(read_lines(path, options)).rstrip().split("\n")
    labels = matching_lines(beside, len(texts), f"lines of {path.name}", options)
    names = dict(line.split(maxsplit=1) for line in read_lines(mapping, options) if line) if mapping.is_file() else {}
    rows = ({"text": text, "label": names.get(label, label)} for text, label in zip(texts, labels, strict=True))
    return Records(str(path), [], enumerate(rows, 1), "line")


def identify(content: bytes) -> chardet.DetectionDict:
    """The encoding and the media type. DOS tools end a file with Ctrl-Z, which is no part of it."""
    ranked = chardet.detect_all(
        content.removesuffix(b"\x1a"),
        ignore_threshold=True,
        include_encodings=_ENCODINGS if re.search(rb"[\x80-\xff]{3}", content) else _WITHOUT_OTHER_ALPHABETS,
        max_bytes=MAX_FILE_BYTES,
        compat_names=False,
    )
    # A few accents say little, and cp1252 is by far the commonest, so another encoding must lead it clearly.
    found = max(ranked, key=lambda x: 1.5 * x["confidence"] + 0.03 if x["encoding"] == "cp1252" else x["confidence"])
    # UTF-8 with a few foreign lines is not guessed at. Reading it stops at the first of them.
    is_mixed = str(found["encoding"]).startswith(("cp125", "mac")) and _UTF8_LATIN.search(content)
    return {**found, "encoding": "utf-8"} if is_mixed else found


def decode_lines(stream: BinaryIO, source: str, found: str | None, options: ReadOptions) -> Iterator[Line]:
    """Each line ends in `\\n`, whatever the file uses. `found` is the encoding that `identify` gave."""
    # data.encoding covers all of a run's files at once, so it gives way to a file that is marked as Unicode.
    named = None if str(found).startswith(("utf-8-sig", "utf-16", "utf-32")) else options.encoding
    if not (encoding := named or found):
        raise UserError(f"{source} is not a text file. If it is one, set data.encoding.")
    if (named or encoding.startswith("utf")) and not encoding.startswith("utf-8"):
        options.remarks.notes.append(f"Read {source} as {encoding}")
    # A stream whose start is all ASCII gets its encoding from its first line that is not.
    is_open, is_told = not named and encoding == "ascii", bool(named)
    with explained(f"{source} cannot be read as {encoding}", _FIX), ExitStack() as stack:
        text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
        stack.callback(lambda: stream.closed or text.detach())  # the stream may be standard input, so it stays open
        for number, line in enumerate(iter(lambda: text.readline(MAX_FILE_BYTES), ""), 1):
            if not line.isascii():
                if is_open:
                    raw = line.encode("ascii", "surrogateescape")
                    encoding = encoding if is_told else str(identify(raw)["encoding"] or "utf-8")
                    line = raw.decode(encoding, "surrogateescape")
                if re.search("[\udc80-\udcff]", line):
                    raise UserError(f"{source}, line {number} is not valid {encoding}. {_FIX}")
                if not (is_told or encoding.startswith("utf")):
                    sign = quoted(re.findall(r".{0,15}[^\0-\x7f].{0,20}", line)[0])
                    check = f"If {sign} in line {number} looks wrong, set data.encoding."
                    options.remarks.warnings.append(f"{source} is not UTF-8, and was read as {encoding}. {check}")
                is_told = True
            yield number, line.lstrip("\ufeff").rstrip("\n\x1a") + "\n"  # joined files have a mark at each seam


def read_lines(path: Path, options: ReadOptions) -> list[str]:
    """Every line, empty ones too, since such files match each other line for line."""
    with explained(f"Cannot read {path}", "Check the file and its name."):
        check_size(str(path), path.stat().st_size)
        content = path.read_bytes()
    lines = list(decode_lines(io.BytesIO(content), str(path), identify(content)["encoding"], options))
    check_rows(str(path), len(lines))
    return [text.strip() for _, text in lines]


def matching_lines(path: Path, count: int, what: str, options: ReadOptions) -> list[str]:
    """One line for each of `count` things. Empty lines after those do not count."""
    lines = read_lines(path, options)
    if len(lines) < count or any(lines[count:]):
        raise UserError(f"{path} has {counted(len(lines), 'line')}, but it needs one for each of the {count:,} {what}.")
    return lines[:count]


def read_parquet(stream: BinaryIO, source: str, options: ReadOptions) -> Records:
    import pyarrow.parquet

    failure = f"{source} cannot be read as Parquet", "Write or download it again."
    with explained(*failure):
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        columns, names = column_names(file.schema_arrow.names), {}
    if options.labelled:
        check_rows(source, file.metadata.num_rows)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        check_size(source, sum(group.total_byte_size for group in groups), unpacked=True)
    with suppress(TypeError, KeyError, ValueError, AttributeError):
        features = json.loads(file.schema_arrow.metadata[b"huggingface"])["info"]["features"]
        names = {column: list(map(str, kind["names"])) for column, kind in features.items() if "names" in kind}

    def records() -> Iterator[Record]:
        with explained(*failure):
            batches = file.iter_batches(batch_size=512, use_threads=False)
            rows = (row for batch in batches for row in zip(*(each.to_pylist() for each in batch.columns), strict=True))
            yield from enumerate((dict(zip(columns, row, strict=True)) for row in rows), 1)

    return Records(source, columns, records(), class_names=names)
