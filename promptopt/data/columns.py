"""Which column fills each slot of the template, and which holds the labels."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence

from promptopt.data.cells import is_categorical, mean_words, parsed, tally
from promptopt.data.remarks import Remarks, listed
from promptopt.data.table import MAX_CLASSES, Table
from promptopt.errors import ColumnError
from promptopt.settings import DataSettings

_SAMPLE_ROWS = 1000
_TEXTS = """sentence sentences review reviews content body message messages comment comments tweet tweets question input
description utterance document phrase query feedback post ticket headline abstract article texte texto testo tekst"""
_LABELS = """class classes classification category categories target sentiment intent topic tag polarity emotion y gold
kategorie catégorie categoria categoría etiqueta étiquette klasse classe"""
# The names that people give to columns. One in the first set is preferred to any in the second.
TEXT_NAMES = ({"text", "texts"}, set(_TEXTS.split()))
LABEL_NAMES = ({"label", "labels"}, set(_LABELS.split()))
# A model wrote such a column, as `predict` writes `prediction` and `p_LABEL`.
_PREDICTED = re.compile(r"(?i)p_.+|(.*[ _.])?pred(ict(ions?|ed))?([ _.].*)?")
# Argilla ends the column of people's answers with this. Its other columns hold a model's suggestions and statuses.
RESPONSES = ".responses"


def name_key(name: str) -> str:
    """`Review Text`, `review_text` and `reviewText` are one name. So are `text` and its repeat `text (2)`."""
    name = re.sub(r" \(\d+\)$", "", unicodedata.normalize("NFKC", name[:200]))
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())) or name


def known_names(wanted: Collection[str]) -> set[str]:
    return set(map(name_key, wanted)).union(*TEXT_NAMES, *LABEL_NAMES)


def slot_columns(
    table: Table, slots: Sequence[str], data: DataSettings, like: Mapping[str, str], others: Sequence[str | None] = ()
) -> dict[str, str]:
    """`like` holds the columns that another file used. They are tried before any guess, which skips `others`."""
    found = {slot: find_column(table, like.get(slot)) or find_column(table, slot) for slot in slots if slot != "text"}
    if missing := [slot for slot in found if found[slot] is None]:
        raise _mistake(table, f"has no column {missing[0]!r}", "Name it in a header row, or change task.template.")
    if "text" in slots:
        answers = [name for name in (data.label, *others) if name]
        # A path's own column holds answers too.
        taken = [
            *found.values(),
            *(find_column(table, each) for name in answers for each in (name, name.split(".")[0])),
        ]
        found["text"] = _text_column(table, data, find_column(table, like.get("text")), taken)
    return {slot: str(found[slot]) for slot in slots}


def label_column(table: Table, data: DataSettings, taken: Collection[str], like: str | None) -> str:
    free = [column for column in table.columns if column not in taken]
    same = find_column(table, like)
    if data.label is not None:
        if (column := asked_for(table, data.label, "data.label")) in taken:
            raise _mistake(table, f"would have {column!r} as both a text and the label", "Set data.text or data.label.")
        return column
    if not free:
        fix = "Give each row a label. If an unusual mark or only a space parts it from the text, set data.separator."
        raise _mistake(table, "has no column of labels", fix)
    guesses = [] if same in free and table.has_header else guess_labels(table, free)
    if not guesses and same not in free and (predicted := list(filter(is_predicted, free))):
        problem = f"has a model's predictions in {listed(predicted, 3)}, and no column that is named as labels are"
        raise _mistake(table, problem, "Set data.label to the column that holds the true labels.")
    return str(same) if same in free and not guesses else the_only(table, guesses, "label")


def guess_labels(table: Table, free: Sequence[str]) -> list[str]:
    if named := [each for each in free if name_key(each) in LABEL_NAMES[0]] or [*filter(table.class_names.get, free)]:
        return named
    if answers := [column for column in free if column.endswith(RESPONSES)]:
        return [each for each in answers if by_name([each.removesuffix(RESPONSES)], LABEL_NAMES)] or answers
    if any(map(is_predicted, free)):
        return by_name([each for each in free if not (is_predicted(each) or each.startswith("nearest"))], LABEL_NAMES)
    cells = {column: table.cells(column) for column in free if any(map(str.strip, table.cells(column)))}
    flat = [each for each in cells if each not in table.nested]
    plain = [each for each in cells if not is_id(each)]
    repeating = [each for each in flat if 2 <= len(tally(cells[each])) <= MAX_CLASSES and is_categorical(cells[each])]
    are_unnamed = {"column1", "column2"} <= set(table.columns)
    only = plain if len(plain) == 1 and (are_unnamed or plain[0] in table.nested) else []
    named = by_name(flat, LABEL_NAMES) or by_name(plain, LABEL_NAMES)
    return named or [column for column in repeating if column in plain] or only or repeating


def find_column(table: Table, name: str | None) -> str | None:
    if name is None or name in table.columns:
        return name
    matches = [column for column in table.columns if name_key(column) == name_key(name)]
    return matches[0] if len(matches) == 1 else None


def names_a_label(table: Table, name: str) -> bool:
    """Whether the table may have the label column `name`, or has another that is plainly named as one."""
    return bool(not table.has_header or find_column(table, name) or by_name(table.columns, LABEL_NAMES))


def asked_for(table: Table, name: str, key: str) -> str:
    """The column that the setting `key` gives by its name, or by its number from 1."""
    numbered = {str(number): column for number, column in enumerate(table.columns, 1)}
    if column := find_column(table, name) or numbered.get(name):
        return column
    raise _mistake(table, f"has no column {name!r}", f"Set {key} to one of them.")


def the_only(table: Table, candidates: Sequence[str], role: str) -> str:
    if len(candidates) != 1:
        problem = f"could have its {role}s in {listed(candidates)}" if candidates else f"has no obvious {role} column"
        fix = f"Set data.{role} to the one to use, or to a path into it."
        if role == "text" and candidates:
            slots = " ".join(f"{{{column}}}" for column in candidates[:8])
            fix = f"To read them together, set 'task.template={slots} {{prompt}} {{mask}}'. To read one, set data.text."
        raise _mistake(table, problem, fix)
    return candidates[0]


def by_name(columns: Sequence[str], ranks: Sequence[Collection[str]]) -> list[str]:
    """Whole names first, then names that end in a familiar word, such as `Ticket category`."""
    for names in ranks:
        if whole := [column for column in columns if name_key(column) in names]:
            return whole
    return [column for column in columns if any(name_key(column).rpartition(" ")[2] in names for names in ranks)]


def is_predicted(column: str) -> bool:
    return _PREDICTED.fullmatch(column[:200]) is not None


def is_id(column: str) -> bool:
    """Whether the column keeps track of rows, and so holds neither texts nor labels."""
    return name_key(column).rpartition(" ")[2] in ("id", "idx", "index", "uuid", "url", "annotator", "split")


def note_unused_prose(table: Table, used: Collection[str | None], remarks: Remarks) -> None:
    rest = {each: table.cells(each, _SAMPLE_ROWS) for each in table.columns if each not in (*used, *table.nested)}
    if prose := [column for column, cells in rest.items() if mean_words(cells) >= 2 and not is_categorical(cells)]:
        remarks.notes.append(f"The text in {listed(prose)} is not used. To use it, give it a slot in task.template.")


def _text_column(table: Table, data: DataSettings, same: str | None, taken: Sequence[str | None]) -> str:
    if not table.has_header and len(table.columns) == 1 and not any(taken):
        return table.columns[0]
    if data.text is not None:
        return asked_for(table, data.text, "data.text")
    free = [column for column in table.columns if column not in taken]
    candidates = [column for column in free if name_key(column) in TEXT_NAMES[0]] or _guess_texts(table, free)
    if len(candidates) == 1 and not candidates[0].startswith(
        "column"
    ):  # The second text of a pair is often named after the first.
        second = rf"{re.escape(name_key(candidates[0]).rstrip('1 '))} ?(2|pair)|hypothesis"
        candidates += [each for each in free if each not in candidates and re.fullmatch(second, name_key(each))]
    # A made-up name such as `column1` says little about another file, so it only breaks a tie.
    return same if same and (table.has_header or same in candidates) else the_only(table, candidates, "text")


def _guess_texts(table: Table, free: Sequence[str]) -> list[str]:
    flat = [column for column in free if column not in table.nested and name_key(column) not in LABEL_NAMES[0]]
    if len(table.columns) == 1:
        return flat
    words = {column: mean_words(table.cells(column, _SAMPLE_ROWS)) for column in flat if not is_id(column)}
    worded = [column for column in words if words[column] >= 0.5]
    worded = [column for column in worded if len(tally(table.cells(column, _SAMPLE_ROWS))) > 1] or worded
    varied = [column for column in worded if not is_categorical(table.cells(column, _SAMPLE_ROWS))] or worded
    longest = max(map(words.__getitem__, varied), default=0)
    # A column named `ticket` may hold codes, and one named `feedback` may hold the labels.
    if named := by_name([column for column in varied if words[column] >= min(longest, 2)], TEXT_NAMES):
        return named
    others = [column for column in varied if not by_name([column], LABEL_NAMES)]
    longest = max(map(words.__getitem__, others), default=0)
    return [column for column in others if words[column] >= min(longest / 1.5, 3)]


def _mistake(table: Table, problem: str, fix: str) -> ColumnError:
    columns = f"columns are {listed(table.columns, 30)}"
    if not table.has_header and table.rows:
        columns += f", as it was read without a header (see data.header), and start with {listed(table.rows[0], 4)}"
    if paths := [path for column in table.nested if table.rows for path in _paths(column, table.cells(column, 1)[0])]:
        columns += f", with the paths {listed(paths, 12)}"
    return ColumnError(f"{table.source} {problem}. Its {columns}. {fix}")


def _paths(path: str, cell: object) -> list[str]:
    """This returns the paths to the plain values in a nested cell. Of a list, it follows the first item."""
    value = parsed(cell)
    if isinstance(value, list):
        return [each for item in value[:1] for each in _paths(path, item)]
    if isinstance(value, dict) and path.count(".") < 6:
        return [each for key, item in value.items() for each in _paths(f"{path}.{key}", item)]
    return [path]
