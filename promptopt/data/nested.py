"""Nested data: the shapes in which JSON holds a table, paths into a record, and the layouts of labelling tools."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import multimode
from typing import Any

from promptopt.data.columns import RESPONSES, guess_labels, is_id, is_predicted, name_key
from promptopt.data.examples import counted, listed, quoted, split_of
from promptopt.data.grid import GridRow, read_grid
from promptopt.data.labels import label_key
from promptopt.data.table import Line, Table, TableRow, cell_text, check_size, explained, parsed, peek
from promptopt.errors import UserError

# How JSON starts. The test is narrow, since a plain line may start with `[urgent]` or `{name}`.
JSON_START = re.compile(r'(?=.*[][{},]\s*$)\s*(\{\s*("[^"]*"\s*:|$)|\[\s*(\{\s*("|$)|\[\s*["\d]|".*[,\]]\s*$|\]?\s*$))')
_KEYS = {"messages", "conversations", "accept", "cats", "data", "fields"}
_ON = {"1", "true", "yes", "x"}
_OFF = {"0", "false", "no", "", "na", "n/a", "nan"}
_PRODIGY_KEYS = {"_input_hash", "_task_hash", "_view_id", "accept", "label"}


def read_json(lines: Iterator[Line], table: Table) -> Iterator[TableRow]:
    """JSON Lines is read as it comes, and a document is read whole."""
    table.is_json = True
    start, lines = peek((line for line in lines if line[1].strip() and not line[1].lstrip().startswith("//")), 2)
    is_by_line = False
    with suppress(ValueError, RecursionError, IndexError):  # Then the first line is not a whole value.
        first = json.loads(start[0][1].rstrip().removesuffix(","), strict=False)
        is_by_line = len(start) > 1 or _items(first, Table(table.source)) == [first]
    table.unit = "line" if is_by_line else "record"
    if is_by_line:
        return _records(((line[0], value) for line in lines for value in _parse([line], table.source)), table)
    document = []
    size = 0
    for line in lines:
        document.append(line)
        check_size(table.source, size := size + len(line[1]))
    found = _parse(document, table.source)
    return _records(enumerate(_items(found[0], table) if len(found) == 1 else found, 1), table)


def _parse(lines: Sequence[Line], source: str) -> list[Any]:
    """Return every value in the lines: tools such as jq write several, one after another."""
    text = "".join(text for _, text in lines)
    values = []
    end = 0
    with explained(f"{source} cannot be read as JSON", "Save it again."):
        try:
            while start := re.compile(r"[^\s,]").search(text, end):
                value, end = json.JSONDecoder(object_pairs_hook=_object, strict=False).raw_decode(text, start.start())
                values.append(value)
        except json.JSONDecodeError as error:
            number = lines[min(error.lineno, len(lines)) - 1][0]
            near = text[max(error.pos - 25, 0) : error.pos + 20]
            problem = f"{source}, line {number} is not valid JSON near {quoted(near.strip())} ({error.msg})"
            raise UserError(f"{problem}. JSON needs double quotes, and no comma after the last item.") from None
    return values


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if clashes := [key for key, value in pairs if value is not values[key] and value != values[key]]:
        raise ValueError(f"the key {quoted(clashes[0])} comes twice in {quoted(cell_text(values))}")
    return {cell_text(key): cell_text(value) if isinstance(value, str) else value for key, value in pairs}


def _items(document: Any, table: Table) -> list[Any]:
    """Return the rows of a document. Where its keys name splits, each row gets a `split` column that holds its key."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    values = list(document.values())
    parts = {key: value for key, value in document.items() if isinstance(value, list | dict) and value}
    if splits := {key: _items(parts[key], table) for key in parts if split_of(key)}:
        if others := [key for key in parts if key not in splits]:
            table.note(f"did not use {listed(others)}")
        # A split may be too small to show whether its first array is a header, so a header has to hold `text`.
        header = any(rows and type(rows[0]) is list and "text" in rows[0] for rows in splits.values())
        data = table.options.data.model_copy(update={"header": table.options.data.header or header})
        part = Table(table.source, replace(table.options, data=data))
        return [row.cells | {"split": key} for key in splits for row in _records(enumerate(splits[key], 1), part)]
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        return [document["columns"], *document["data"]]
    lists = [key for key, value in parts.items() if isinstance(value, list) and isinstance(value[0], dict)]
    if isinstance(document.get("text"), str) or any("role" in document[key][0] for key in lists):
        return [document]  # a single record, which may be a chat
    if len(lists) == 1:
        return document[lists[0]]
    if lists or (values and all(isinstance(value, list) for value in values)):
        if lists or len(set(map(len, values))) > 1:
            problem = f"{table.source} holds several lists ({listed(list(parts))}) that are not splits or equal columns"
            raise UserError(f'{problem}. Write one list of records, such as {{"text": "...", "label": "..."}}.')
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    if values and all(isinstance(value, dict) for value in values):
        # pandas writes {column: {index: cell}} by default, and {index: {column: cell}} on request.
        index = dict.fromkeys(key for value in values for key in value)
        by_column = all(map(str.isdigit, index))
        return [{name: cells.get(key) for name, cells in document.items()} for key in index] if by_column else values
    return [document]


def _records(values: Iterator[tuple[int, Any]], table: Table) -> Iterator[TableRow]:
    """All the values must be objects, or all arrays, or all texts."""
    sample, values = peek(values, 1)
    kind = type(sample[0][1]) if sample else dict

    def checked(number: int, value: Any) -> Any:
        if not isinstance(value, kind) or kind not in (dict, list, str):
            raise UserError(f"{table.source}, {table.unit} {number} is {quoted(json.dumps(value))}, not a record.")
        return {"text": cell_text(value)} if isinstance(value, str) else value

    rows = ((number, checked(number, value)) for number, value in values)
    if kind is not list:
        return (TableRow(number, cells) for number, cells in rows if cells)
    if list(map(type, sample[0][1])) == [str, dict]:  # spaCy's pairs of a text and its annotations
        return (TableRow(number, dict(zip(("text", "label"), pair, strict=False))) for number, pair in rows)
    return read_grid((GridRow(number, list(map(cell_text, cells))) for number, cells in rows), table)


def unnested(table: Table) -> Table:
    """Return the table with its inner cells, and without the rows that an annotator rejected or skipped."""
    label = table.options.data.label
    answers = table.cells("answer")
    is_prodigy = set(answers) <= {"accept", "reject", "ignore", ""} and not _PRODIGY_KEYS.isdisjoint(table.columns)
    refusals = {"ignore"} if label == "answer" else {"ignore", "reject"}  # `reject` may be the class to learn.
    if any(map(table.is_nested, ("messages", "conversations"))) and "text" not in table.columns:
        table.note("of each chat, read only the user's last message and the reply to it")
    paths = table.options.names
    checks = [column for column in table.columns if column.startswith("__expected")]
    kept = []
    refused = []
    for row, answer in zip(table.rows, answers, strict=True):
        cancelled = _at(row.cells, "annotations.was_cancelled") if "annotations" in row.cells else []
        if (is_prodigy and answer in refusals) or (cancelled and all(cancelled)):
            refused.append(row.number)
        else:
            expected = {column: _expected_value(table, row, column) for column in checks}
            kept.append(with_inner_cells(TableRow(row.number, row.cells | expected) if expected else row, paths))
    if refused:
        which = f"{counted(len(refused), 'row')} that the annotator rejected or skipped"
        table.note(f"left out {which} ({table.unit} {listed(refused)})")
    return _joined_repeats(table.with_rows(kept), label)


def _expected_value(table: Table, row: TableRow, column: str) -> str:
    """promptfoo writes the kind of check before an expected value. Only a few kinds give the value itself."""
    cell = cell_text(row.cells.get(column))
    if prefix := re.match(r"\s*(equals|i?contains|starts-with):\s*", cell):
        return cell[prefix.end() :]
    if re.match(r"\s*([a-z][a-z-]+(\([\d.]+\))?:|(not-)?(is|contains)-[a-z]+$)", cell):
        problem = f"{table.place(row.number)} has the check {quoted(cell)}, which gives no one expected value"
        raise UserError(f"{problem}. Write the value alone, or after `equals:`.")
    return cell


def _joined_repeats(table: Table, label: str | None) -> Table:
    """Some tools repeat a column once for each label of a row. Those that `label` names become one list."""
    first, *others = [column for column in table.columns if label and name_key(column) == name_key(label)] or [""]
    if not others or label in others or not all(column.endswith(")") for column in others):
        return table
    table.note(f"joined the {len(others) + 1} columns named {first!r}")
    rows = []
    for row, *cells in zip(table.rows, *map(table.cells, [first, *others]), strict=True):
        names = list(filter(None, dict.fromkeys(map(str.strip, cells))))
        rows.append(TableRow(row.number, row.cells | {first: cell_text(names) if names[1:] else "".join(names)}))
    return replace(table, columns=[column for column in table.columns if column not in others], rows=rows)


def with_inner_cells(row: TableRow, paths: Sequence[str]) -> TableRow:
    """Return the row with the columns that it gains from its nested fields. Each of the `paths` that it has is one."""
    cells = row.cells
    found = {} if _KEYS.isdisjoint(cells) else _tool_cells(cells)
    found |= {key: _agreed(cells[key], cells.get(f"{key}.status")) for key in cells if key.endswith(RESPONSES)}
    for path in paths:
        if path not in cells and path not in found and re.search(r"[.\[]", path) and (values := _at(cells, path)):
            found[path] = values if len(values) > 1 else values[0]
    return TableRow(row.number, cells | found) if found else row


def _tool_cells(cells: Mapping[str, Any]) -> dict[str, Any]:
    found = _chat(_at(cells, "messages") or _at(cells, "conversations"))
    if isinstance(scores := parsed(cells.get("cats")), dict | list):  # spaCy
        found["label"] = scores
    found = {key: value for key, value in found.items() if key not in cells}
    if isinstance(accepted := parsed(cells.get("accept")), list):  # Prodigy
        found["label"] = accepted
    is_task = {"annotations", "completions"} & set(cells) or len(cells) <= 2
    if is_task and isinstance(data := parsed(cells.get("data")), dict):  # Label Studio
        found |= data | _label_studio(_at(cells, "annotations") or _at(cells, "completions"))
    if "responses" in cells and isinstance(fields := parsed(cells.get("fields")), dict):  # Argilla
        found |= fields
        responses = parsed(cells["responses"])
        for name in responses if isinstance(responses, dict) else ():
            given = [each for each in _flat([responses[name]]) if isinstance(each, dict)]
            found[name + RESPONSES] = _agreed(*([each.get(key) for each in given] for key in ("value", "status")))
    return found


def _at(value: Any, path: str) -> list[Any]:
    """Return the values at a path such as `a.b[0].c`. Where the path gives a list no index, every item is followed."""
    values = [value]
    for step in re.findall(r"[^.\[\]*$]+", path):
        values = list(map(parsed, values))
        found = [each[int(step) :][:1] for each in values if isinstance(each, list) and re.fullmatch(r"-?\d+", step)]
        values = _flat(found) + [item[step] for item in _flat(values) if isinstance(item, dict) and step in item]
    return _flat(values)


def _flat(values: list[Any]) -> list[Any]:
    return [item for each in values for item in (each if isinstance(each, list) else [each])]


def _chat(messages: list[Any]) -> dict[str, Any]:
    """Return the user's last message and the reply to it."""
    found: dict[str, Any] = {}
    for message in messages:
        role = label_key("".join(map(str, _at(message, "role") + _at(message, "from"))))
        parts = _at(message, "content") + _at(message, "value")
        text = "\n".join(cell_text(part.get("text") if isinstance(part, dict) else part) for part in parts)
        if role in ("user", "human"):
            found = {"text": text, "label": ""}
        elif found and role in ("assistant", "gpt", "model"):
            found["label"] = text
    return found


def _label_studio(annotations: list[Any]) -> dict[str, Any]:
    """Return the answers to each question under its name, and all of them under `label`. Ground truth comes first."""
    done = [each for each in annotations if not any(_at(each, "was_cancelled"))]
    found: dict[str, Any] = {"label": []} if annotations else {}
    for result in _at([each for each in done if any(_at(each, "ground_truth"))] or done, "result"):
        answers = _at(result, "value.choices") + _at(result, "value.rating")
        answers += [" > ".join(map(str, _flat([path]))) for path in _at(result, "value.taxonomy")]
        for name in dict.fromkeys(["label", *map(str, _at(result, "from_name"))]):
            found[name] = found.get(name, []) + answers
    return found


def _agreed(answers: Any, statuses: Any) -> Any:
    """Return the answer that most people submitted. A tie leaves the row without one."""
    if not isinstance(answers := parsed(answers), list):
        return answers
    if isinstance(statuses := parsed(statuses), list):
        answers = [each for each, status in zip(answers, statuses, strict=False) if status in ("submitted", None)]
    commonest = multimode(map(cell_text, answers))
    return commonest[0] if len(commonest) == 1 else ""


def is_annotated(table: Table) -> bool:
    """Tell whether a labelling tool wrote the table. An empty cell then means that nobody has looked at the row."""
    return any(each in ("annotations", "completions", "annotation_id") or RESPONSES in each for each in table.columns)


def flag_columns(table: Table) -> list[str]:
    """Return the 0/1 columns, if the table has one for each label."""
    # `predict` adds the column `cut`, of true and false.
    plain = [each for each in table.columns if not (is_id(each) or is_predicted(each) or each == "cut")]
    values = {each: set(map(label_key, set(table.cells(each, 10_000)))) for each in plain}
    flags = [column for column, cells in values.items() if cells <= _ON | _OFF and cells & _ON and cells & _OFF]
    if len(flags) < 2 or not table.has_header or len(guesses := guess_labels(table, table.columns)) == 1:
        return []
    if set(guesses) - set(flags) and any(len(flagged(row, flags)) != 1 for row in table.rows):
        return []  # Another column may hold the labels, and these may be mere attributes.
    table.note(f"took each row's label from the 0/1 columns {listed(flags)}")
    return flags


def flagged(row: TableRow, flags: Sequence[str]) -> list[str]:
    return [flag for flag in flags if label_key(cell_text(row.cells.get(flag))) in _ON]
