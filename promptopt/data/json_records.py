"""JSON Lines, and the shapes in which a JSON document holds a table."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from promptopt.data.cells import cell_text
from promptopt.data.examples import split_of
from promptopt.data.grid import Row, read_grid
from promptopt.data.limits import check_size
from promptopt.data.lines import Line
from promptopt.data.records import Reading, Records, peek
from promptopt.data.remarks import explained, listed, quoted
from promptopt.errors import UserError

# How JSON starts. The test is narrow, since a plain line may start with `[urgent]` or `{name}`.
JSON_START = re.compile(r'(?=.*[][{},]\s*$)\s*(\{\s*("[^"]*"\s*:|$)|\[\s*(\{\s*("|$)|\[\s*["\d]|".*[,\]]\s*$|\]?\s*$))')


def read_json(lines: Iterator[Line], source: str, reading: Reading) -> Records:
    start, lines = peek((line for line in lines if line[1].strip() and not line[1].lstrip().startswith("//")), 2)
    with suppress(ValueError, RecursionError, IndexError):  # then the first line is not a whole value
        first = json.loads(start[0][1].rstrip().removesuffix(","), strict=False)
        if start[1:] or _items(first, source, Reading()) == [first]:
            values = ((line[0], value) for line in lines for value in _parse([line], source))
            return _records(values, source, reading, "line")
    document, size = [], 0
    for line in lines:
        document.append(line)
        check_size(source, size := size + len(line[1]))
    found = _parse(document, source)
    return _records(enumerate(_items(found[0], source, reading) if len(found) == 1 else found, 1), source, reading)


def _parse(lines: Sequence[Line], source: str) -> list[Any]:
    """Every value in the lines: tools such as jq write several, one after another."""
    text, values, end = "".join(text for _, text in lines), [], 0
    with explained(f"{source} cannot be read as JSON", "Save it again."):
        try:
            while start := re.compile(r"[^\s,]").search(text, end):
                value, end = json.JSONDecoder(object_pairs_hook=_object, strict=False).raw_decode(text, start.start())
                values.append(value)
        except json.JSONDecodeError as error:
            number, near = lines[min(error.lineno, len(lines)) - 1][0], text[max(error.pos - 25, 0) : error.pos + 20]
            problem = f"{source}, line {number} is not valid JSON near {quoted(near.strip())} ({error.msg})"
            raise UserError(f"{problem}. JSON needs double quotes, and no comma after the last item.") from None
    return values


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if clashes := [key for key, value in pairs if value is not values[key] and value != values[key]]:
        raise ValueError(f"the key {quoted(clashes[0])} comes twice in {quoted(cell_text(values))}")
    return {cell_text(key): cell_text(value) if isinstance(value, str) else value for key, value in pairs}


def _items(document: Any, source: str, reading: Reading) -> list[Any]:
    """The rows of a document. Where its keys name splits, each row gets a `split` column that holds its key."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    values = list(document.values())
    parts = {key: value for key, value in document.items() if isinstance(value, list | dict) and value}
    if splits := {key: _items(parts[key], source, reading) for key in parts if split_of(key)}:
        if others := [key for key in parts if key not in splits]:
            reading.remarks.notes.append(f"{source}: did not use {listed(others)}")
        # A split may be too small to show whether its first array is a header, so a header has to hold `text`.
        header = reading.header or any(rows and type(rows[0]) is list and "text" in rows[0] for rows in splits.values())
        tables = {key: _records(enumerate(splits[key], 1), source, replace(reading, header=header)) for key in splits}
        return [cells | {"split": key} for key, table in tables.items() for _, cells in table.rows]
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        return [document["columns"], *document["data"]]
    lists = [key for key, value in parts.items() if isinstance(value, list) and isinstance(value[0], dict)]
    if isinstance(document.get("text"), str) or any("role" in document[key][0] for key in lists):
        return [document]  # a single record, which may be a chat
    if len(lists) == 1:
        return document[lists[0]]
    if lists or (values and all(isinstance(value, list) for value in values)):
        if lists or len(set(map(len, values))) > 1:
            problem = f"{source} holds several lists ({listed(list(parts))}) that are not splits or equal columns"
            raise UserError(f'{problem}. Write one list of records, such as {{"text": "...", "label": "..."}}.')
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    if values and all(isinstance(value, dict) for value in values):
        # pandas writes {column: {index: cell}} by default, and {index: {column: cell}} on request.
        index = dict.fromkeys(key for value in values for key in value)
        by_column = all(map(str.isdigit, index))
        return [{name: cells.get(key) for name, cells in document.items()} for key in index] if by_column else values
    return [document]


def _records(values: Iterator[tuple[int, Any]], source: str, reading: Reading, unit: str = "record") -> Records:
    sample, values = peek(values, 1)
    kind = type(sample[0][1]) if sample else dict

    def checked(number: int, value: Any) -> Any:
        if not isinstance(value, kind) or kind not in (dict, list, str):
            raise UserError(f"{source}, {unit} {number} is {quoted(json.dumps(value))}, not a record. Correct it.")
        return {"text": cell_text(value)} if isinstance(value, str) else value

    rows = ((number, checked(number, value)) for number, value in values)
    if kind is list and list(map(type, sample[0][1])) == [str, dict]:  # spaCy's pairs of a text and its annotations
        return Records(source, [], ((n, dict(zip(("text", "label"), pair, strict=False))) for n, pair in rows), unit)
    if kind is list:
        grid = read_grid((Row(number, list(map(cell_text, cells))) for number, cells in rows), source, reading)
        return replace(grid, unit=unit, is_json=True)
    return Records(source, [], (row for row in rows if row[1]), unit, is_json=True)
