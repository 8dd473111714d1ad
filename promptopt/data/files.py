"""The rows of a file, of standard input or of a Python object, in any of the formats that are read."""

import io
import json
import re
import sys
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import accumulate, count, islice
from pathlib import Path
from typing import Any, BinaryIO

import chardet

from promptopt.data.examples import counted, listed, quoted
from promptopt.data.grid import GridRow, read_delimited, read_grid, table_start
from promptopt.data.nested import JSON_START, read_json
from promptopt.data.table import (
    MAX_FILE_BYTES,
    MAX_ROWS,
    MAX_STORED_ROW,
    Line,
    ReadOptions,
    Table,
    TableRow,
    cell_text,
    check_length,
    check_rows,
    check_size,
    column_names,
    explained,
    peek,
)
from promptopt.errors import UserError

_BY_LINE = (".csv", ".tsv", ".tab", ".txt", ".jsonl", ".ndjson")
SUFFIXES = (*_BY_LINE, ".json", ".parquet", ".xlsx", ".xlsm")
_UNREAD = (".pkl", ".pickle", ".xls", ".xml", ".html", ".rtf", ".arrow", ".arff", ".spacy")
_HEAD_BYTES = 16_000_000  # This much of a file decides its encoding.
_ENCODINGS = """ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be cp1250 cp1251 cp1252 cp1253
cp1254 cp1255 cp1256 cp1257 cp874 koi8-r mac-roman cp932 euc-jp gb18030 big5 cp949"""
_SET_ENCODING = "Set data.encoding to the file's encoding, such as cp1252, cp1250 or shift_jis, or save it as UTF-8."
_FASTTEXT = re.compile(r"(?<!\S)__label__(\S+)(?: , )?")
_EXCEL_ESCAPE = re.compile(r"_x(00[01][0-9A-F])_")  # Excel stores a control character, such as CR, as `_x000D_`.


def read_file(path: Path | None, table: Table) -> Iterator[TableRow]:
    """Read standard input if `path` is None. The content decides the format, with the suffix as a hint."""
    source = table.source
    suffix = path.suffix.lower() if path else ""
    with explained(f"Cannot read {source}", "Check its name and content.", (OSError, ValueError)), _open(path) as file:
        size = path.stat().st_size if path else 0
        check_size(source, size if table.options.labelled else 0)
        found = _detect(file.peek())
        kind = str(found["mime_type"])
        if kind.endswith((".parquet", ".sheet", "/zip")) or suffix == ".parquet":
            read = _read_parquet if "parquet" in kind + suffix else _read_workbook
            yield from read(file if file.seekable() else io.BytesIO(file.read()), table)
            return
        if suffix in _UNREAD or not kind.startswith(("text/", "application/octet-stream")):
            fix = "Unpack it if it is compressed, or else save its rows as CSV, JSON Lines, xlsx or Parquet."
            raise UserError(f"{source} looks like {suffix if suffix in _UNREAD else kind}, which is not read. {fix}")
        if path and size and table.options.labelled and suffix in _BY_LINE:
            _check_line_count(path.read_bytes(), source)
        # A JSON document may be one long line. In any other file, a line is at most one row.
        is_document = suffix not in _BY_LINE and file.peek().lstrip(b"\xef\xbb\xbf\xff\xfe\0 \r\n")[:1] in b"[{"
        longest = MAX_FILE_BYTES if is_document and size <= MAX_FILE_BYTES else MAX_STORED_ROW
        yield from _read_text(_decode(file, found, table, longest), table, suffix)


def read_lines(path: Path, options: ReadOptions) -> list[str]:
    """Return every line, empty ones too, since such files match each other line for line."""
    with explained(f"Cannot read {path}", "Check the file and its name."), _open(path) as file:
        check_size(str(path), path.stat().st_size)
        lines = _decode(file, _detect(file.peek()), Table(str(path), options), MAX_STORED_ROW)
        texts = [text.removesuffix("\n") for _, text in islice(lines, MAX_ROWS + 1)]
    check_rows(str(path), len(texts))
    return texts


def matching_lines(path: Path, count: int, what: str, options: ReadOptions) -> list[str]:
    """Return one line for each of `count` things. Empty lines after those do not count."""
    lines = [line.strip() for line in read_lines(path, options)]
    if len(lines) < count or any(lines[count:]):
        raise UserError(f"{path} has {counted(len(lines), 'line')}, but it needs one for each of the {count:,} {what}.")
    return lines[:count]


def _open(path: Path | None) -> io.BufferedReader:
    stream: Any = path.open("rb", buffering=_HEAD_BYTES) if path else getattr(sys.stdin, "buffer", None)
    if isinstance(stream, io.BufferedReader):
        return stream
    # Notebooks and test runners replace standard input.
    return io.BufferedReader(io.BytesIO(stream.read() if stream else sys.stdin.read().encode()))


def _check_line_count(content: bytes, source: str) -> None:
    """A text file with too many rows is refused at once, where parsing them all would take half a minute."""
    if content.count(b"\n") > MAX_ROWS and not content.lstrip().startswith((b"[", b"{\n", b"{\r")):
        lines = io.BytesIO(content if content.startswith(b"{") else re.sub(rb'"[^"]*"', b"x", content))
        check_rows(source, sum(1 for line in lines if line.strip(b" ,;\t\r\n\0")) - 1)


def _detect(head: bytes) -> chardet.DetectionDict:
    return chardet.detect(
        head, max_bytes=_HEAD_BYTES, include_encodings=_ENCODINGS.split(), no_match_encoding=None, compat_names=False
    )


def _check_guess(found: chardet.DetectionDict, head: bytes, table: Table) -> None:
    guess = found["encoding"]
    unusual = {number: line for number, line in enumerate(head.splitlines(), 1) if not line.isascii()}
    in_utf8 = {number for number, line in unusual.items() if line.decode(errors="ignore").encode() == line}
    if in_utf8 and (others := unusual.keys() - in_utf8):
        problem = f"{table.source} mixes encodings: line {min(in_utf8)} is UTF-8, and line {min(others)} is not"
        raise UserError(f"{problem}. Save all of it as UTF-8. If it has only one after all, set data.encoding.")
    # Ids and dates lower the confidence in any encoding, so the library's own default does not need it.
    if not guess or (guess != "cp1252" and found["confidence"] <= chardet.MINIMUM_THRESHOLD):
        raise UserError(f"{table.source} is not a text file, or its encoding is unclear. {_SET_ENCODING}")
    for number, line in list(unusual.items())[:1]:
        shown = quoted(line.decode(guess, "replace"), 200)
        table.warn(f"it was read as {guess}. If line {number} ({shown}) looks wrong, set data.encoding.")


def _decode(file: io.BufferedReader, found: chardet.DetectionDict, table: Table, longest: int) -> Iterator[Line]:
    """Yield lines that end in `\\n`. data.encoding covers all of a run's files, so it gives way to Unicode."""
    guess = found["encoding"] or ""
    encoding = guess if guess.startswith("utf") else table.options.data.encoding or guess.replace("ascii", "utf-8")
    if not (table.options.data.encoding or encoding.startswith("utf")):
        _check_guess(found, file.peek(), table)
    elif not encoding.startswith("utf-8"):
        table.note(f"read as {encoding}")
    with explained(f"{table.source} cannot be read as {encoding}", _SET_ENCODING):
        text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
        for number, line in enumerate(iter(lambda: text.readline(longest + 1), ""), 1):
            # In a JSON document, a long stretch without a quote is one huge cell.
            starts = range(0, len(line) - MAX_STORED_ROW, MAX_STORED_ROW)
            if len(line) > longest or any(line.find('"', at, at + MAX_STORED_ROW) < 0 for at in starts):
                check_length(f"{table.source}, line {number}", len(line))
            if not line.isascii() and re.search("[\udc80-\udcff]", line):
                raise UserError(f"{table.source}, line {number} is not valid {encoding}. {_SET_ENCODING}")
            # Joined files have a byte-order mark at each seam, and DOS tools end a file with Ctrl-Z.
            yield number, line.lstrip("\ufeff").rstrip("\n\x1a") + "\n"


def _read_text(lines: Iterator[Line], table: Table, suffix: str) -> Iterator[TableRow]:
    start, lines = peek(lines, 20)
    if start and start[0][1].strip().lower() in {"```", "```text", *(f"```{each[1:]}" for each in SUFFIXES)}:
        lines = (line for line in lines if not line[1].startswith("```"))  # the fence of a Markdown code block
    texts = [text for _, text in start if text.strip() and not text.startswith(("//", "```"))]
    if "json" in suffix or (texts and JSON_START.match(texts[0])):
        return read_json(lines, table)
    if 2 * sum(1 for text in texts if _FASTTEXT.search(text)) <= len(texts):
        return read_delimited(lines, table, suffix)
    table.unit = "line"
    tagged = ((number, text) for number, text in lines if text.strip())
    return (
        TableRow(n, {"text": _FASTTEXT.sub("", text).strip(), "label": _FASTTEXT.findall(text)}) for n, text in tagged
    )


def _read_workbook(file: BinaryIO, table: Table) -> Iterator[TableRow]:
    """Read the first visible sheet that has a familiar header, or else the first that holds a table."""
    import openpyxl

    source = table.source
    failure = f"{source} cannot be read as xlsx", "If it is a zip archive, unpack it. Otherwise save it again."

    def rows(sheet: Any) -> Iterator[GridRow]:
        sheet.reset_dimensions()  # Some writers state too small a range, and the rows past it would be lost.
        with explained(*failure):
            for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
                check_length(f"{source}, row {number}", sum(len(each) for each in values if isinstance(each, str)))
                cells = (_EXCEL_ESCAPE.sub(lambda match: chr(int(match[1], 16)), cell_text(each)) for each in values)
                if (row := GridRow(number, list(map(cell_text, cells)))).filled:
                    yield row

    # openpyxl warns about styles and extensions, which don't matter here.
    with explained(*failure), warnings.catch_warnings(action="ignore"), zipfile.ZipFile(file) as archive:
        check_size(source, sum(member.file_size for member in archive.infolist()), unpacked=True)
        for member in (archive.open(name) for name in archive.namelist() if name.endswith(".xml")):
            # openpyxl would hold a cell of any length in memory, several times over.
            while chunk := member.read(MAX_STORED_ROW):
                check_length(f"A cell of {source}", 0 if b"<" in chunk else len(chunk))
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
    merits = {
        sheet.title: (table_start(start, table.options)[1] > 0, sum(row.filled > 1 for row in start) > 2)
        for sheet in book.worksheets
        if sheet.sheet_state == "visible" and (start := list(islice(rows(sheet), 100)))
    }
    title = max(merits, key=merits.__getitem__, default=None)
    if others := [other for other in merits if other != title]:
        table.warn(f"read the sheet {title!r}, and not {listed(others)}")
    return read_grid(rows(book[title]) if title else (), table, delimited=False)


def _read_parquet(stream: BinaryIO, table: Table) -> Iterator[TableRow]:
    import pyarrow.parquet

    source = table.source
    with explained(f"{source} cannot be read as Parquet", "Write or download it again."):
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        check_rows(source, file.metadata.num_rows if table.options.labelled else 0)
        sizes = [_group_bytes(stream, file.metadata, group, source) for group in range(file.num_row_groups)]
        check_size(source, sum(sizes) if table.options.labelled else max(sizes, default=0), unpacked=True)
        # No row is larger than its group, so this bounds the memory of a batch.
        batch_size = min(max(MAX_FILE_BYTES // max([1, *sizes]), 1), 512)
        yield from _read_batches(file.iter_batches(batch_size, use_threads=False), file.schema_arrow, table)


def _read_batches(batches: Iterable[Any], schema: Any, table: Table) -> Iterator[TableRow]:
    """Read the Arrow batches of a Parquet file or of a `datasets.Dataset`, whose schema may name the classes."""
    table.columns = column_names(schema.names)
    with suppress(TypeError, KeyError, ValueError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        table.class_names = {name: list(map(str, kind["names"])) for name, kind in features.items() if "names" in kind}
    numbers = count(1)
    for batch in batches:
        if batch.nbytes > MAX_STORED_ROW * len(batch):
            check_length(f"A row of {table.source}", batch.nbytes)
        yield from (TableRow(next(numbers), cells) for cells in batch.rename_columns(table.columns).to_pylist())


def _group_bytes(stream: BinaryIO, metadata: Any, group: int, source: str) -> int:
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
            size += sum(map(_array_bytes, column.chunks))
    return int(size)


def _array_bytes(array: Any) -> int:
    """Return the size of an Arrow array once each repeated value is a copy of its own."""
    import pyarrow.compute

    if pyarrow.types.is_dictionary(array.type) and array.type.value_type in ("string", "binary", "large_string"):
        return pyarrow.compute.binary_length(array.dictionary).take(array.indices).sum().as_py() or 0
    if isinstance(array, pyarrow.ListArray | pyarrow.LargeListArray):
        return _array_bytes(array.flatten())
    return sum(map(_array_bytes, array.flatten())) if pyarrow.types.is_struct(array.type) else array.nbytes


def check_unpacked(path: Path) -> None:
    """`datasets` unpacks a whole file at once, so the size that it would reach is checked first."""
    import pyarrow

    if path.suffix == ".parquet":
        next(read_file(path, Table(str(path), ReadOptions(labelled=False))), None)
    elif path.suffix == ".arrow":
        with pyarrow.memory_map(str(path)) as file:
            # A compressed buffer states its unpacked size in the eight bytes before the mark of LZ4 or Zstandard.
            content = memoryview(file.read_buffer())
            marks = (mark.start() for mark in re.finditer(rb"\0\0(\x04\x22\x4d\x18|\x28\xb5\x2f\xfd)", content))
            stated = sum(int.from_bytes(content[at - 6 : at], "little") for at in marks)
            check_size(str(path), stated, unpacked=True)
            file.seek(8 if content[:6].tobytes() == b"ARROW1" else 0)  # The file format holds a stream after its mark.
            for size in accumulate(_array_bytes(each) for batch in pyarrow.ipc.open_stream(file) for each in batch):
                check_size(str(path), size if size > 2 * file.size() else 0, unpacked=True)


def table_from(obj: Any, name: str) -> Table:
    """Read a pandas DataFrame, a `datasets.Dataset`, a dict of columns or a list of dicts. Rows count from 1."""
    if isinstance(obj, Table):
        return obj
    table = Table(name)
    fix = "Pass a DataFrame, a Dataset (one split), a dict of equally long lists, or a list of dicts."
    with explained(f"{name} cannot be read as a table", fix):
        if hasattr(obj, "with_format") and not isinstance(obj, Mapping):
            check_rows(name, obj.num_rows)
            return table.filled(_read_batches(obj.with_format("arrow").iter(64), obj.features.arrow_schema, table))
        if hasattr(obj, "items"):
            table.columns = column_names(map(str, obj.keys()))
            lists = [cells for _, cells in obj.items()]
            if any(isinstance(cells, str | bytes | Mapping | set) or hasattr(cells, "with_format") for cells in lists):
                raise TypeError("a column is not a list of cells")
            if len(set(lengths := list(map(len, lists)))) > 1:
                raise ValueError(f"the columns {listed(table.columns)} differ in length: {listed(lengths)}")
            obj = (dict(zip(table.columns, cells, strict=True)) for cells in zip(*lists, strict=True))
        return table.filled(TableRow(n, {str(key): cell for key, cell in row.items()}) for n, row in enumerate(obj, 1))
