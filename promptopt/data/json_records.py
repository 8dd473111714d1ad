"""JSON Lines, and the shapes in which a JSON document holds a table."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from promptopt.data.cells import cell_text, whole_characters
from promptopt.data.grid import read_grid
from promptopt.data.header import Row
from promptopt.data.limits import check_size
from promptopt.data.lines import Line
from promptopt.data.names import split_of
from promptopt.data.records import Reading, Records, column_names, peek
from promptopt.data.remarks import listed, quoted
from promptopt.errors import UserError

_START = re.compile(r'\s*(\{\s*("[^"]*"\s*:|$)|\[\s*(\{\s*("|$)|\[\s*["\d]|".*[,\]]\s*$|\]?\s*$))')
_BETWEEN_VALUES = re.compile(r"[\s,]*")


def starts_json(line: str) -> bool:
    """A narrow test, since a plain line may start with `[urgent]` or `{name}`."""
    return _START.match(line) is not None and line.rstrip()[-1] in "{}[],"


def read_json(lines: Iterator[Line], source: str, reading: Reading) -> Records:
    start, lines = peek((line for line in lines if line[1].strip() and not line[1].lstrip().startswith("//")), 2)
    try:
        is_lines = len(start) == 2 and bool(_parse(start[:1], source))
    except UserError:
        is_lines = False
    if is_lines:
        values = ((line[0], value) for line in lines for value in _parse([line], source))
        return _records(values, source, reading, "line")
    document, size = [], 0
    for line in lines:
        document.append(line)
        check_size(source, size := size + len(line[1]))
    found = _parse(document, source)
    items = _items(found[0], source, reading) if len(found) == 1 else found
    return _records(enumerate(items, 1), source, reading)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if clashes := [key for key, value in pairs if value is not values[key] and value != values[key]]:
        raise ValueError(f"the key {quoted(clashes[0])} comes twice in one object")
    return {whole_characters(key): whole_characters(each) if isinstance(each, str) else each for key, each in pairs}


def _parse(lines: Sequence[Line], source: str) -> list[Any]:
    """Every value in the lines: tools such as jq write several, one after another."""
    text, decoder = "".join(text for _, text in lines), json.JSONDecoder(object_pairs_hook=_object, strict=False)
    values, position = [], 0
    try:
        while (gap := _BETWEEN_VALUES.match(text, position)) and gap.end() < len(text):
            value, position = decoder.raw_decode(text, gap.end())
            values.append(value)
    except json.JSONDecodeError as error:
        number, near = lines[min(error.lineno, len(lines)) - 1][0], text[max(error.pos - 25, 0) : error.pos + 20]
        problem = f"{source}, line {number} is not valid JSON near {quoted(near.strip())} ({error.msg})"
        raise UserError(f"{problem}. JSON needs double quotes, and no comma after the last item.") from None
    except (ValueError, RecursionError) as error:
        place = f"{source}, line {lines[0][0]}" if len(lines) == 1 else source
        raise UserError(f"{place} cannot be read as JSON: {error}.") from None
    return values


def _items(document: Any, source: str, reading: Reading) -> list[Any]:
    """The rows of a document. Where its keys name splits, each row gets a `split` column that holds its key."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    values = list(document.values())
    parts = {key: value for key, value in document.items() if isinstance(value, list | dict) and value}
    if splits := [key for key in parts if split_of(key)]:
        if others := [key for key in parts if key not in splits]:
            reading.remarks.note(f"{source}: did not use {listed(others)}")
        tables = {key: _records(enumerate(_items(parts[key], source, reading), 1), source, reading) for key in splits}
        return [cells | {"split": key} for key, table in tables.items() for _, cells in table.rows]
    if isinstance(document.get("columns"), list) and isinstance(rows := document.get("data"), list):
        names = column_names(map(cell_text, document["columns"]))
        if all(isinstance(row, list) and len(row) == len(names) for row in rows):
            return [dict(zip(names, row, strict=True)) for row in rows]
    lists = [key for key, value in parts.items() if isinstance(value, list) and isinstance(value[0], dict)]
    if isinstance(document.get("text"), str) or any("role" in document[key][0] for key in lists):
        return [document]  # a single record, which may be a chat
    if lists:
        if len(lists) > 1:
            raise UserError(f"{source} holds several lists of records: {listed(lists)}. Save each in its own file.")
        return document[lists[0]]
    if values and all(isinstance(value, list) for value in values):
        if len(set(map(len, values))) > 1:
            fix = (
                "Give each a value a row. If the keys are labels, write a record with a text and a label for each row."
            )
            raise UserError(f"{source}: the columns {listed(list(document))} differ in length. {fix}")
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    if values and all(isinstance(value, dict) for value in values):
        # pandas writes {column: {index: cell}} by default, and {index: {column: cell}} on request.
        index = dict.fromkeys(key for value in values for key in value)
        by_column = all(map(str.isdigit, index))
        return [{name: cells.get(key) for name, cells in document.items()} for key in index] if by_column else values
    return [document]


def _records(values: Iterator[tuple[int, Any]], source: str, reading: Reading, unit: str = "record") -> Records:
    sample, values = peek(values, reading.sample_rows)
    kind = type(sample[0][1]) if sample else dict

    def checked(number: int, value: Any) -> Any:
        if not isinstance(value, kind) or kind not in (dict, list, str):
            fix = 'Write each as {"text": "...", "label": "..."}.'
            raise UserError(f"{source}, {unit} {number} is {quoted(json.dumps(value))}, unlike the others. {fix}")
        return {"text": whole_characters(value)} if isinstance(value, str) else value

    rows = ((number, checked(number, value)) for number, value in values)
    if kind is list:
        grid = read_grid((Row(number, list(map(cell_text, cells))) for number, cells in rows), source, reading)
        return replace(grid, unit=unit, is_json=True)
    keys = ["text"] if kind is str else (key for _, value in sample if isinstance(value, dict) for key in value)
    return Records(source, list(dict.fromkeys(keys)), (row for row in rows if row[1]), unit, is_json=True)
