"""Nested data: the shapes in which JSON holds a table, paths into a record, and the layouts of labelling tools."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import multimode
from typing import Any

from promptopt.data.cells import cell_text, parsed
from promptopt.data.columns import RESPONSES, guess_labels, is_id, is_predicted, name_key
from promptopt.data.examples import split_of
from promptopt.data.grid import GridRow, read_grid
from promptopt.data.labels import label_key
from promptopt.data.remarks import Remarks, counted, explained, listed, quoted
from promptopt.data.table import Line, ReadOptions, Records, Table, check_size, collect, peek
from promptopt.errors import UserError

# How JSON starts. The test is narrow, since a plain line may start with `[urgent]` or `{name}`.
JSON_START = re.compile(r'(?=.*[][{},]\s*$)\s*(\{\s*("[^"]*"\s*:|$)|\[\s*(\{\s*("|$)|\[\s*["\d]|".*[,\]]\s*$|\]?\s*$))')
_KEYS = {"messages", "conversations", "annotations", "completions", "accept", "cats", "responses"}
_ON = {"1", "true", "yes", "x"}
_OFF = {"0", "false", "no", "", "na", "n/a", "nan"}
# promptfoo writes the kind of check before an expected value. Only these kinds give the value itself.
_EXPECTED = re.compile(r"^\s*(equals|i?contains|starts-with):\s*")
_PRODIGY_KEYS = {"_input_hash", "_task_hash", "_view_id", "accept", "label"}


def read_json(lines: Iterator[Line], source: str, options: ReadOptions) -> Records:
    start, lines = peek((line for line in lines if line[1].strip() and not line[1].lstrip().startswith("//")), 2)
    with suppress(ValueError, RecursionError, IndexError):  # then the first line is not a whole value
        first = json.loads(start[0][1].rstrip().removesuffix(","), strict=False)
        if start[1:] or _items(first, source, ReadOptions()) == [first]:
            values = ((line[0], value) for line in lines for value in _parse([line], source))
            return _records(values, source, options, "line")
    document = []
    size = 0
    for line in lines:
        document.append(line)
        check_size(source, size := size + len(line[1]))
    found = _parse(document, source)
    return _records(enumerate(_items(found[0], source, options) if len(found) == 1 else found, 1), source, options)


def _parse(lines: Sequence[Line], source: str) -> list[Any]:
    """Every value in the lines: tools such as jq write several, one after another."""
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


def _items(document: Any, source: str, options: ReadOptions) -> list[Any]:
    """The rows of a document. Where its keys name splits, each row gets a `split` column that holds its key."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    values = list(document.values())
    parts = {key: value for key, value in document.items() if isinstance(value, list | dict) and value}
    if splits := {key: _items(parts[key], source, options) for key in parts if split_of(key)}:
        if others := [key for key in parts if key not in splits]:
            options.remarks.notes.append(f"{source}: did not use {listed(others)}")
        # A split may be too small to show whether its first array is a header, so a header has to hold `text`.
        header = options.header or any(rows and type(rows[0]) is list and "text" in rows[0] for rows in splits.values())
        tables = {key: _records(enumerate(splits[key], 1), source, replace(options, header=header)) for key in splits}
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


def _records(values: Iterator[tuple[int, Any]], source: str, options: ReadOptions, unit: str = "record") -> Records:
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
        grid = read_grid((GridRow(number, list(map(cell_text, cells))) for number, cells in rows), source, options)
        return replace(grid, unit=unit, is_json=True)
    return Records(source, [], (row for row in rows if row[1]), unit, is_json=True)


def inner_cells(cells: Mapping[str, Any], paths: Sequence[str]) -> dict[str, Any]:
    """The columns that a record gains from its nested fields. Each of the `paths` that it has is one."""
    record = {key: parsed(cells[key]) for key in (*_KEYS, "data", "fields") if key in cells}
    found = _chat(_at(record, "messages") or _at(record, "conversations"))
    if isinstance(record.get("cats"), dict | list):  # spaCy
        found["label"] = record["cats"]
    found = {key: value for key, value in found.items() if key not in cells}
    if isinstance(record.get("accept"), list):  # Prodigy
        found["label"] = record["accept"]
    if isinstance(record.get("data"), dict) and ({"annotations", "completions"} & set(cells) or len(cells) <= 2):
        found |= record["data"] | _label_studio(_at(record, "annotations") or _at(record, "completions"))
    if isinstance(record.get("fields"), dict) and "responses" in record:  # Argilla, before it flattens its records
        found |= record["fields"]
        for name, given in (record["responses"] if isinstance(record["responses"], dict) else {}).items():
            answers = [each for each in _flat([given]) if isinstance(each, dict)]
            submitted = [each.get("value") for each in answers if (each.get("status") or "submitted") == "submitted"]
            found[f"{name}{RESPONSES}"] = _agreed({"": submitted}, "")
    found |= {key: _agreed(cells, key) for key in cells if key.endswith(RESPONSES)}
    for path in paths:
        if path not in cells and path not in found and (values := _at(cells, path)):
            found[path] = values if len(values) > 1 else values[0]
    return found


def unnested(table: Table, paths: Sequence[str], label: str | None, remarks: Remarks) -> Table:
    """The table with its `inner_cells`, and without the rows that an annotator rejected or skipped."""
    answers = set(table.cells("answer")) - {""} if "answer" in table.columns else set()
    is_prodigy = answers and answers <= {"accept", "reject", "ignore"} and not _PRODIGY_KEYS.isdisjoint(table.columns)
    is_argilla = any(column.endswith(RESPONSES) for column in table.columns)
    if not (is_prodigy or is_argilla or {*_KEYS, "data"} & set(table.columns) or re.search(r"[.\[]", "".join(paths))):
        return table
    if {"messages", "conversations"} & set(table.nested) and "text" not in table.columns:
        remarks.notes.append(f"{table.source}: of each chat, read only the user's last message and the reply to it")
    refusals = {"ignore"} if label == "answer" else {"ignore", "reject"}  # `reject` may be the class to learn
    kept = []
    refused = []
    for number, row in zip(table.numbers, table.rows, strict=True):
        cells = dict(zip(table.columns, row, strict=True))
        cancelled = _at(cells, "annotations.was_cancelled")
        if (is_prodigy and cells["answer"] in refusals) or (cancelled and all(cancelled)):
            refused.append(number)
        else:
            kept.append((number, cells | inner_cells(cells, paths)))
    if refused:
        which = f"{counted(len(refused), 'row')} that the annotator rejected or skipped"
        remarks.notes.append(f"{table.source}: left out {which} ({table.unit} {listed(refused)})")
    new = collect(Records(table.source, table.columns, iter(kept), table.unit, table.has_header), is_limited=False)
    return replace(new, class_names=table.class_names, nested={**table.nested, **new.nested})


def _at(value: Any, path: str) -> list[Any]:
    """The values at a path such as `a.b[0].c`. Where the path gives a list no index, every item is followed."""
    values = [value]
    for step in re.findall(r"[^.\[\]*$]+", path):
        values = list(map(parsed, values))
        found = [each[int(step) :][:1] for each in values if isinstance(each, list) and re.fullmatch(r"-?\d+", step)]
        values = _flat(found) + [item[step] for item in _flat(values) if isinstance(item, dict) and step in item]
    return _flat(values)


def _flat(values: list[Any]) -> list[Any]:
    return [item for each in values for item in (each if isinstance(each, list) else [each])]


def _chat(messages: list[Any]) -> dict[str, Any]:
    """The user's last message and the reply to it."""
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
    """The answers to each question under its name, and all of them under `label`. Ground truth beats the rest."""
    done = [each for each in annotations if not any(_at(each, "was_cancelled"))]
    found: dict[str, Any] = {"label": []} if annotations else {}
    for result in _at([each for each in done if any(_at(each, "ground_truth"))] or done, "result"):
        answers = _at(result, "value.choices") + _at(result, "value.rating")
        answers += [" > ".join(map(str, _flat([path]))) for path in _at(result, "value.taxonomy")]
        for name in dict.fromkeys(["label", *map(str, _at(result, "from_name"))]):
            found[name] = found.get(name, []) + answers
    return found


def _agreed(cells: Mapping[str, Any], key: str) -> Any:
    """The answer that most people submitted. A tie leaves the row without one."""
    answers = parsed(cells[key])
    statuses = parsed(cells.get(f"{key}.status"))
    if not isinstance(answers, list):
        return answers
    statuses = statuses if isinstance(statuses, list) else ["submitted"] * len(answers)
    commonest = multimode(cell_text(x) for x, status in zip(answers, statuses, strict=False) if status == "submitted")
    return commonest[0] if len(commonest) == 1 else ""


def is_annotated(table: Table) -> bool:
    """Whether a labelling tool wrote the table. An empty cell then means that nobody has looked at the row."""
    return any(each in ("annotations", "completions", "annotation_id") or RESPONSES in each for each in table.columns)


def join_repeats(table: Table, label: str | None, remarks: Remarks) -> Table:
    """Some tools repeat a column once for each label of a row. Those that `label` names become one list."""
    repeats = [column for column in table.columns if label and name_key(column) == name_key(label)]
    if len(repeats) < 2 or label in repeats[1:] or not all(each.endswith(")") for each in repeats[1:]):
        return table
    first, *others = places = list(map(table.columns.index, repeats))
    kept = [at for at in range(len(table.columns)) if at not in others]

    def joined(row: Sequence[str]) -> str:
        names = list(dict.fromkeys(row[at].strip() for at in places if row[at].strip()))
        return cell_text(names) if names[1:] else "".join(names)

    remarks.notes.append(f"{table.source}: joined the {len(repeats)} columns named {repeats[0]!r}")
    rows = [[joined(row) if at == first else row[at] for at in kept] for row in table.rows]
    return replace(table, columns=[table.columns[at] for at in kept], rows=rows)


def without_assertions(table: Table) -> Table:
    """This turns `equals: billing` into `billing` in promptfoo's columns of expected values."""
    places = [at for at, column in enumerate(table.columns) if column.startswith("__expected")]
    if not places:
        return table
    rows = [[_EXPECTED.sub("", cell) if at in places else cell for at, cell in enumerate(row)] for row in table.rows]
    for index, cell in ((index, row[at]) for index, row in enumerate(table.rows) for at in places):
        if re.match(r"\s*([a-z][a-z-]+(\([\d.]+\))?:|(not-)?(is|contains)-[a-z]+$)", cell) and not _EXPECTED.match(
            cell
        ):
            problem = f"{table.place(index)} has the check {quoted(cell)}, which gives no one expected value"
            raise UserError(f"{problem}. Write the value alone, or after `equals:`.")
    return replace(table, rows=rows)


def merge_flags(tables: Mapping[str, Table], remarks: Remarks) -> Mapping[str, Table]:
    """Where the labels are a 0/1 column each, adds a `label` column that lists the names of a row's 1s."""
    first = next(iter(tables.values()))
    merged = {}
    # `predict` adds the column `cut`, of true and false.
    plain = [each for each in first.columns if not (is_id(each) or is_predicted(each) or each == "cut")]
    values = {each: set(map(label_key, set(first.cells(each, 10_000)))) for each in plain}
    flags = [column for column, cells in values.items() if cells <= _ON | _OFF and cells & _ON and cells & _OFF]
    if len(flags) < 2 or not first.has_header or len(guesses := guess_labels(first, first.columns)) == 1:
        return tables
    for split, table in ((split, table) for split, table in tables.items() if set(flags) <= set(table.columns)):
        names = [[flag for flag in flags if label_key(row[table.columns.index(flag)]) in _ON] for row in table.rows]
        if table is first and set(guesses) - set(flags) and set(map(len, names)) != {1}:
            return tables  # another column may hold the labels, and these may be mere attributes
        rows = [[*row, cell_text(each)] for row, each in zip(table.rows, names, strict=True)]
        merged[split] = replace(table, columns=[*table.columns, "label"], rows=rows)
    remarks.notes.append(f"Took each row's label from the 0/1 columns {listed(flags)}")
    return {**tables, **merged}
