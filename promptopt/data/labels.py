"""What a cell of labels means: its spelling, and cells that hold a list, several labels, a code or a placeholder."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from decimal import Decimal
from functools import lru_cache
from itertools import compress

from promptopt.data.cells import cell_text, is_nested, parsed
from promptopt.data.columns import find_column
from promptopt.data.remarks import Remarks, listed, quoted
from promptopt.data.table import Table
from promptopt.errors import SeveralLabels, UserError
from promptopt.settings import DataSettings, TaskSettings

_SPREADSHEET_ERRORS = frozenset({"#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!"})
_NOT_YET = (
    r"\?+|to[ _-]?do|tb[acd]|t\.b\.d|fixme|unsup|(un|not[ _-](yet )?|to[ _-]be[ _-])(labell?ed|annotated|decided)"
)
# These are placeholders, whatever the other labels are.
_PLACEHOLDER = re.compile(rf"{_NOT_YET}|to be determined|to[ _-]label|no[ _-]label")
# These may as well be classes, as `skip` is for a music player, and `NA` among regions.
_DOUBTFUL = re.compile(
    r"skip(ped)?|x{3,}|[-\u2013\u2014_]+|\.\.+|-1|-100|-99+|n[/.]?a|\\n|nan|null|undefined|missing|blank"
)
# These are usually classes.
_CATCH_ALL = re.compile(r"none|unknown|unsure|pending")
# Of the placeholders, these say that a row's labels are not known, and the others that it has none.
UNDECIDED = re.compile(rf"{_NOT_YET}|to be determined|to[ _-]label|skip(ped)?|x{{3,}}|unsure|pending")
# A listed label is looked for across at most this many marks.
_LONGEST_NAME = 8
_AS_CLASS = "If such a cell is one class, list all the classes in task.labels."
_ONE_EACH = f"If rows may have several, set task=multilabel. If not, keep one in each, or set data.label. {_AS_CLASS}"


@lru_cache(maxsize=1024)
def tidy(label: str) -> str:
    """The label without stray spaces or invisible characters, and `1.0` as `1`. Empty if the cell holds no label."""
    label = " ".join(unicodedata.normalize("NFC", re.sub("[\0\xad\u200b\u200e\u200f\u2060\ufeff]", "", label)).split())
    if whole := re.fullmatch(r"(?:\+|(-))?(\d+)(?:\.0*|,0{1,2})?(?:[eE]\+00)?", label.replace("\u2212", "-")):
        return (whole[1] or "") + whole[2]
    return "" if label in _SPREADSHEET_ERRORS else label


@lru_cache(maxsize=1024)
def label_key(label: str) -> str:
    """Spellings with the same key are the same label."""
    key = tidy(unicodedata.normalize("NFKC", label)).casefold().replace("\u2019", "'")
    return key.removesuffix(".") or key


def natural_order(labels: Collection[str]) -> list[str]:
    if all(re.fullmatch(r"[-+]?\d+(\.\d+)?", label) for label in labels):
        return sorted(labels, key=lambda label: (Decimal(label), label))
    pieces = {label: re.findall(r"(\D*)(\d*)", label.casefold()) for label in labels}
    return sorted(labels, key=lambda label: ([(word, Decimal(digits or -1)) for word, digits in pieces[label]], label))


def spellings(counts: Counter[str], fixed: Sequence[str] | None, remarks: Remarks) -> dict[str, str]:
    """Maps each spelling to the `fixed` label that it matches, or without those to its commonest form."""
    if repeated := [label for label, count in Counter(fixed).items() if count > 1]:
        raise UserError(f"task.labels lists {listed(repeated)} more than once. List each label once.")
    forms: dict[str, Counter[str]] = defaultdict(Counter)
    for form, count in Counter(fixed).items() if fixed else ((tidy(each), n) for each, n in counts.items()):
        forms[label_key(form)][form] += count
    result = {}
    for spelling in sorted(counts):
        found = forms[key := label_key(spelling)]
        if not fixed:  # a tie goes to the plainest form, so that the order of the rows plays no part
            result[spelling] = max((found[form], form == key, -len(form), form) for form in found)[-1]
        elif (exact := [each for each in (spelling, tidy(spelling)) if each in found]) or len(found) == 1:
            result[spelling] = (exact or list(found))[0]  # task.labels may tell `a` from `A`
    if merged := [spelling for spelling, label in result.items() if spelling != label]:
        remarks.notes.append(f"Read the labels {listed(merged)} as {listed([result[each] for each in merged])}")
    return result


def row_labels(
    table: Table, column: str, cells: Sequence[str], data: DataSettings, fixed: Collection[str], remarks: Remarks
) -> list[list[str] | None]:
    """This returns each cell's one label, or None. The `fixed` labels are classes, whatever they look like."""
    exempt = set(map(label_key, fixed))
    labels = {}
    for cell in dict.fromkeys(cells):
        if (names := [cell] if label_key(cell) in exempt else names_in(parsed(cell))) is None:
            fix = f"Set data.label to a path, such as {column}.name."
            raise UserError(f"{_place(table, column, cells, cell)}, which is no label. {fix}")
        if names[1:] and len(set(map(label_key, names))) > 1:
            raise SeveralLabels(f"{_place(table, column, cells, cell)}, which is several labels. {_ONE_EACH}")
        labels[cell] = [name for name in names[:1] if tidy(name)]
    markers = placeholders(table, column, cells, labels, data, fixed, remarks)
    keys = {cell: key for cell, names in labels.items() if names and (key := label_key(names[0])) not in markers}
    known = set(keys.values()) | exempt
    joined, is_certain = _joined(known, exempt)
    if cell := next((cell for cell in keys if keys[cell] in joined), ""):
        found = _place(table, column, cells, cell)
        if is_certain:
            raise SeveralLabels(f"{found}, which looks like several labels. {_ONE_EACH}")
        remarks.warnings.append(f"{found}, which may be several labels, but was read as one. {_AS_CLASS}")
    if cell := next((cell for cell, key in keys.items() if key not in exempt and key.partition(": ")[2] in known), ""):
        problem = (
            f"{_place(table, column, cells, cell)}, which is another label after the prefix {cell.split(':')[0]!r}"
        )
        raise UserError(f"{problem}. Remove such prefixes. {_AS_CLASS}")
    return [labels[cell] if cell in keys else None for cell in cells]


def placeholders(
    table: Table,
    column: str,
    cells: Sequence[str],
    labels: Mapping[str, Sequence[str]],
    data: DataSettings,
    fixed: Collection[str],
    remarks: Remarks,
) -> set[str]:
    """This returns the keys of the labels that are no class. `labels` holds those of each different cell.

    It stops at one that may be either, unless the `fixed` classes show that it is none of them.
    """
    given = set(map(label_key, [data.no_label] if isinstance(data.no_label, str) else data.no_label or ()))
    if data.no_label == []:
        return given
    found = {label_key(name): (cell, tidy(name)) for cell, names in reversed(list(labels.items())) for name in names}
    free = found.keys() - given - set(map(label_key, fixed))
    if found.keys() <= {"-1", "0", "1"} or "-2" in found or "-101" in found:
        free = {key for key in free if not re.fullmatch(r"-\d+", key)}  # They are points on a scale.
    sure = set(filter(_PLACEHOLDER.fullmatch, free))
    doubtful = set(filter(_DOUBTFUL.fullmatch, free))
    classes = found.keys() - given - sure - doubtful
    if "done" in classes or not all(re.search(r"\w", key) for key in classes):
        # `todo` may be a class beside `done`, and so may `?` beside `!`.
        doubtful |= {key for key in sure if re.fullmatch(r"to.?do" if "done" in classes else r"\?+", key)}
    if not any(re.match(r"-?\d", key) for key in classes):
        doubtful -= {"-1"}
        sure |= free & {"-1"}
    if doubtful and not fixed:
        cell, name = found[min(doubtful)]
        setting = ",".join(found[key][1] if key in found else key for key in sorted(given | doubtful))
        raise UserError(
            f"{_place(table, column, cells, cell)}. If {quoted(name)} means that a row has no label, set "
            f"'data.no_label=[{setting}]'. If it is a class, list the classes in task.labels, or set data.no_label=[]."
        )
    if unnamed := sorted(found[key][1] for key in sure | doubtful):
        remarks.notes.append(f"{table.source}: took {listed(unnamed)} for no label. A class in task.labels is kept.")
    for cell, name in (found[key] for key in sorted(free) if _CATCH_ALL.fullmatch(key) and not fixed):
        remarks.warnings.append(
            f"{_place(table, column, cells, cell)}. It is a class, unless you set data.no_label={name}"
        )
    return given | sure | doubtful


def _place(table: Table, column: str, cells: Sequence[str], cell: str) -> str:
    return f"{table.place(cells.index(cell))} has {quoted(cell)} in {column!r}"


def names_in(value: object) -> list[str] | None:
    """The labels in a cell. None for a list or an object that holds something else."""
    if isinstance(value, dict):
        if all(isinstance(score, int | float) and 0 <= score <= 1 for score in value.values()):
            return [str(name) for name, score in value.items() if score >= 0.5]
        return names_in(*value.values()) if len(value) == 1 else None  # such as {"choices": ["billing"]}
    if isinstance(value, list):
        return None if any(map(is_nested, value)) else [text for each in value if tidy(text := cell_text(each))]
    inside = re.fullmatch(r"\[(.*,.*|[\d ]+)\]|\{(.*,.*)\}", text := cell_text(value))  # a list without quotes
    if not inside:
        return [text]
    items = inside[1] or inside[2]
    return [name for name in split_names(items, "," if "," in items else " ", ()) if name]


def split_spans(cell: str, mark: str) -> list[tuple[int, int]]:
    """This returns the start and the end of each part of a cell, cut at the pattern `mark` but not within brackets."""
    masked = re.sub(r"\([^()]*\)", lambda inner: "_" * len(inner[0]), cell)
    edges = [0, *(edge for match in re.finditer(mark, masked) for edge in match.span()), len(cell)]
    return list(zip(edges[::2], edges[1::2], strict=True))


def split_names(cell: str, mark: str, whole: Collection[str]) -> list[str]:
    """This cuts a cell at the pattern `mark`, but not within a label whose key is in `whole`."""
    spans = split_spans(cell, mark)
    names = []
    first = 0
    while first < len(spans):
        start = spans[first][0]
        longest = range(min(first + _LONGEST_NAME, len(spans) - 1), first, -1) if whole else ()
        last = next((at for at in longest if label_key(cell[start : spans[at][1]]) in whole), first)
        names.append(cell[start : spans[last][1]].strip())
        first = last + 1
    return names


def class_names_in(table: Table, column: str, data: DataSettings, task: TaskSettings) -> dict[str, str]:
    """This returns the name of each class number, unless the settings refer to the classes by their numbers."""
    if task.hub:
        labels = task.labels or task.hub.values
        if len(task.hub.values) != len(labels) or not set(table.cells(column)) <= {"", "-1", *task.hub.values}:
            problem = f"{table.source} has the labels {listed(sorted(set(table.cells(column))))}, but task.hub.values"
            raise UserError(
                f"{problem} has {listed(task.hub.values)} for {listed(labels)}. Set it, or use task=classify."
            )
        return {"-1": ""} | dict(zip(task.hub.values, labels, strict=True))
    names = {str(number): name for number, name in enumerate(table.class_names.get(column, ()))}
    beside = find_column(table, f"{column}_text") or find_column(table, f"{column}_name")
    # Words in a list follow the order of the numbers, and words in a map may be keyed by them.
    needs_numbers = data.label or isinstance(task.words, list) or any(map(str.isdigit, task.words or ()))
    if beside and not names and (task.labels or not needs_numbers):
        pairs = sorted(set(zip(map(tidy, table.cells(column)), map(tidy, table.cells(beside)), strict=True)))
        names = {number: name for number, name in pairs if name and number.isdigit()}
        is_one_to_one = all(label_key(names[number]) == label_key(name) for number, name in pairs if number in names)
        names = names if is_one_to_one and len(set(names.values())) == len(names) else {}
    keys = set(map(label_key, task.labels or ()))
    by_number = keys >= set(names) and not keys >= set(map(label_key, names.values()))
    return ({"-1": ""} if column in table.class_names else {}) | ({} if by_number else names)


def named_positions(table: Table, column: str, labels: Sequence[str] | None, remarks: Remarks) -> list[str]:
    """The column's cells. Where each is a list with a 0 or a 1 for every label, it becomes the list of their names."""
    cells = table.cells(column)
    flags = {}
    for cell in dict.fromkeys(cells):
        if label_key(cell) in ("", "[]") or UNDECIDED.fullmatch(label_key(cell)):
            continue
        items = list(map(label_key, names_in(parsed(cell)) or ())) if cell.lstrip()[:1] in "[(" else []
        if len(items) < 2 or not set(items) <= {"0", "1", "false", "true"}:
            return cells
        flags[cell] = [item in ("1", "true") for item in items]
    if not flags:
        return cells
    where = f"{table.source}: {column!r} holds lists of 0 and 1"
    lengths = sorted(set(map(len, flags.values())))
    if lengths[1:] or (labels and len(labels) != lengths[0]):
        raise UserError(f"{where}, of length {listed(lengths)}. Each needs one entry for every name in task.labels.")
    if not labels:
        remarks.warnings.append(f"{where}, so each label is a position. Name them, in order, in task.labels.")
    names = labels or list(map(str, range(lengths[0])))
    return [cell_text(list(compress(names, flags[cell]))) if cell in flags else cell for cell in cells]


def _joined(known: set[str], exempt: set[str]) -> tuple[set[str], bool]:
    """The labels that may join several, and whether some surely do, because their parts are labels too."""
    parts = {key: set(filter(None, split_names(key, r"[#|;,/+&]| and ", exempt))) for key in known - exempt}
    parts = {key: set(key.split()) if " " in key and set(key.split()) <= known else each for key, each in parts.items()}
    parts = {key: each for key, each in parts.items() if len(each) > 1}
    # These marks are rare in the name of a class, unlike those of `Sci/Tech` and `Yes, mostly`.
    marked = {key for key in parts if re.search("[#|;]", key)}
    uses = Counter([*known, *(part for each in parts.values() for part in each)])
    is_certain = any(each <= known or (key in marked and each & known) for key, each in parts.items())
    return marked | {key for key, each in parts.items() if any(uses[part] > 1 for part in each)}, is_certain


def descriptions(task: TaskSettings, labels: Sequence[str]) -> dict[str, str]:
    """Return `task.descriptions`, under the labels' own spellings and in their order."""
    spelled = {label_key(label): label for label in labels}
    given = {
        name if name in labels else spelled.get(label_key(name), name): text
        for name, text in (task.descriptions or {}).items()
    }
    if unknown := [name for name in given if name not in labels]:
        raise UserError(f"task.descriptions has {listed(unknown)}, but the labels are {listed(labels, 20)}.")
    return {label: " ".join(given[label].split()) for label in labels if label in given}
