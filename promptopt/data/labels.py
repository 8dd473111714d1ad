"""What a cell of labels means: its spelling, and cells that hold a list, several labels, a code or a placeholder."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from itertools import compress, pairwise

from promptopt.data.columns import find_column
from promptopt.data.examples import Remarks, listed, quoted
from promptopt.data.table import Table, cell_text, is_nested, parsed
from promptopt.errors import SeveralLabels, UserError
from promptopt.settings import DataSettings, TaskSettings

_SPREADSHEET_ERRORS = frozenset({"#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!"})
_NOT_YET = (
    r"\?+|to[ _-]?do|tb[acd]|t\.b\.d|fixme|unsup|to be determined|to[ _-]label"
    r"|(un|not[ _-](yet )?|to[ _-]be[ _-])(labell?ed|annotated|decided)"
)
# These are placeholders, whatever the other labels are.
_PLACEHOLDER = re.compile(rf"{_NOT_YET}|no[ _-]label")
# These may as well be classes, as `skip` is for a music player, and `NA` among regions.
_DOUBTFUL = re.compile(
    r"skip(ped)?|x{3,}|[-\u2013\u2014_]+|\.\.+|-1|-100|-99+|n[/.]?a|\\n|nan|null|undefined|missing|blank"
)
# These are usually classes.
_CATCH_ALL = re.compile(r"none|unknown|unsure|pending")
# Of the placeholders, these say that a row's labels are not known, and the others that it has none.
_UNDECIDED = re.compile(rf"{_NOT_YET}|skip(ped)?|x{{3,}}|unsure|pending")
# These marks may join labels in a cell. `C#` and `C++` are whole. Only the first never stand within a name.
MARKS = (r"[;|]|(?<=\w)#(?=\w)", ",", r"[/+&](?=\s*\w)(?<!\+\+)(?<!\b[nN]/)")
# A listed label is looked for across at most this many marks.
_LONGEST_NAME = 8
_AS_CLASS = "If such a cell is one class, list all the classes in task.labels."
_ONE_EACH = f"If rows may have several, set task=multilabel. If not, keep one in each, or set data.label. {_AS_CLASS}"


@lru_cache(maxsize=1024)
def tidy(label: str) -> str:
    """Return the label without stray spaces or invisible characters, and `1.0` as `1`. No label gives ""."""
    label = " ".join(unicodedata.normalize("NFC", re.sub("[\0\xad\u200b\u200e\u200f\u2060\ufeff]", "", label)).split())
    if whole := re.fullmatch(r"(?:\+|(-))?(\d+)(?:\.0*|,0{1,2})?(?:[eE]\+00)?", label.replace("\u2212", "-")):
        return (whole[1] or "") + whole[2]
    return "" if label in _SPREADSHEET_ERRORS else label


@lru_cache(maxsize=1024)
def label_key(label: str) -> str:
    """Spellings with the same key are the same label."""
    key = tidy(unicodedata.normalize("NFKC", label)).casefold().replace("\u2019", "'")
    return key.removesuffix(".") or key


def is_undecided(cell: str) -> bool:
    """Tell whether the cell is empty, or says that its row has yet to be labelled."""
    return not tidy(cell) or _UNDECIDED.fullmatch(label_key(cell)) is not None


def natural_order(labels: Collection[str]) -> list[str]:
    if all(re.fullmatch(r"[-+]?\d+(\.\d+)?", label) for label in labels):
        return sorted(labels, key=lambda label: (Decimal(label), label))
    pieces = {label: re.findall(r"(\D*)(\d*)", label.casefold()) for label in labels}
    return sorted(labels, key=lambda label: ([(word, Decimal(digits or -1)) for word, digits in pieces[label]], label))


def spellings(counts: Counter[str], fixed: Sequence[str] | None, remarks: Remarks) -> dict[str, str]:
    """Map each spelling to the `fixed` label that it matches, or without those to its commonest form."""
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


@dataclass(frozen=True)
class LabelParser:
    """It gives the labels of each different cell of a split, or None for a cell that nobody has labelled."""

    cells: Mapping[str, str]  # each cell, with a description of its first place
    fixed: set[str]  # the keys of the classes that the settings or the training file have fixed
    data: DataSettings
    remarks: Remarks

    def one_each(self) -> dict[str, list[str] | None]:
        labels = {cell: [cell] if label_key(cell) in self.fixed else self._names(cell) for cell in self.cells}
        if cell := next((cell for cell, names in labels.items() if len(set(map(label_key, names))) > 1), ""):
            raise SeveralLabels(f"{self.cells[cell]}, which is several labels. {_ONE_EACH}")
        markers = self._placeholders(labels)
        keys = {cell: key for cell, names in labels.items() if names and (key := label_key(names[0])) not in markers}
        known = set(keys.values()) | self.fixed
        joined, is_certain = _joined(known, self.fixed)
        if place := next((self.cells[cell] for cell in keys if keys[cell] in joined), ""):
            if is_certain:
                raise SeveralLabels(f"{place}, which looks like several labels. {_ONE_EACH}")
            self.remarks.warnings.append(f"{place}, which may be several labels, but was read as one. {_AS_CLASS}")
        for cell, key in keys.items():
            if key not in self.fixed and key.partition(": ")[2] in known:
                problem = f"{self.cells[cell]}, which is another label after the prefix {cell.split(':')[0]!r}"
                raise UserError(f"{problem}. Remove such prefixes. {_AS_CLASS}")
        return {cell: labels[cell][:1] if cell in keys else None for cell in self.cells}

    def any_number(self, marks: Sequence[str]) -> dict[str, list[str] | None]:
        """Plain cells are cut at the first of the `marks` that they hold. Another cuts only between known labels."""
        labels = {cell: self._names(cell) for cell in self.cells}
        whole = self.fixed
        plain = [cell for cell, names in labels.items() if names == [cell]]
        if mark := next((mark for mark in marks if any(_split(cell, mark, whole)[1:] for cell in plain)), None):
            if mark != MARKS[0] and not whole:
                whole = _names_with_marks(plain, mark)
            labels |= {cell: _split(cell, mark, whole) for cell in plain}
        known = whole | {label_key(name) for names in labels.values() for name in names}

        def parts(name: str) -> list[str]:
            own = _split(name, "|".join(marks), whole)
            return own if known.issuperset(map(label_key, own)) else [name.strip()]

        labels = {cell: [part for name in names for part in parts(name)] for cell, names in labels.items()}
        markers = self._placeholders(labels)
        found: dict[str, list[str] | None] = {}
        for cell, names in labels.items():
            # Only data.no_label can make `n/a` and the like mean that no label fits.
            held = markers.intersection(map(label_key, names))
            is_open = not tidy(cell) or any(is_undecided(key) or not self.data.no_label for key in held)
            found[cell] = None if is_open else [name for name in names if label_key(name) not in markers]
        return found

    def _names(self, cell: str) -> list[str]:
        if (names := _names_in(parsed(cell))) is None:
            raise UserError(f"{self.cells[cell]}, which is no label. Set data.label to a path, such as COLUMN.name.")
        return list(filter(tidy, names))

    def _placeholders(self, labels: Mapping[str, Sequence[str]]) -> set[str]:
        """Return the keys of the labels that are no class. Stop at a doubtful one, unless the classes are fixed."""
        setting = self.data.no_label
        given = set(map(label_key, [setting] if isinstance(setting, str) else setting or ()))
        if setting == []:
            return given
        written = {label_key(name): tidy(name) for names in reversed([*labels.values()]) for name in names}
        places = {label_key(name): self.cells[cell] for cell in reversed([*labels]) for name in labels[cell]}
        free = written.keys() - given - self.fixed
        if written.keys() <= {"-1", "0", "1"} or "-2" in written or "-101" in written:
            free = {key for key in free if not re.fullmatch(r"-\d+", key)}  # They are points on a scale.
        sure = set(filter(_PLACEHOLDER.fullmatch, free))
        doubtful = set(filter(_DOUBTFUL.fullmatch, free))
        classes = written.keys() - given - sure - doubtful
        if "done" in classes or not all(re.search(r"\w", key) for key in classes):
            # `todo` may be a class beside `done`, and so may `?` beside `!`.
            doubtful |= {key for key in sure if re.fullmatch(r"to.?do" if "done" in classes else r"\?+", key)}
        if not any(re.match(r"-?\d", key) for key in classes):
            doubtful -= {"-1"}
            sure |= free & {"-1"}
        if doubtful and not self.fixed:
            advice = f"'data.no_label=[{','.join(written.get(key, key) for key in sorted(given | doubtful))}]'"
            raise UserError(
                f"{places[min(doubtful)]}. If {quoted(written[min(doubtful)])} means that a row has no label, set "
                f"{advice}. If it is a class, list the classes in task.labels, or set data.no_label=[]."
            )
        if unnamed := sorted(written[key] for key in sure | doubtful):
            self.remarks.notes.append(f"Took {listed(unnamed)} for no label. A class in task.labels is kept.")
        for key in () if self.fixed else sorted(filter(_CATCH_ALL.fullmatch, free)):
            self.remarks.warnings.append(f"{places[key]}. It is a class, unless you set data.no_label={written[key]}")
        return given | sure | doubtful


def _names_in(value: object) -> list[str] | None:
    """Return the labels in a cell, or None for a list or an object that holds something else."""
    if isinstance(value, dict):
        if all(isinstance(score, int | float) and 0 <= score <= 1 for score in value.values()):
            return [str(name) for name, score in value.items() if score >= 0.5]
        return _names_in(*value.values()) if len(value) == 1 else None  # such as {"choices": ["billing"]}
    if isinstance(value, list):
        return None if any(map(is_nested, value)) else list(map(cell_text, value))
    if inside := re.fullmatch(r"\[(.*,.*|[\d ]+)\]|\{(.*,.*)\}", text := cell_text(value)):  # a list without quotes
        return _split(inside[1] or inside[2], "," if "," in text else " ", ())
    return [text]


def _cut(cell: str, mark: str) -> list[str]:
    """Return the parts of a cell and the marks between them, in turn. A mark within brackets does not count."""
    return re.split(rf"((?:{mark})(?![^()]{{0,200}}\)))", cell)


def _split(cell: str, mark: str, whole: Collection[str]) -> list[str]:
    """Split a cell at the pattern `mark`, but not within a label whose key is in `whole`."""
    pieces = _cut(cell, mark)
    names = []
    while pieces:
        counts = range(min(2 * _LONGEST_NAME + 1, len(pieces)), 1, -2) if whole else ()
        count = next((count for count in counts if label_key("".join(pieces[:count])) in whole), 1)
        names.append("".join(pieces[:count]).strip())
        del pieces[: count + 1]
    return list(filter(tidy, names))


def _names_with_marks(cells: Sequence[str], mark: str) -> set[str]:
    """Return the keys of the names that hold the mark, such as `Loans, cards, or other credit`.

    A part continues a name if it never stands anywhere but after the part before it, and either that one never
    stands without it, or only that one starts with a capital.
    """
    cut = [_cut(cell, mark) for cell in cells]
    uses = Counter(label_key(part) for pieces in cut for part in pieces[::2])
    pairs = Counter(pair for pieces in cut for pair in pairwise(map(label_key, pieces[::2])))
    names = set()
    for pieces in cut:
        name = pieces[0]
        for (before, part), between in zip(pairwise(pieces[::2]), pieces[1::2], strict=True):
            together = pairs[label_key(before), label_key(part)]
            reads_on = name.lstrip()[:1].isupper() and part.lstrip()[:1].islower()
            if tidy(part) and together == uses[label_key(part)] and (reads_on or together == uses[label_key(before)]):
                name += between + part
                names.add(label_key(name))
            else:
                name = part
    return names


def _joined(known: set[str], exempt: set[str]) -> tuple[set[str], bool]:
    """Return the labels that may join several, and whether some surely do, because their parts are labels too."""
    parts = {key: set(_split(key, r"[#|;,/+&]| and ", exempt)) for key in known - exempt}
    parts = {key: set(key.split()) if " " in key and set(key.split()) <= known else each for key, each in parts.items()}
    parts = {key: each for key, each in parts.items() if len(each) > 1}
    # These marks are rare in the name of a class, unlike those of `Sci/Tech` and `Yes, mostly`.
    marked = {key for key in parts if re.search("[#|;]", key)}
    uses = Counter([*known, *(part for each in parts.values() for part in each)])
    is_certain = any(each <= known or (key in marked and each & known) for key, each in parts.items())
    return marked | {key for key, each in parts.items() if any(uses[part] > 1 for part in each)}, is_certain


def class_names_in(table: Table, column: str, data: DataSettings, task: TaskSettings) -> dict[str, str]:
    """Return the name of each class number, unless the settings refer to the classes by their numbers."""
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


def decoded(table: Table, column: str, names: Mapping[str, str], labels: Sequence[str] | None) -> list[str]:
    """Return the column's cells with names for codes: for class numbers, or for a list of a 0 or a 1 for each label."""
    cells = table.cells(column)
    filled = [cell for cell in set(cells) if tidy(cell) != "[]" and not is_undecided(cell)]
    lists = {cell: [*map(label_key, _names_in(parsed(cell)) or ())] for cell in filled if cell.lstrip()[0] in "[("}
    are_flags = all(items[1:] and set(items) <= {"0", "1", "false", "true"} for items in lists.values())
    if not (are_flags and 0 < len(lists) == len(filled)):
        return [names.get(tidy(cell), cell) for cell in cells] if names else cells
    lengths = sorted(set(map(len, lists.values())))
    if lengths[1:] or (labels and len(labels) != lengths[0]):
        problem = f"{table.source}: {column!r} holds lists of 0 and 1, of length {listed(lengths)}"
        raise UserError(f"{problem}. Each needs one entry for every name in task.labels.")
    if not labels:
        table.warn(f"{column!r} holds lists of 0 and 1, so each label is a position. Name them in task.labels.")
        labels = list(map(str, range(lengths[0])))
    chosen = {cell: list(compress(labels, [item in ("1", "true") for item in items])) for cell, items in lists.items()}
    return [cell_text(chosen.get(cell, cell)) for cell in cells]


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
