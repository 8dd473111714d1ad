"""JSON Lines, and the shapes in which a JSON document holds a table."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

from promptopt.data.cells import cell_text, whole_characters
from promptopt.data.decoding import Line
from promptopt.data.grid import read_grid
from promptopt.data.limits import check_size
from promptopt.data.quoting import Row
from promptopt.data.records import Reading, Record, Records, column_names
from promptopt.data.remarks import listed, quoted
from promptopt.errors import UserError

Numbered = tuple[int, Any]

_START = re.compile(r'\s*(\{\s*("[^"]*"\s*:|$)|\[\s*(\{\s*("|$)|\[\s*["\d]|".*[,\]]\s*$|\]?\s*$))')
_SPACE = re.compile(r"\s*")


def starts_json(line: str) -> bool:
    """A narrow test, since a plain line may start with `[urgent]` or `{name}`."""
    return _START.match(line) is not None and line.rstrip()[-1] in "{}[],"


def read_json(lines: Iterator[Line], source: str, suffix: str, reading: Reading) -> Records:
    lines = (line for line in lines if not line[1].lstrip().startswith("//"))
    filled = (line for line in lines if line[1].strip())
    start = list(islice(filled, 2))
    if not start:
        return Records(source, [], iter(()), is_json=True)
    is_lines = suffix in (".jsonl", ".ndjson") and start[0][1].strip()[0] != "[" and start[0][1].strip() != "{"
    if len(start) == 2 and (is_lines or _is_value(start[0][1])):
        values = (
            (number, value)
            for number, text in chain(start, filled)
            for value in _parse([(number, text.rstrip().removesuffix(","))], source)
        )
        return _records(values, source, "line", reading)
    document, size = [], 0
    for line in chain(start, filled):
        document.append(line)
        size += len(line[1])
        check_size(source, size)
    values_found = _parse(document, source)
    items = _items(values_found[0], source) if len(values_found) == 1 else values_found
    return _records(enumerate(items, 1), source, "record", reading)


def _is_value(text: str) -> bool:
    try:
        json.loads(text.rstrip().removesuffix(","), strict=False)
    except (ValueError, RecursionError):
        return False
    return True


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result and result[key] != value:
            raise ValueError(f"the key {quoted(key)} comes twice in one object")
        result[whole_characters(key)] = whole_characters(value) if isinstance(value, str) else value
    return result


_DECODER = json.JSONDecoder(object_pairs_hook=_object, strict=False)


def _parse(lines: Sequence[Line], source: str) -> list[Any]:
    """Every value in the lines: tools such as jq write several, one after another."""
    text = "".join(text for _, text in lines).rstrip()
    values, position = [], 0
    try:
        while position < len(text):
            space = _SPACE.match(text, position)
            value, position = _DECODER.raw_decode(text, space.end() if space else position)
            values.append(value)
    except json.JSONDecodeError as error:
        number = lines[min(error.lineno, len(lines)) - 1][0]
        near = quoted(text[max(error.pos - 25, 0) : error.pos + 20].strip())
        raise UserError(
            f"{source}, line {number} is not valid JSON near {near} ({error.msg}: column {error.colno}). "
            "JSON needs double quotes, and no comma after the last item."
        ) from None
    except (ValueError, RecursionError) as error:
        place = f"{source}, line {lines[0][0]}" if len(lines) == 1 else source
        raise UserError(f"{place} cannot be read as JSON: {error}.") from None
    return values


def _items(document: Any, source: str) -> list[Any]:
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    values = list(document.values())
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        names = column_names(map(cell_text, document["columns"]))
        if all(isinstance(row, list) and len(row) == len(names) for row in document["data"]):
            return [dict(zip(names, row, strict=True)) for row in document["data"]]
    tables = [
        key for key, value in document.items() if isinstance(value, list) and value and isinstance(value[0], dict)
    ]
    if tables and not isinstance(document.get("text"), str):
        if len(tables) > 1:
            raise UserError(
                f"{source} holds several lists of records: {listed(tables)}. "
                "Save each in a file of its own, and set data.train, data.dev and data.test."
            )
        return document[tables[0]]
    if values and all(isinstance(value, list) for value in values):
        if len({len(value) for value in values}) > 1:
            lengths = ", ".join(f"{quoted(key)} has {len(value)}" for key, value in islice(document.items(), 8))
            raise UserError(f"{source}: the columns differ in length ({lengths}). Give each a value a row.")
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    if values and all(isinstance(value, dict) for value in values):
        # pandas writes {column: {index: cell}} by default, and {index: {column: cell}} on request.
        index = list(dict.fromkeys(key for value in values for key in value))
        if all(key.isdigit() for key in index):
            return [{name: cells.get(key) for name, cells in document.items()} for key in index]
        return values
    return [document]


def _records(values: Iterator[Numbered], source: str, unit: str, reading: Reading) -> Records:
    sample = list(islice(values, reading.sample_rows))
    kind = type(sample[0][1]) if sample else dict

    def checked() -> Iterator[Numbered]:
        for number, value in chain(sample, values):
            if not isinstance(value, kind) or kind not in (dict, list, str):
                raise UserError(
                    f"{source}, {unit} {number} is {quoted(json.dumps(value))}, unlike the other records. "
                    'Write each as {"text": "...", "label": "..."}.'
                )
            yield number, {"text": whole_characters(value)} if isinstance(value, str) else value

    if kind is list:
        rows = (Row(number, [cell_text(cell) for cell in value]) for number, value in checked())
        grid = read_grid(rows, source, reading, delimited=True)
        return Records(source, grid.columns, grid.rows, unit, grid.has_header, is_json=True)
    keys = (key for _, value in sample if isinstance(value, dict) for key in value)
    columns = ["text"] if kind is str else list(dict.fromkeys(keys))
    return Records(source, columns, (Record(*item) for item in checked() if item[1]), unit, is_json=True)
