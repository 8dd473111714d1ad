"""Rows with any number of labels. A row's `reference` holds them, joined by `JOINER`, and its `label` is empty."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from promptopt.data.cells import parsed
from promptopt.data.columns import label_column, note_unused_prose, slot_columns
from promptopt.data.examples import JOINER, Example
from promptopt.data.labels import label_key, named_positions, names_in, natural_order, spellings, split_names, tidy
from promptopt.data.loading import Loaded, as_read, check_label_sets, check_texts, usable_rows
from promptopt.data.nested import is_annotated, merge_flags
from promptopt.data.remarks import Remarks, counted, listed, quoted
from promptopt.data.sources import read_source
from promptopt.data.splitting import arrange, text_key
from promptopt.data.table import MAX_CLASSES, Table, read_options
from promptopt.errors import UserError
from promptopt.settings import DataSettings, TaskSettings
from promptopt.tasks.classification.data import descriptions

# The marks that may join labels in a cell. `C#` and `C++` are whole.
MARKS = (r"[;|]|(?<=\w)#(?=\w)", ",", r"[/+&](?=\s*\w)(?<!\+\+)")
# Without doubt, the data has several labels a row if this many rows, and this share of them, do.
FEWEST_ROWS, SMALLEST_SHARE = 2, 0.05


def load(
    data: DataSettings,
    task: TaskSettings,
    slots: Sequence[str],
    given: Mapping[str, Table] | None,
    test_is_enough: bool,
    marks: Sequence[str] = MARKS,
) -> Loaded:
    options = read_options(data, slots)
    remarks, (tables, _) = options.remarks, read_source(data, task, options, given)
    if data.unlabelled:
        remarks.warnings.append("data.unlabelled has no effect, because task=multilabel does not use it")
    found: dict[str, list[tuple[str, dict[str, str], list[str]]]] = {}
    columns, column = dict[str, str](), None
    for split, table in (tables if data.label or not tables else merge_flags(tables, remarks)).items():
        if not table.rows:
            raise UserError(f"{table.source} is empty. It needs rows with a text and their labels.")
        own = slot_columns(table, slots, data, columns)
        named = label_column(table, data, own.values(), column)
        written = named_positions(table, named, task.labels, remarks)
        # Beside empty lists, or in a labelling tool's file, an empty cell is a row that nobody has labelled.
        needed = named if "[]" in written or is_annotated(table) else None
        cells = _split(table, named, written, task.labels or (), marks)
        rows = usable_rows(table, own, ("label", needed), written, remarks)
        found[split] = [(table.place(row), table.fields(row, own), _kept(cells[row], data)) for row in rows]
        if column is None:
            columns, column = own, named
            remarks.notes.append(f"Read {counted(len(rows), 'row')} of {table.source}, with their labels in {named!r}")
            note_unused_prose(table, [*own.values(), named], remarks)

    if "train" in found:
        given_rows = [Example(fields, "", JOINER.join(names)) for _, fields, names in found["train"]]
        check_texts(given_rows, (), tables["train"].source, columns, data)
    counts = Counter(name for rows in found.values() for _, _, names in rows for name in names)
    spelled = spellings(counts, task.labels, remarks)
    labels = list(task.labels or natural_order(set(spelled.values())))
    if found and (not 2 <= len(labels) <= MAX_CLASSES or any(JOINER.strip() in label for label in labels)):
        raise UserError(
            f"{column!r} must hold from 2 to {MAX_CLASSES} labels, none with a `;`, but has {listed(labels)}."
        )
    examples = {
        split: _merged([_example(*row, spelled, labels) for row in rows], labels, remarks)
        for split, rows in found.items()
    }
    for split, first in list(examples.items())[:1]:
        remarks.notes.append(as_read(first, labels, [row.labels for row in first]))
        if split == "train":
            source = tables[split].source
            check_label_sets([row.labels for row in first], f"{source}: {column!r}", bool(task.labels), remarks)
    splits = replace(arrange(examples, [], data, remarks, test_is_enough), labels=labels)
    learned = {label for row in [*splits.train, *splits.dev] for label in row.labels}
    if splits.train and (missing := [label for label in labels if label not in learned]):
        remarks.warnings.append(f"Train and dev have no example of {listed(missing)}, so only the name tells it apart.")
    descriptions(task, labels)
    return Loaded(splits, columns, remarks.notes, remarks.warnings, column)


def load_if_certain(
    data: DataSettings, task: TaskSettings, slots: Sequence[str], given: Mapping[str, Table] | None
) -> Loaded | None:
    """A few rows with two labels may be slips, and a slash may be part of a name. Those leave a doubt."""
    try:
        loaded = load(data, task, slots, given, False, MARKS[:-1])
    except UserError:
        return None
    rows = [*loaded.splits.train, *loaded.splits.dev, *loaded.splits.test]
    several = sum(JOINER in row.reference for row in rows)
    note = (
        f"{counted(several, 'row')} have several labels, so this is task=multilabel, in which a row may also have none"
    )
    return (
        replace(loaded, notes=[*loaded.notes, note])
        if several >= max(FEWEST_ROWS, SMALLEST_SHARE * len(rows))
        else None
    )


def _split(
    table: Table, column: str, cells: Sequence[str], fixed: Collection[str], marks: Sequence[str]
) -> list[list[str]]:
    """Each cell's labels. Plain cells are split at the first group of marks that the column holds.

    Another mark splits only a name whose parts are all labels too, and the `fixed` labels stay whole.
    """
    whole = set(map(label_key, fixed))
    plain = [cell for cell in cells if names_in(parsed(cell)) == [cell] and label_key(cell) not in whole]
    splittable = set(plain)
    mark = next((mark for mark in marks if any(split_names(cell, mark, whole)[1:] for cell in splittable)), "(?!)")
    numbered, found = table.class_names.get(column, ()), []
    for index, cell in enumerate(cells):
        if (names := split_names(cell, mark, whole) if cell in splittable else names_in(parsed(cell))) is None:
            raise UserError(f"{table.place(index)} has {quoted(cell)} in {column!r}, which is no list of labels.")
        names = [numbered[int(name)] if name.isdigit() and int(name) < len(numbered) else name for name in names]
        found.append([name.strip() for name in names if tidy(name)])
    known = whole | {label_key(name) for names in found for name in names}

    def parts(name: str) -> list[str]:
        own = split_names(name, "|".join(marks), whole)
        return own if label_key(name) not in whole and known.issuperset(map(label_key, own)) else [name]

    return [[part for name in names for part in parts(name)] for names in found]


def _kept(names: list[str], data: DataSettings) -> list[str]:
    markers = [data.no_label] if isinstance(data.no_label, str) else data.no_label or []
    return [name for name in names if label_key(name) not in map(label_key, markers)]


def _example(
    place: str, fields: dict[str, str], names: list[str], spelled: dict[str, str], labels: list[str]
) -> Example:
    if strange := [name for name in names if name not in spelled]:
        raise UserError(f"{place} has the label {quoted(strange[0])}, which is not among {listed(labels, 20)}.")
    own = {spelled[name] for name in names}
    return Example(fields, "", JOINER.join(label for label in labels if label in own))


def _merged(rows: list[Example], labels: Sequence[str], remarks: Remarks) -> list[Example]:
    """A file may have a row for each text and label. Rows with one text and different labels become one."""
    groups = defaultdict(list)
    for row in rows:
        groups[text_key(row)].append(row)
    spread = {key: own for key, own in groups.items() if len({row.reference for row in own}) > 1}
    if not spread:
        return rows
    remarks.notes.append(f"Joined the labels of {counted(len(spread), 'text')} that came in several rows")
    found = [row for row in rows if text_key(row) not in spread]
    for own in spread.values():
        given = {label for row in own for label in row.labels}
        found.append(replace(own[0], reference=JOINER.join(label for label in labels if label in given)))
    return found
