"""Showing what was read, and stopping where it cannot be what was meant. Any column may have been guessed wrongly."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import combinations

from promptopt.data.examples import Example
from promptopt.data.remarks import Remarks, listed, quoted
from promptopt.data.splitting import text_key
from promptopt.errors import UserError
from promptopt.settings import DataSettings

SHOWN_LABELS = 20
# Fewer rows than this show no pattern.
FEWEST_ROWS = 10


def as_read(rows: Sequence[Example], labels: Sequence[str], given: Sequence[Sequence[str]]) -> str:
    """The labels with their counts, and the first row. `given` holds each row's labels."""
    counts = Counter(label for own in given for label in own)
    shown = ", ".join(f"{quoted(label)} {counts[label]:,}" for label in labels[:SHOWN_LABELS])
    if rest := labels[SHOWN_LABELS:]:
        shown += f", and {len(rest):,} more with {min(counts[x] for x in rest):,} to {max(counts[x] for x in rest):,}"
    texts = " ".join(quoted(text, 80) for text in rows[0].fields.values())
    return f"Labels: {shown}\nFirst row: {texts} -> {listed(given[0]) or 'no label'}"


def check_texts(
    rows: Sequence[Example], labels: Sequence[str], source: str, columns: Mapping[str, str], data: DataSettings
) -> None:
    """A column with hardly any different values holds no texts, unless it was asked for and they tell the labels."""
    texts = set(map(text_key, rows))
    if len(rows) < max(FEWEST_ROWS, 4 * len(texts)) or len(texts) > max(len(labels), 3):
        return
    is_meant = data.text or all(slot == column for slot, column in columns.items())
    if len(texts) == 1 or not is_meant or len({(text_key(row), row.label, row.reference) for row in rows}) > len(texts):
        found = "the same text" if len(texts) == 1 else f"only {len(texts)} different texts"
        raise UserError(
            f"{source}: all {len(rows):,} rows have {found} in {listed(list(columns.values()))}, such as "
            f"{quoted(' '.join(rows[0].fields.values()))}. Set data.text to the column of texts, or add other texts."
        )


def check_label_sets(given: Sequence[Sequence[str]], where: str, are_named: bool, remarks: Remarks) -> None:
    """With several labels a row. Labels that task.labels names are taken as meant."""
    if are_named or len(given) < FEWEST_ROWS:
        return
    counts = Counter(label for own in given for label in own)
    if always := [label for label, count in counts.items() if count == len(given)]:
        raise UserError(
            f"{where} gives every row the label {quoted(always[0])}, so there is nothing to learn about it. "
            "Set data.label to the right column or, if this is meant, list the labels in task.labels."
        )
    pairs = Counter(pair for own in given for pair in combinations(own, 2))
    if twins := [pair for pair, count in pairs.items() if 2 < count == counts[pair[0]] == counts[pair[1]]]:
        remarks.warnings.append(
            f"{where} never has {quoted(twins[0][0])} without {quoted(twins[0][1])}, or the reverse. "
            "If they are parts of one name, list the labels in task.labels."
        )
