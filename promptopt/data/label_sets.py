"""Rows with any number of labels. A row's `reference` holds them, joined by `JOINER`, and its `label` is empty."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import combinations, pairwise

from promptopt.data.cells import parsed
from promptopt.data.examples import JOINER, Example
from promptopt.data.labels import (
    UNDECIDED,
    descriptions,
    label_key,
    names_in,
    placeholders,
    split_names,
    split_spans,
    tidy,
)
from promptopt.data.loading import FEWEST_ROWS, ClassParser, Loaded, ParsedTable, where
from promptopt.data.nested import is_annotated
from promptopt.data.remarks import counted, listed, quoted
from promptopt.data.sameness import text_key
from promptopt.data.sources import Tables
from promptopt.data.splitting import Given
from promptopt.data.table import Table
from promptopt.errors import UserError

# These marks may join labels in a cell. `C#` and `C++` are whole. Only the first never stand within a name.
MARKS = (r"[;|]|(?<=\w)#(?=\w)", ",", r"[/+&](?=\s*\w)(?<!\+\+)(?<!\b[nN]/)")
# Without doubt, the data has several labels a row if this many rows, and this share of them, do.
FEWEST_JOINED = 2
SMALLEST_SHARE = 0.05


class LabelSetParser(ClassParser):
    """The parser for rows that have any number of labels."""

    uses_unlabelled = False
    marks: Sequence[str] = MARKS

    def load(self, tables: Tables | None, test_is_enough: bool) -> Loaded:
        loaded = super().load(tables, test_is_enough)
        splits = loaded.splits
        learned = {label for row in [*splits.train, *splits.dev] for label in row.labels}
        if splits.train and (missing := [label for label in splits.labels if label not in learned]):
            warning = f"Train and dev have no example of {listed(missing)}, so only the name tells it apart."
            loaded.warnings.append(warning)
        descriptions(self.task, splits.labels)
        return loaded

    def load_if_certain(self, tables: Tables | None) -> Loaded | None:
        """A few rows with two labels may be slips, and a slash may be part of a name. Those leave a doubt."""
        self.marks = MARKS[:-1]
        try:
            loaded = self.load(tables, False)
        except UserError:
            return None
        rows = [*loaded.splits.train, *loaded.splits.dev, *loaded.splits.test]
        several = sum(JOINER in row.reference for row in rows)
        if several < max(FEWEST_JOINED, SMALLEST_SHARE * len(rows)):
            return None
        note = "have several labels, so this is task=multilabel, in which a row may also have none"
        return replace(loaded, notes=[*loaded.notes, f"{counted(several, 'row')} {note}"], kind="multilabel")

    def labels(self, table: Table, column: str, cells: list[str], classes: Collection[str]) -> list[list[str] | None]:
        """A row with a placeholder is left out. Only data.no_label can make `n/a` and the like mean that none fits."""
        split = _split(table, column, cells, classes, self.marks)
        markers = placeholders(table, column, cells, split, self.data, classes, self.remarks)
        # Beside empty lists, or in a labelling tool's file, an empty cell is a row that nobody has labelled.
        needs_label = "[]" in split or is_annotated(table)
        found: dict[str, list[str] | None] = {}
        for cell, names in split.items():
            held = markers.intersection(map(label_key, names))
            is_open = any(UNDECIDED.fullmatch(key) or not self.data.no_label for key in held)
            is_empty = not tidy(cell) and (needs_label or bool(cell.strip()))
            found[cell] = None if is_open or is_empty else [name for name in names if label_key(name) not in markers]
        return [found[cell] for cell in cells]

    def rows(self, parsed: ParsedTable, usable: Mapping[int, list[str]], labels: list[str]) -> list[Example]:
        if len(labels) < 2 or any(JOINER.strip() in label for label in labels):
            raise UserError(f"{where(parsed)} must hold two or more labels, none with a `;`, but has {listed(labels)}.")
        return [replace(parsed.example(index), reference=_joined(names, labels)) for index, names in usable.items()]

    def examples(self, parsed: Mapping[str, ParsedTable]) -> tuple[Given, list[str]]:
        given, labels = super().examples(parsed)
        given = {split: self._merged(rows, labels) for split, rows in given.items()}
        if not self.task.labels and len(given.get("train", ())) >= FEWEST_ROWS:
            self._check_label_sets([row.labels for row in given["train"]], where(parsed["train"]))
        return given, labels

    def check_training(self, parsed: Mapping[str, ParsedTable], usable: dict[str, dict[int, list[str]]]) -> None:
        """Rare labels are usual here, and one that train lacks is told apart by its name."""

    def _merged(self, rows: list[Example], labels: Sequence[str]) -> list[Example]:
        """A file may have a row for each text and label. Rows with one text and different labels become one."""
        groups = defaultdict(list)
        for row in rows:
            groups[text_key(row)].append(row)
        spread = {key: own for key, own in groups.items() if len({row.reference for row in own}) > 1}
        if spread:
            self.remarks.notes.append(f"Joined the labels of {counted(len(spread), 'text')} that came in several rows")
        found = [row for row in rows if text_key(row) not in spread]
        for own in spread.values():
            found.append(replace(own[0], reference=_joined({name for row in own for name in row.labels}, labels)))
        return found

    def _check_label_sets(self, given: Sequence[Sequence[str]], column: str) -> None:
        counts = Counter(label for own in given for label in own)
        if always := [label for label, count in counts.items() if count == len(given)]:
            raise UserError(
                f"{column} gives every row the label {quoted(always[0])}, so there is nothing to learn about it. "
                "Set data.label to the right column or, if this is meant, list the labels in task.labels."
            )
        pairs = Counter(pair for own in given for pair in combinations(own, 2))
        if twins := [pair for pair, count in pairs.items() if 2 < count == counts[pair[0]] == counts[pair[1]]]:
            self.remarks.warnings.append(
                f"{column} never has {quoted(twins[0][0])} without {quoted(twins[0][1])}, or the reverse. "
                "If they are parts of one name, list the labels in task.labels."
            )


def _joined(names: Collection[str], labels: Sequence[str]) -> str:
    return JOINER.join(label for label in labels if label in names)


def _split(
    table: Table, column: str, cells: Sequence[str], fixed: Collection[str], marks: Sequence[str]
) -> dict[str, list[str]]:
    """This returns the labels of each different cell. Plain cells are split at the first marks that the column holds.

    Another mark splits only a name whose parts are all labels too, and the `fixed` labels stay whole.
    """
    whole = set(map(label_key, fixed))
    found = {}
    for cell in dict.fromkeys(cells):
        if (names := names_in(parsed(cell))) is None:
            raise UserError(
                f"{table.place(cells.index(cell))} has {quoted(cell)} in {column!r}, which is no list of labels."
            )
        found[cell] = names
    plain = [cell for cell, names in found.items() if names == [cell] and tidy(cell) and label_key(cell) not in whole]
    if mark := next((mark for mark in marks if any(split_names(cell, mark, whole)[1:] for cell in plain)), None):
        if mark != MARKS[0] and not whole:
            whole = _names_with_marks(plain, mark)
        found |= {cell: split_names(cell, mark, whole) for cell in plain}
    numbered = {str(number): name for number, name in enumerate(table.class_names.get(column, ()))}
    found = {cell: [numbered.get(name, name).strip() for name in own if tidy(name)] for cell, own in found.items()}
    known = whole | {label_key(name) for names in found.values() for name in names}

    def parts(name: str) -> list[str]:
        own = split_names(name, "|".join(marks), whole)
        return own if own[1:] and label_key(name) not in whole and known.issuperset(map(label_key, own)) else [name]

    return {cell: [part for name in names for part in parts(name)] for cell, names in found.items()}


def _names_with_marks(cells: Sequence[str], mark: str) -> set[str]:
    """This returns the keys of the names that hold the mark, such as `Loans, cards, or other credit`.

    A part continues a name if it never stands anywhere but after the part before it, and either that one never
    stands without it, or only that one starts with a capital.
    """
    parts = {cell: split_names(cell, mark, ()) for cell in cells}
    uses = Counter(label_key(part) for own in parts.values() for part in own)
    pairs = Counter(pair for own in parts.values() for pair in pairwise(map(label_key, own)))
    names = set()
    for cell, own in parts.items():
        spans = split_spans(cell, mark)
        start = 0
        for at, (before, part) in enumerate(pairwise(own), 1):
            together = pairs[label_key(before), label_key(part)]
            reads_on = own[start][:1].isupper() and part[:1].islower()
            if part and together == uses[label_key(part)] and (reads_on or together == uses[label_key(before)]):
                names.add(label_key(cell[spans[start][0] : spans[at][1]]))
            else:
                start = at
    return names
