"""Which column fills each slot of the template, and which holds the labels or the references."""

from collections.abc import Mapping, Sequence
from functools import partial

from promptopt.data.cells import is_categorical, mean_words, tally
from promptopt.data.limits import MAX_CLASSES
from promptopt.data.names import LABEL_NAMES, REFERENCE_NAMES, TEXT_NAMES, name_key
from promptopt.data.records import SAMPLE_ROWS
from promptopt.data.remarks import listed, quoted
from promptopt.data.table import Table
from promptopt.errors import UserError
from promptopt.settings import DataSettings


def slot_columns(
    table: Table,
    slots: Sequence[str],
    data: DataSettings,
    preferred: Mapping[str, str],
    others: Sequence[str | None] = (),
) -> dict[str, str]:
    """`preferred` holds the columns that another file used. They are tried before any guess, which skips `others`."""
    found = {}
    for slot in slots:
        if slot != "text":
            column = find_column(table, preferred.get(slot)) or find_column(table, slot)
            if column is None:
                raise UserError(
                    f"{table.source} has no column {slot!r} for the template's slot {{{slot}}}. "
                    f"{_describe(table)} Name the column in a header row, or change task.template."
                )
            found[slot] = column
    if "text" in slots:
        taken = [*found.values(), find_column(table, data.label), *others]
        found["text"] = _text_column(table, data, preferred.get("text"), taken)
    for column in found.values():
        _check_flat(table, column, "one text", "data.text")
    return {slot: found[slot] for slot in slots}


def label_column(table: Table, data: DataSettings, taken: Sequence[str], preferred: str | None) -> str:
    free = [column for column in table.columns if column not in taken]
    if data.label is not None:
        column = _asked_for(table, data.label, "data.label")
        if column in taken:
            raise UserError(
                f"{table.source}: the column {column!r} is both a text and the label. {_describe(table)} "
                "Set data.text and data.label to different columns."
            )
    elif table.has_header and (same := find_column(table, preferred)) in free:
        column = str(same)
    else:
        column = _guess_label(table, free)
    _check_flat(table, column, "one label", "data.label")
    return column


def reference_column(table: Table, data: DataSettings, slots: Sequence[str], required: bool) -> str | None:
    """The wanted outputs. Where they are `required`, they stand in for labels, and `data.label` names them too."""
    free = [column for column in table.columns if column not in map(partial(find_column, table), [*slots, data.text])]
    if asked := data.reference or (data.label if required else None):
        found = [_asked_for(table, asked, "data.reference")]
    elif not required:
        found = [column for column in free if name_key(column) in ("reference", "rewrite")][:1]
    elif not (found := _by_name(free, REFERENCE_NAMES)) and len(table.columns) == len(slots) + 1:
        found = free[-1:]
    if required and len(found) != 1:
        problem = f"could be in {listed(found)}" if found else "are in no obvious column"
        raise UserError(f"{table.source}: the references {problem}. {_describe(table)} Set data.reference to one.")
    for column in found:
        _check_flat(table, column, "one text", "data.reference")
    return found[0] if found else None


def names_a_label(table: Table, name: str) -> bool:
    """Whether the table has the label column `name`, or another that is plainly named as one."""
    return bool(not table.has_header or find_column(table, name) or _by_name(table.columns, LABEL_NAMES))


def find_column(table: Table, name: str | None) -> str | None:
    if name is None or name in table.columns:
        return name
    matches = [column for column in table.columns if name_key(column) == name_key(name)]
    return matches[0] if len(matches) == 1 else None


def _asked_for(table: Table, name: str, key: str) -> str:
    if column := find_column(table, name):
        return column
    if name.isdecimal() and len(name) < 9 and 1 <= int(name) <= len(table.columns):
        return table.columns[int(name) - 1]
    raise UserError(f"{table.source} has no column {name!r}. {_describe(table)} Set {key} to one of them.")


def _text_column(table: Table, data: DataSettings, preferred: str | None, taken: Sequence[str | None]) -> str:
    if not table.has_header and len(table.columns) == 1 and not any(taken):
        return table.columns[0]
    if data.text is not None:
        return _asked_for(table, data.text, "data.text")
    same = find_column(table, preferred)
    # A made-up name such as `column1` says nothing about another file.
    if same and table.has_header:
        return same
    free = [column for column in table.columns if column not in taken]
    candidates = [column for column in free if name_key(column) in TEXT_NAMES[0]] or _guess_texts(table, free)
    if len(candidates) == 1:
        return candidates[0]
    if same in candidates:
        return str(same)
    problem = f"could be in {listed(candidates)}" if candidates else "is in no obvious column"
    raise UserError(f"{table.source}: the text {problem}. {_describe(table)} Set data.text to one of them.")


def _guess_texts(table: Table, free: Sequence[str]) -> list[str]:
    cells = {
        column: table.cells(column, SAMPLE_ROWS)
        for column in free
        if column not in table.nested and name_key(column) not in LABEL_NAMES[0]
    }
    if len(table.columns) == 1:
        return list(cells)
    words = {column: mean_words(cells[column]) for column in cells if not _is_id(column)}
    worded = [column for column in words if words[column] >= 0.5]
    varied = [column for column in worded if not is_categorical(cells[column])]
    longest = max((words[column] for column in varied or worded), default=0)
    # A column named `ticket` may hold codes, and one named `feedback` may hold the labels.
    named = _by_name([column for column in varied or worded if words[column] >= min(longest, 2)], TEXT_NAMES)
    if named or not worded:
        return named or _by_name([column for column in cells if not table.rows], TEXT_NAMES)
    unlabelled = [column for column in varied or worded if not _by_name([column], LABEL_NAMES)]
    longest = max((words[column] for column in unlabelled), default=0)
    return [column for column in unlabelled if words[column] >= min(longest / 1.5, 3)]


def _guess_label(table: Table, free: Sequence[str]) -> str:
    candidates = [column for column in free if name_key(column) in LABEL_NAMES[0]]
    candidates = candidates or [column for column in free if column in table.class_names]
    if not candidates:
        counts = {column: tally(table.cells(column)) for column in free if column not in table.nested}
        filled = [column for column in counts if counts[column]]
        repeating = [
            column
            for column in filled
            if 2 <= len(counts[column]) <= MAX_CLASSES and is_categorical(table.cells(column))
        ]
        only = filled if len(filled) == 1 and not _is_id(filled[0]) and not table.has_header else []
        candidates = _by_name(filled, LABEL_NAMES) or repeating or only
    if len(candidates) == 1:
        return candidates[0]
    if not free:
        raise UserError(
            f"{table.source} has no column of labels. {_describe(table)} Training needs a table with a text "
            "and a label in each row, separated by a comma, tab, semicolon or |. Name them with data.text "
            "and data.label."
        )
    problem = f"could be in {listed(candidates)}" if candidates else "are in no obvious column"
    raise UserError(f"{table.source}: the labels {problem}. {_describe(table)} Set data.label to one of them.")


def _by_name(columns: Sequence[str], ranks: Sequence[frozenset[str]]) -> list[str]:
    """Whole names first, then names that end in a familiar word, such as `Ticket category`."""
    for names in ranks:
        if whole := [column for column in columns if name_key(column) in names]:
            return whole
    return [column for column in columns if any(name_key(column).rpartition(" ")[2] in names for names in ranks)]


def _is_id(column: str) -> bool:
    return name_key(column).rpartition(" ")[2] in ("id", "idx", "index", "uuid", "url")


def _check_flat(table: Table, column: str, expected: str, key: str) -> None:
    if column in table.nested:
        index = table.nested[column]
        cell = table.cells(column, index + 1)[index]
        raise UserError(
            f"{table.place(index)}: {column!r} holds a list or an object ({quoted(cell)}), not {expected}. "
            f"Give each row {expected}, or set {key} to another column."
        )


def _describe(table: Table) -> str:
    if table.has_header or not table.rows:
        return f"Its columns are {listed(table.columns, 30)}."
    return (
        f"It was read as having no header (see data.header), so its columns are {listed(table.columns, 30)}, "
        f"starting with {listed(table.rows[0], 4)}."
    )
