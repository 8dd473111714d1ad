"""The one label of each row: its spelling, and cells that hold a list, several labels or a marker for none."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from decimal import Decimal
from itertools import compress

from promptopt.data.cells import cell_text, is_nested, parsed
from promptopt.data.remarks import Remarks, listed, quoted
from promptopt.data.table import Table
from promptopt.errors import SeveralLabels, UserError
from promptopt.settings import DataSettings

_SPREADSHEET_ERRORS = frozenset({"#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!"})
_NO_LABEL = re.compile(r"\?+|unlabell?ed|unsup|no[ _]label")
_MAYBE_NO_LABEL = re.compile(r"-+|-1|-100|-99+|\?+|n/?a|nan|null|none|unknown|tbd|todo|skip(ped)?")
# A listed label is looked for across at most this many marks.
_LONGEST_NAME = 8
_AS_CLASS = "If such a cell is one class, list all the classes in task.labels."
_ONE_EACH = f"If rows may have several, set task=multilabel. If not, keep one in each, or set data.label. {_AS_CLASS}"


def tidy(label: str) -> str:
    """The label without stray spaces or invisible characters, and `1.0` as `1`. Empty if the cell holds no label."""
    label = " ".join(unicodedata.normalize("NFC", re.sub("[\0\xad\u200b\u200e\u200f\u2060\ufeff]", "", label)).split())
    if whole := re.fullmatch(r"(?:\+|(-))?(\d+)(?:\.0*|,0{1,2})?(?:[eE]\+00)?", label.replace("\u2212", "-")):
        return (whole[1] or "") + whole[2]
    return "" if label in _SPREADSHEET_ERRORS else label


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
) -> list[str]:
    """Each of the column's `cells` as a label, or empty. The `fixed` labels are classes, whatever they look like."""

    def found(cell: str) -> str:
        return f"{table.place(cells.index(cell))} has {quoted(cell)} in {column!r}"

    exempt, labels = set(map(label_key, fixed)), {}
    for cell in dict.fromkeys(cells):
        if (names := [cell] if label_key(cell) in exempt else names_in(parsed(cell))) is None:
            raise UserError(f"{found(cell)}, which is no label. Set data.label to a path, such as {column}.name.")
        if len(set(map(label_key, names))) > 1:
            raise SeveralLabels(f"{found(cell)}, which is several labels. {_ONE_EACH}")
        labels[cell] = names[0] if names and tidy(names[0]) else ""
    keys = {cell: label_key(label) for cell, label in labels.items() if label}
    known = set(keys.values()) | exempt
    (joined, is_certain), (markers, doubtful) = _joined(known, known - exempt), _markers(known, data.no_label, exempt)
    if cell := next((cell for cell in keys if keys[cell] in joined - markers), ""):
        if is_certain:
            raise SeveralLabels(f"{found(cell)}, which looks like several labels. {_ONE_EACH}")
        remarks.warnings.append(f"{found(cell)}, which may be several labels, but was read as one. {_AS_CLASS}")
    if cell := next((cell for cell in keys if keys[cell] in doubtful), ""):
        remarks.warnings.append(f"{found(cell)}. It is a class, unless you set data.no_label={tidy(labels[cell])}")
    return ["" if keys.get(cell) in markers else labels[cell] for cell in cells]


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


def split_names(cell: str, mark: str, whole: Collection[str]) -> list[str]:
    """A cell cut at the pattern `mark`, but not within brackets, nor within a label whose key is in `whole`."""
    masked = re.sub(r"\([^()]*\)", lambda inner: "_" * len(inner[0]), cell)
    cuts = [match.span() for match in re.finditer(mark, masked)]
    starts, ends = [0, *(end for _, end in cuts)], [*(start for start, _ in cuts), len(cell)]
    names, first = [], 0
    while first < len(starts):
        longest = range(min(first + _LONGEST_NAME, len(ends) - 1), first, -1) if whole else ()
        last = next((at for at in longest if label_key(cell[starts[first] : ends[at]]) in whole), first)
        names.append(cell[starts[first] : ends[last]].strip())
        first = last + 1
    return names


def named_positions(table: Table, column: str, labels: Sequence[str] | None, remarks: Remarks) -> list[str]:
    """The column's cells. Where each is a list with a 0 or a 1 for every label, it becomes the list of their names."""
    cells, flags = table.cells(column), {}
    for cell in filter(None, dict.fromkeys(cells)):
        items = list(map(label_key, names_in(parsed(cell)) or ())) if cell.lstrip()[:1] in "[(" else []
        if len(items) < 2 or not set(items) <= {"0", "1", "false", "true"}:
            return cells
        flags[cell] = [item in ("1", "true") for item in items]
    if not flags:
        return cells
    where, lengths = f"{table.source}: {column!r} holds lists of 0 and 1", sorted(set(map(len, flags.values())))
    if lengths[1:] or (labels and len(labels) != lengths[0]):
        raise UserError(f"{where}, of length {listed(lengths)}. Each needs one entry for every name in task.labels.")
    if not labels:
        remarks.warnings.append(f"{where}, so each label is a position. Name them, in order, in task.labels.")
    names = labels or list(map(str, range(lengths[0])))
    return [cell and cell_text(list(compress(names, flags[cell]))) for cell in cells]


def _joined(known: set[str], candidates: set[str]) -> tuple[set[str], bool]:
    """The labels that may join several, and whether some surely do, because their parts are labels too."""
    parts = {key: set(filter(None, split_names(key, r"[#|;,/+&]| and ", known - candidates))) for key in candidates}
    parts = {key: set(key.split()) if " " in key and set(key.split()) <= known else each for key, each in parts.items()}
    parts = {key: each for key, each in parts.items() if len(each) > 1}
    # These marks are rare in the name of a class, unlike those of `Sci/Tech` and `Yes, mostly`.
    marked = {key for key in parts if re.search("[#|;]", key)}
    uses = Counter([*known, *(part for each in parts.values() for part in each)])
    is_certain = any(each <= known or (key in marked and each & known) for key, each in parts.items())
    return marked | {key for key, each in parts.items() if any(uses[part] > 1 for part in each)}, is_certain


def _markers(known: set[str], given: str | Sequence[str] | None, exempt: set[str]) -> tuple[set[str], set[str]]:
    """The labels that mean `no label`, and those that only might."""
    if given is not None:
        return set(map(label_key, [given] if isinstance(given, str) else given)), set()
    is_scale = known <= {"-1", "0", "1"} or "-2" in known
    doubtful = set(filter(_MAYBE_NO_LABEL.fullmatch, known - exempt - ({"-1"} if is_scale else set())))
    sure = set(filter(_NO_LABEL.fullmatch, known - exempt))
    if not all(re.search(r"\w", key) for key in known - doubtful):
        sure = set()  # among classes such as `!`, a `?` is one too
    if not any(re.match(r"-?\d", key) for key in known - doubtful):
        sure |= doubtful & {"-1"}
    return sure, doubtful - sure
