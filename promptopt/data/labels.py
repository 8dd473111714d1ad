"""One spelling for each label, and the order of the labels."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from decimal import Decimal

from promptopt.data.remarks import Remarks, listed
from promptopt.errors import UserError

_INVISIBLE = re.compile("[\x00\u00ad\u200b\u200e\u200f\u2060\ufeff]")
_WHOLE = re.compile(r"(?:\+|(-))?(\d+)(?:\.0*|,0{1,2})?")
_DECIMAL = re.compile(r"[-+]?\d+(\.\d+)?")
_SPREADSHEET_ERRORS = frozenset({"#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!"})


def tidy(label: str) -> str:
    """The label without stray spaces, and `1.0` as `1`. Empty when the cell holds no label."""
    label = " ".join(unicodedata.normalize("NFC", _INVISIBLE.sub("", label)).split())
    if whole := _WHOLE.fullmatch(label.replace("\u2212", "-")):
        return (whole[1] or "") + whole[2]
    return "" if label in _SPREADSHEET_ERRORS else label


def label_key(label: str) -> str:
    """Spellings with the same key are the same label."""
    key = tidy(unicodedata.normalize("NFKC", label)).casefold().replace("\u2019", "'")
    return key.removesuffix(".") or key


def natural_order(labels: Sequence[str]) -> list[str]:
    if all(_DECIMAL.fullmatch(label) for label in labels):
        return sorted(labels, key=lambda label: (Decimal(label), label))

    def parts(label: str) -> list[tuple[str, Decimal]]:
        pieces = re.findall(r"(\D*)(\d*)", label.casefold())
        return [(letters, Decimal(digits or -1)) for letters, digits in pieces]

    return sorted(labels, key=lambda label: (parts(label), label))


def spellings(counts: Counter[str], fixed: Sequence[str] | None, remarks: Remarks) -> dict[str, str]:
    """Maps each spelling in the data to its label. One that matches no `fixed` label is left out."""
    result = _commonest(counts) if fixed is None else _matched(counts, fixed)
    variants = defaultdict(list)
    for spelling, label in sorted(result.items()):
        if spelling != label:
            variants[label].append(spelling)
    if variants:
        merges = [f"{listed(variants[label], 4)} as {label!r}" for label in natural_order(list(variants))]
        more = f"; and likewise for {len(merges) - 5} more" if len(merges) > 5 else ""
        remarks.notes.append(f"Read the labels {'; '.join(merges[:5])}{more}")
    return result


def _commonest(counts: Mapping[str, int]) -> dict[str, str]:
    forms: dict[str, Counter[str]] = defaultdict(Counter)
    for spelling, count in counts.items():
        forms[label_key(spelling)][tidy(spelling)] += count
    # Ties go to the plainest form, so that the order of the rows plays no part.
    chosen = {
        key: max(found, key=lambda form: (found[form], form == key, -len(form), form)) for key, found in forms.items()
    }
    return {spelling: chosen[label_key(spelling)] for spelling in counts}


def _matched(counts: Mapping[str, int], fixed: Sequence[str]) -> dict[str, str]:
    if repeated := [label for label, count in Counter(fixed).items() if count > 1]:
        raise UserError(f"task.labels lists {listed(repeated)} more than once. List each label once.")
    by_key = defaultdict(list)
    for label in fixed:
        by_key[label_key(label)].append(label)
    result = {}
    for spelling in counts:
        # task.labels may tell `a` from `A`, so an exact match comes first.
        exact = [label for label in (spelling, spelling.strip(), tidy(spelling)) if label in fixed]
        close = by_key[label_key(spelling)]
        if exact or len(close) == 1:
            result[spelling] = (exact or close)[0]
    return result
