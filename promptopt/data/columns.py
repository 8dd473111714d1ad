"""Which column fills each slot of the template, and which holds the labels or the references."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass

from promptopt.data.examples import listed, quoted
from promptopt.data.table import MAX_CLASSES, Table, parsed
from promptopt.errors import UserError
from promptopt.settings import DataSettings, TaskSettings

_SAMPLE_ROWS = 1000
_TEXTS = """sentence sentences review reviews content body message messages comment comments tweet tweets question input
description utterance document phrase query feedback post ticket headline abstract article texte texto testo tekst"""
_LABELS = """class classes classification category categories target sentiment intent topic tag polarity emotion y gold
kategorie catégorie categoria categoría etiqueta étiquette klasse classe"""
# The names that people give to columns. One in an earlier set is preferred to any in a later one.
TEXT_NAMES = ({"text", "texts"}, set(_TEXTS.split()))
LABEL_NAMES = ({"label", "labels"}, set(_LABELS.split()))
REFERENCE_NAMES = (
    {"reference", "references"},
    {"answer", "answers", "output", "rewrite", "summary", "translation", "response", "completion", "expected"},
    {"target", "label", "gold"},
)
FAMILIAR_NAMES = frozenset().union(*TEXT_NAMES, *LABEL_NAMES)
# A model wrote such a column, as `predict` writes `prediction` and `p_LABEL`.
_PREDICTED = re.compile(r"(?i)p_.+|(.*[ _.])?pred(ict(ions?|ed))?([ _.].*)?")
# Argilla ends the column of people's answers with this. Its other columns hold a model's suggestions and statuses.
RESPONSES = ".responses"


@dataclass(frozen=True)
class Roles:
    """The column that has each role in one table."""

    table: Table
    slots: dict[str, str]
    label: str | None
    reference: str | None


def find_roles(
    table: Table, slots: Sequence[str], data: DataSettings, task: TaskSettings, first: Roles | None
) -> Roles:
    """`first` holds the roles in the run's first table, whose columns are tried before any guess."""
    if first and isinstance(data.train, list):
        # The settings describe the first of several files, and hold for another only if it has such a column.
        data = data.model_copy(update={key: find_column(table, getattr(data, key)) for key in ("text", "label")})
    is_style = task.kind == "style"
    reference = _reference_column(table, data, slots, is_style) if is_style or task.kind == "generate" else None
    like = first.slots if first else {}
    found = {}
    # A reward without a task LM needs no slots.
    with suppress(UserError) if task.kind == "custom" and not (data.text or like) else nullcontext():
        found = slot_columns(table, slots, data, like, reference)
    taken = {*found.values(), reference}
    has_styles = data.label or (set(table.columns) - taken and (not task.judge or names_a_label(table, "style")))
    if task.generates and not (is_style and has_styles):
        return Roles(table, found, None, reference)
    label = label_column(table, data, taken, (first and first.label) or ("style" if is_style else None))
    return Roles(table, found, label, reference)


def slot_columns(
    table: Table, slots: Sequence[str], data: DataSettings, like: Mapping[str, str], reference: str | None = None
) -> dict[str, str]:
    """Return the column of each slot. `like` holds those that another file used, which are tried before any guess."""
    found = {slot: find_column(table, like.get(slot)) or find_column(table, slot) for slot in slots if slot != "text"}
    if missing := [slot for slot in found if found[slot] is None]:
        raise _mistake(table, f"has no column {missing[0]!r}", "Name it in a header row, or change task.template.")
    if "text" in slots:
        # A path's own column holds answers too.
        answers = [each for name in (data.label, reference) if name for each in (name, name.split(".")[0])]
        taken = [*found.values(), *(find_column(table, name) for name in answers)]
        found["text"] = _text_column(table, data, find_column(table, like.get("text")), taken)
    return {slot: str(found[slot]) for slot in slots}


def _text_column(table: Table, data: DataSettings, same: str | None, taken: Sequence[str | None]) -> str:
    free = [column for column in table.columns if column not in taken]
    if data.text is not None and (table.has_header or len(table.columns) > 1):
        return asked_for(table, data.text, "data.text")
    candidates = [column for column in free if name_key(column) in TEXT_NAMES[0]] or _guess_texts(table, free)
    if len(candidates) == 1 and not candidates[0].startswith("column"):
        # The second text of a pair is often named after the first.
        second = rf"{re.escape(name_key(candidates[0]).rstrip('1 '))} ?(2|pair)|hypothesis"
        candidates += [each for each in free if each not in candidates and re.fullmatch(second, name_key(each))]
    # A made-up name such as `column1` says little about another file, so it only breaks a tie.
    return same if same and (table.has_header or same in candidates) else _the_only(table, candidates, "text")


def _guess_texts(table: Table, free: Sequence[str]) -> list[str]:
    flat = [column for column in free if not table.is_nested(column) and name_key(column) not in LABEL_NAMES[0]]
    if len(table.columns) == 1:
        return flat
    cells = {column: table.cells(column, _SAMPLE_ROWS) for column in flat if not is_id(column)}
    words = {column: mean for column in cells if (mean := mean_words(cells[column])) >= 0.5}
    worded = [column for column in words if len(tally(cells[column])) > 1] or list(words)
    varied = [column for column in worded if not is_categorical(cells[column])] or worded
    longest = max(map(words.__getitem__, varied), default=0)
    # A column named `ticket` may hold codes, and one named `feedback` may hold the labels.
    if named := _by_name([column for column in varied if words[column] >= min(longest, 2)], TEXT_NAMES):
        return named
    others = [column for column in varied if not _by_name([column], LABEL_NAMES)]
    longest = max(map(words.__getitem__, others), default=0)
    return [column for column in others if words[column] >= min(longest / 1.5, 3)]


def label_column(table: Table, data: DataSettings, taken: Collection[str | None], like: str | None) -> str:
    """Return the column of labels. `like` is the one that another file used."""
    free = [column for column in table.columns if column not in taken]
    if data.label is not None:
        if (column := asked_for(table, data.label, "data.label")) in taken:
            raise _mistake(table, f"would have {column!r} as both a text and the label", "Set data.text or data.label.")
        return column
    if not free:
        fix = "Give each row a label. If an unusual mark or only a space parts it from the text, set data.separator."
        raise _mistake(table, "has no column of labels", fix)
    same = [column for column in free if column == find_column(table, like)]
    guesses = same if same and table.has_header else guess_labels(table, free) or same
    if not guesses and (predicted := list(filter(is_predicted, free))):
        problem = f"has a model's predictions in {listed(predicted, 3)}, and no column that is named as labels are"
        raise _mistake(table, problem, "Set data.label to the column that holds the true labels.")
    return _the_only(table, guesses, "label")


def guess_labels(table: Table, free: Sequence[str]) -> list[str]:
    if named := [each for each in free if name_key(each) in LABEL_NAMES[0]] or [*filter(table.class_names.get, free)]:
        return named
    if answers := [column for column in free if column.endswith(RESPONSES)]:
        return [each for each in answers if _by_name([each.removesuffix(RESPONSES)], LABEL_NAMES)] or answers
    if any(map(is_predicted, free)):
        return _by_name([each for each in free if not (is_predicted(each) or each.startswith("nearest"))], LABEL_NAMES)
    cells = {column: own for column in free if any(map(str.strip, own := table.cells(column)))}
    flat = [each for each in cells if not table.is_nested(each)]
    plain = [each for each in cells if not is_id(each)]
    repeating = [each for each in flat if 2 <= len(tally(cells[each])) <= MAX_CLASSES and is_categorical(cells[each])]
    are_unnamed = {"column1", "column2"} <= set(table.columns)
    only = plain if len(plain) == 1 and (are_unnamed or table.is_nested(plain[0])) else []
    named = _by_name(flat, LABEL_NAMES) or _by_name(plain, LABEL_NAMES)
    return named or [column for column in repeating if column in plain] or only or repeating


def _reference_column(table: Table, data: DataSettings, slots: Sequence[str], is_optional: bool) -> str | None:
    """Return the column of wanted outputs. Where one is needed, there are no labels, so data.label names it too."""
    asked = data.reference or (None if is_optional else data.label)
    taken = [find_column(table, name) for name in (*slots, data.text)]
    free = [column for column in table.columns if column not in taken]
    if asked:
        column = asked_for(table, asked, "data.reference")
    elif not is_optional:
        last = free[-1:] if len(table.columns) == len(slots) + 1 else []
        column = _the_only(table, _by_name(free, REFERENCE_NAMES) or last, "reference")
    elif not (column := next((each for each in free if name_key(each) in ("reference", "rewrite")), "")):
        return None
    # A printed list may be several right answers or one output. It is the latter only if the user says so.
    is_plural = name_key(column).endswith(("answers", "references", "aliases"))
    for row in table.rows if is_plural or not asked else ():
        value = parsed(cell := table.text(row, column, "data.reference"))
        is_list = isinstance(value, list) and cell.lstrip()[0] != "(" and (is_plural or str in map(type, value))
        if is_list or (is_plural and cell.startswith("{")):
            path = f"{column}.0" if is_list else f"{column}.text.0"
            other = "rename the column" if is_plural else f"set data.reference={column}"
            raise UserError(
                f"{table.place(row.number)}: {column!r} holds a list or an object, {quoted(cell)}, not one text. Set "
                f"data.reference to a path such as {path} or, if the whole cell is the wanted output, {other}."
            )
    return column


def unused_prose(table: Table, used: Collection[str | None]) -> list[str]:
    free = [column for column in table.columns if column not in used and not table.is_nested(column)]
    rest = {column: table.cells(column, _SAMPLE_ROWS) for column in free}
    return [column for column, cells in rest.items() if mean_words(cells) >= 2 and not is_categorical(cells)]


def name_key(name: str) -> str:
    """`Review Text`, `review_text` and `reviewText` are one name. So are `text` and its repeat `text (2)`."""
    name = re.sub(r" \(\d+\)$", "", unicodedata.normalize("NFKC", name[:200]))
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())) or name


def find_column(table: Table, name: str | None) -> str | None:
    if name is None or name in table.columns:
        return name
    matches = [column for column in table.columns if name_key(column) == name_key(name)]
    return matches[0] if len(matches) == 1 else None


def asked_for(table: Table, name: str, key: str) -> str:
    """Return the column that the setting `key` gives by its name, or by its number from 1."""
    numbered = {str(number): column for number, column in enumerate(table.columns, 1)}
    if column := find_column(table, name) or numbered.get(name):
        return column
    raise _mistake(table, f"has no column {name!r}", f"Set {key} to one of them.")


def names_a_label(table: Table, name: str | None) -> bool:
    """Tell whether the table may have the label column `name`, or has another that is plainly named as one."""
    return bool(not table.has_header or find_column(table, name) or _by_name(table.columns, LABEL_NAMES))


def is_predicted(column: str) -> bool:
    return _PREDICTED.fullmatch(column[:200]) is not None


def is_id(column: str) -> bool:
    """Tell whether the column keeps track of rows, and so holds neither texts nor labels."""
    return name_key(column).rpartition(" ")[2] in ("id", "idx", "index", "uuid", "url", "annotator", "split")


def is_number(text: str) -> bool:
    """Dates and times count too: like numbers, they are neither prose nor column names."""
    return re.fullmatch(r"\s*[-+]?\d[\d.,:/T -]*([AP]M|Z)?", text) is not None


def mean_words(cells: Sequence[str]) -> float:
    """Thai, kana and Han are written without spaces, so two of their characters count as a word."""
    texts = [cell[:500] for cell in cells if cell.strip()]
    words = " ".join(text for text in texts if not is_number(text))
    unspaced = re.findall("[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]", words)
    return (len(words.split()) + len(unspaced) / 2) / max(len(texts), 1)


def tally(cells: Sequence[str]) -> Counter[str]:
    return Counter(cell.strip().casefold() for cell in cells if cell.strip())


def is_categorical(cells: Sequence[str]) -> bool:
    """Tell whether the cells are short and most of them repeat, as labels do."""
    counts = tally(cells)
    repeated = sum(count for count in counts.values() if count > 1)
    return repeated > 0 and 2 * repeated >= counts.total() and mean_words(list(counts)) <= 5


def _by_name(columns: Sequence[str], ranks: Sequence[Collection[str]]) -> list[str]:
    """Whole names come first, then names that end in a familiar word, such as `Ticket category`."""
    for names in ranks:
        if whole := [column for column in columns if name_key(column) in names]:
            return whole
    return [column for column in columns if any(name_key(column).rpartition(" ")[2] in names for names in ranks)]


def _the_only(table: Table, candidates: Sequence[str], role: str) -> str:
    if len(candidates) != 1:
        problem = f"could have its {role}s in {listed(candidates)}" if candidates else f"has no obvious {role} column"
        fix = f"Set data.{role} to the one to use, or to a path into it."
        if role == "text" and candidates:
            slots = " ".join(f"{{{column}}}" for column in candidates[:8])
            fix = f"To read them together, set 'task.template={slots} {{prompt}} {{mask}}'. To read one, set data.text."
        raise _mistake(table, problem, fix)
    return candidates[0]


def _mistake(table: Table, problem: str, fix: str) -> UserError:
    columns = f"columns are {listed(table.columns, 30)}"
    first = table.rows[0].cells if table.rows else {}
    if not table.has_header:
        columns += f", as it was read without a header (see data.header), and start with {listed([*first.values()], 4)}"
    if paths := [path for column in first if table.is_nested(column) for path in _paths(column, first[column])]:
        columns += f", with the paths {listed(paths, 12)}"
    return UserError(f"{table.source} {problem}. Its {columns}. {fix}")


def _paths(path: str, cell: object) -> list[str]:
    """Return the paths to the plain values in a nested cell. Of a list, follow the first item."""
    value = parsed(cell)
    if isinstance(value, list):
        return [each for item in value[:1] for each in _paths(path, item)]
    if isinstance(value, dict) and path.count(".") < 6:
        return [each for key, item in value.items() for each in _paths(f"{path}.{key}", item)]
    return [path]
