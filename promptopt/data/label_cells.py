"""The one label of each row, from cells that may hold a list, several labels, or a marker for none."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from promptopt.data.cells import cell_text, is_nested, parsed
from promptopt.data.columns import guess_labels, is_bookkeeping
from promptopt.data.labels import label_key, tidy
from promptopt.data.remarks import Remarks, listed, quoted
from promptopt.data.table import Table
from promptopt.errors import UserError
from promptopt.settings import DataSettings

_NO_LABEL = re.compile(r"\?+|unlabell?ed|unsup|no[ _]label")
_MAYBE_NO_LABEL = re.compile(r"-+|-1|-100|-?99+|\?+|n/?a|nan|null|none|unknown|tbd|todo|skip(ped)?")
_ON, _OFF = {"1", "true", "yes", "x"}, {"0", "false", "no", ""}
_ONE_EACH = "Training takes one label a row. Keep one in each such row, remove those rows, or set data.label."


def row_labels(
    table: Table, column: str, cells: Sequence[str], data: DataSettings, fixed: Collection[str], remarks: Remarks
) -> list[str]:
    """Each of the column's `cells` as a label, or empty. The `fixed` labels are classes, whatever they look like."""
    exempt = set(map(label_key, fixed))

    def found(cell: str) -> str:
        return f"{table.place(cells.index(cell))} has {quoted(cell)} in {column!r}"

    labels = {}
    for cell in dict.fromkeys(cells):
        if (names := [cell] if label_key(cell) in exempt else _names(parsed(cell))) is None:
            raise UserError(f"{found(cell)}, which is no label. Set data.label to a path, such as {column}.name.")
        if len(set(map(label_key, names))) > 1:
            raise UserError(f"{found(cell)}: several labels. {_ONE_EACH} If it is one class, list it in task.labels.")
        labels[cell] = names[0] if names and tidy(names[0]) else ""
    keys = {cell: label_key(label) for cell, label in labels.items() if label}
    known = set(keys.values()) | exempt
    joined, is_certain = _joined(known, known - exempt)
    if cell := next((cell for cell in keys if keys[cell] in joined), ""):
        fix = "If each such cell is one class, list the classes in task.labels."
        if is_certain:
            raise UserError(f"{found(cell)}, which looks like several labels. {_ONE_EACH} {fix}")
        remarks.warn(f"{found(cell)}, which may be several labels, but was read as one class. {fix}")
    markers, doubtful = _markers(known, data.no_label)
    if cell := next((cell for cell in keys if keys[cell] in doubtful - exempt), ""):
        fix = f"If it means that the row has no label, set data.no_label={labels[cell].strip()}"
        remarks.warn(f"{found(cell)}, which was read as a class. {fix}")
    blank = markers - exempt if data.no_label is None else markers
    return ["" if keys.get(cell) in blank else labels[cell] for cell in cells]


def merge_flags(tables: Mapping[str, Table], remarks: Remarks) -> Mapping[str, Table]:
    """Where the labels are a 0/1 column each, adds a `label` column that lists the names of a row's 1s."""
    first = next(iter(tables.values()))
    starts = {column: set(map(label_key, set(first.cells(column, 10_000)))) for column in first.columns}
    flags = [each for each, cells in starts.items() if cells <= _ON | _OFF and cells & _ON and cells & _OFF]
    flags = [column for column in flags if not is_bookkeeping(column)]
    if len(flags) < 2 or not first.has_header:
        return tables

    def names(table: Table) -> list[list[str]]:
        rows = zip(*map(table.cells, flags), strict=True)
        return [[flag for flag, cell in zip(flags, row, strict=True) if label_key(cell) in _ON] for row in rows]

    guesses = guess_labels(first, first.columns)
    if len(guesses) == 1 or (set(guesses) - set(flags) and any(len(each) != 1 for each in names(first))):
        return tables
    remarks.note(f"Took each row's label from the 0/1 columns {listed(flags)}")
    merged = dict(tables)
    for split, table in tables.items():
        if set(flags) <= set(table.columns):
            rows = [[*row, cell_text(each)] for row, each in zip(table.rows, names(table), strict=True)]
            merged[split] = replace(table, columns=[*table.columns, "label"], rows=rows)
    return merged


def _names(value: object) -> list[str] | None:
    """The labels in a cell. None for a list or an object that holds something else."""
    if isinstance(value, dict):
        if all(isinstance(score, int | float) and 0 <= score <= 1 for score in value.values()):
            return [str(name) for name, score in value.items() if score >= 0.5]
        return _names(*value.values()) if len(value) == 1 else None  # such as {"choices": ["billing"]}
    if isinstance(value, list):
        return None if any(map(is_nested, value)) else [text for each in value if tidy(text := cell_text(each))]
    inside = re.fullmatch(r"\[(.*,.*|[\d ]+)\]|\{(.*,.*)\}", text := cell_text(value))  # a list without quotes
    return re.findall(r"[^\s,]+", inside[1] or inside[2]) if inside else [text]


def _joined(known: set[str], candidates: set[str]) -> tuple[set[str], bool]:
    """The labels that may join several, and whether some surely do, because their parts are labels too."""
    parts = {key: set(filter(None, map(str.strip, re.split(r"[#|;,/+&]| and ", key)))) for key in candidates}
    parts = {key: set(key.split()) if " " in key and set(key.split()) <= known else each for key, each in parts.items()}
    parts = {key: each for key, each in parts.items() if len(each) > 1}
    # These marks are rare in the name of a class, unlike those of `Sci/Tech` and `Yes, mostly`.
    marked = {key for key in parts if re.search("[#|;]", key)}
    uses = Counter([*known, *(part for each in parts.values() for part in each)])
    is_certain = any(each <= known or (key in marked and each & known) for key, each in parts.items())
    return marked | {key for key, each in parts.items() if any(uses[part] > 1 for part in each)}, is_certain


def _markers(known: set[str], given: str | Sequence[str] | None) -> tuple[set[str], set[str]]:
    """The labels that mean `no label`, and those that only might."""
    if given is not None:
        return set(map(label_key, [given] if isinstance(given, str) else given)), set()
    doubtful = set(filter(_MAYBE_NO_LABEL.fullmatch, known))
    classes = known - doubtful
    if "-1" in known and (known <= {"-1", "0", "1"} or "-2" in known):
        doubtful.remove("-1")  # a scale around zero
    sure = set(filter(_NO_LABEL.fullmatch, known)) if all(re.search(r"\w", key) for key in classes) else set()
    sure |= doubtful & {"-1"} if classes and not any(re.match(r"-?\d", key) for key in classes) else set()
    return sure, doubtful - sure
