"""The loader of rows: from settings to splits, with an account of every row that is left out."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from promptopt.data.columns import label_column, names_a_label, note_unused_prose, slot_columns
from promptopt.data.examples import Example, Splits
from promptopt.data.inputs import open_inputs
from promptopt.data.labels import class_names_in, named_positions, natural_order, row_labels, spellings, tidy
from promptopt.data.nested import merge_flags
from promptopt.data.remarks import counted, listed, quoted
from promptopt.data.sameness import text_key
from promptopt.data.sources import Tables, read_source
from promptopt.data.splitting import Given, arrange
from promptopt.data.table import MAX_CLASSES, Table, read_options
from promptopt.data.unlabelled import sample_rows
from promptopt.errors import UserError
from promptopt.settings import DataSettings, TaskSettings

log = logging.getLogger(__name__)

PRESET_SHOTS = 16
SHOWN_LABELS = 20
FEWEST_ROWS = 10  # Fewer rows than this show no pattern.


@dataclass(frozen=True)
class Loaded:
    """A run's splits, the column that filled each slot, and what to tell the user about reading them."""

    splits: Splits
    columns: dict[str, str]
    notes: list[str]
    warnings: list[str]
    label_column: str | None = None
    kind: str | None = None  # the kind of task that the data calls for, if that is not the one in the settings

    def announce(self) -> None:
        for note in self.notes:
            log.info(note)
        for warning in self.warnings:
            log.warning(warning)


@dataclass(frozen=True)
class ParsedTable:
    """A table with the column of each field, and each row's labels as written. A row that nobody labelled has None."""

    table: Table
    columns: dict[str, str]
    label_column: str | None
    labels: Sequence[list[str] | None]
    reference_column: str | None = None
    meaning: Mapping[str, str] = field(default_factory=dict)  # what each value stands for, in a column of codes

    def example(self, index: int, label: str = "") -> Example:
        reference = self.table.fields(index, {"": self.reference_column})[""] if self.reference_column else ""
        return Example(self.table.fields(index, self.columns), label, reference.strip())


class LabelParser:
    """It loads rows. Each kind of task has a subclass, which says which columns it takes and what their cells mean."""

    role = "label"  # This is what the setting for the column, and the messages, call a row's answer.
    uses_unlabelled = False

    def __init__(self, data: DataSettings, task: TaskSettings, slots: Sequence[str]) -> None:
        self.data = data
        self.task = task
        self.slots = slots
        self.shots = data.shots
        self.options = read_options(data, [*slots, *self.other_columns()], labelled=self.needs_table())
        self.remarks = self.options.remarks

    def load(self, tables: Tables | None, test_is_enough: bool) -> Loaded:
        """`tables`, by split, replaces any source that the settings name."""
        data = self.data
        remarks = self.remarks
        tables, is_hub = read_source(data, self.task, self.options, tables)
        for table in (table for table in tables.values() if not table.rows):
            found = f"only a header ({listed(table.columns)})" if table.columns else "no data"
            raise UserError(f"{table.source} is empty: it has {found}. It needs a row for each example.")
        parsed = self.parse_all(tables, is_hub) if tables else {}
        examples, labels = self.examples(parsed)
        splits = arrange(examples, labels, data.model_copy(update={"shots": self.shots}), remarks, test_is_enough)
        if data.unlabelled and not self.uses_unlabelled:
            remarks.warnings.append("data.unlabelled has no effect, because only tasks with one label a row use it")
        if not (first := next(iter(parsed.values()), None)):
            return Loaded(splits, {}, remarks.notes, remarks.warnings)
        remarks.notes.insert(0, _what_was_read(first, labels))
        if labels:
            remarks.notes.append(_labels_and_first_row(next(iter(examples.values())), labels))
        note_unused_prose(first.table, [*first.columns.values(), first.label_column, first.reference_column], remarks)
        if self.uses_unlabelled and splits.train:
            splits = replace(splits, unlabelled=_unlabelled(list(parsed.values()), splits, data, self))
        columns = {slot: column for slot, column in first.columns.items() if slot in self.slots}
        return Loaded(splits, columns, remarks.notes, remarks.warnings, first.label_column if labels else None)

    def needs_table(self) -> bool:
        """A file may be plain lines, unless the task or a setting asks for a second column."""
        return bool(self.data.label or self.data.reference)

    def other_columns(self) -> list[str | None]:
        """These names mark a header, beside those of texts and labels."""
        return [self.data.reference, "reference", "answer"] if self.needs_table() else []

    def parse(self, table: Table, first: ParsedTable | None) -> ParsedTable:
        """`first` is the run's first table, whose columns are tried before any guess."""
        raise NotImplementedError

    def parse_all(self, tables: Tables, is_hub: bool) -> dict[str, ParsedTable]:
        parsed: dict[str, ParsedTable] = {}
        for split, table in tables.items():
            parsed[split] = self.parse(table, next(iter(parsed.values()), None))
        return parsed

    def examples(self, parsed: Mapping[str, ParsedTable]) -> tuple[Given, list[str]]:
        """This returns the examples of each split, and the classes if the task has any."""
        return {
            split: [each.example(index, "".join(names)) for index, names in self.usable_rows(each).items()]
            for split, each in parsed.items()
        }, []

    def usable_rows(self, parsed: ParsedTable) -> dict[int, list[str]]:
        """This returns the labels of the rows that have a text and an answer, and warns of the others."""
        table = parsed.table
        for column in parsed.columns.values():
            table.check_flat(column, "data.text")
        rows = range(len(table.rows))
        no_text = {at for at in rows if not "".join(table.fields(at, parsed.columns).values()).strip()}
        no_answer = {at for at in rows if parsed.labels[at] is None} - no_text
        self.leave_out(table, no_text, f"with no text in {listed(list(parsed.columns.values()))}")
        self.leave_out(table, no_answer, f"with no {self.role} in {parsed.label_column or parsed.reference_column!r}")
        if len(no_text) + len(no_answer) == len(rows):
            fix = f"Fill them in, or set data.text and data.{self.role}."
            raise UserError(f"{self.remarks.warnings[-1]}, so no row is left. {fix}")
        return {at: names for at, names in enumerate(parsed.labels) if names is not None and at not in no_text}

    def leave_out(self, table: Table, rows: Collection[int], reason: str) -> None:
        if numbers := [table.numbers[at] for at in sorted(rows)]:
            account = f"{table.source}: left out {counted(len(numbers), 'row')} {reason}"
            self.remarks.warnings.append(f"{account} ({table.unit} {listed(numbers)})")


class ClassParser(LabelParser):
    """The parser for rows that have one class each."""

    uses_unlabelled = True

    def needs_table(self) -> bool:
        return True

    def other_columns(self) -> list[str | None]:
        return []

    def parse_all(self, tables: Tables, is_hub: bool) -> dict[str, ParsedTable]:
        """This parses train, and whichever of the other tables serve as dev and test."""
        if "train" not in tables:
            tables = {"test": tables["test"]} if "test" in tables else tables
        is_preset = is_hub and self.task.hub is not None
        self.shots = self.shots or (PRESET_SHOTS if is_preset else None)
        self._apply_preset(tables, is_hub)
        parsed: dict[str, ParsedTable] = {}
        for split, table in (tables if self.data.label else merge_flags(tables, self.remarks)).items():
            train = parsed.get("train")
            if train is None or split == "dev" or self.data.test:
                parsed[split] = self.parse(table, train)
                continue
            # Competitions and benchmarks hide their test labels: the column is missing, empty or all -1.
            test = self.parse(table, train) if names_a_label(table, str(train.label_column)) else None
            if test and any(own and (own != ["-1"] or own in train.labels) for own in test.labels):
                parsed[split] = test
            else:
                self.remarks.notes.append(f"{table.source} has no labels, so it is not used")
        if "dev" in parsed and "test" not in parsed and (is_hub or "test" in tables):
            parsed["test"] = parsed.pop("dev")
            self.remarks.notes.append(f"Testing on {parsed['test'].table.source}, and drawing dev from train")
        return {split: each for split, each in parsed.items() if not (split == "dev" and is_preset)}

    def _apply_preset(self, tables: Tables, is_hub: bool) -> None:
        """A preset's columns and label values hold for its own hub set, and for another that has those columns."""
        if not (hub := self.task.hub):
            return
        has_columns = {hub.label, self.data.text or hub.text} <= set(next(iter(tables.values())).columns)
        if is_hub and self.data.label in (None, hub.label) and (has_columns or not self.data.hub):
            self.data = self.data.model_copy(update={"text": self.data.text or hub.text, "label": hub.label})
            return
        self.task = self.task.model_copy(update={"hub": None})
        if has_columns and hub.values != self.task.labels and "train" in tables:
            problem = f"{tables['train'].source}: took the labels as task={self.task.name}'s own"
            fix = f"If this is a copy of {hub.id}, whose labels differ, name its folder with data.hub instead."
            self.remarks.warnings.append(f"{problem}. {fix}")

    def parse(self, table: Table, first: ParsedTable | None) -> ParsedTable:
        columns = slot_columns(table, self.slots, self.data, first.columns if first else {})
        column = label_column(table, self.data, columns.values(), first.label_column if first else None)
        # Legal classes cannot have this many words, so the slower count of labels is not needed. Objects hold scores.
        written = {cell for cell in table.cells(column) if "{" not in cell}
        if len(set(re.findall(r"\w+", " ".join(written)))) > 100 * MAX_CLASSES:
            _check_class_count(max(len(written), MAX_CLASSES + 1), table, column)
        meaning = dict(first.meaning if first else {}) | class_names_in(table, column, self.data, self.task)
        cells = named_positions(table, column, self.task.labels, self.remarks)
        cells = [meaning.get(tidy(cell), cell) for cell in cells] if meaning else cells
        learned = {name for own in first.labels for name in own or ()} if first else ()
        classes = self.task.labels or table.class_names.get(column) or learned
        return ParsedTable(table, columns, column, self.labels(table, column, cells, classes), meaning=meaning)

    def labels(self, table: Table, column: str, cells: list[str], classes: Collection[str]) -> list[list[str] | None]:
        """This returns each cell's labels. `classes` holds those that the settings or the training file have fixed."""
        return row_labels(table, column, cells, self.data, classes, self.remarks)

    def examples(self, parsed: Mapping[str, ParsedTable]) -> tuple[Given, list[str]]:
        usable = {split: self.usable_rows(each) for split, each in parsed.items()}
        counts = Counter(name for rows in usable.values() for names in rows.values() for name in names)
        spelled = spellings(counts, self.task.labels, self.remarks)
        for first in list(parsed.values())[:1]:
            _check_class_count(len(set(self.task.labels or spelled.values())), first.table, first.label_column)
        for split, rows in usable.items():
            _check_known(parsed[split].table, rows, spelled, f"task.labels ({listed(self.task.labels or (), 20)})")
            usable[split] = {index: [spelled[name] for name in names] for index, names in rows.items()}
        if "train" in usable:
            self.check_training(parsed, usable)
        found = {name for rows in usable.values() for names in rows.values() for name in names}
        labels = list(self.task.labels or natural_order(found))
        given = {split: self.rows(parsed[split], rows, labels) for split, rows in usable.items()}
        if "train" in given:
            _check_texts(given["train"], labels, parsed["train"], self.data)
        return given, labels

    def rows(self, parsed: ParsedTable, usable: Mapping[int, list[str]], labels: list[str]) -> list[Example]:
        return [parsed.example(index, name) for index, (name,) in usable.items()]

    def check_training(self, parsed: Mapping[str, ParsedTable], usable: dict[str, dict[int, list[str]]]) -> None:
        """This leaves out the classes of one row. Train needs all others, unless unlabelled rows can stand in."""
        train = parsed["train"]
        sizes = Counter(name for rows in usable.values() for (name,) in rows.values())
        lone = {index: name for index, (name,) in usable["train"].items() if sizes[name] == 1}
        # Such a row is a slip, a total or a second header, unless the classes are listed or most have one row.
        if not self.task.labels and len(usable["train"]) >= max(FEWEST_ROWS, 2 * len(lone) + 1):
            reason = f"whose label no other row has: {listed(list(lone.values()))}. Add rows, or set task.labels"
            self.leave_out(train.table, lone, reason)
            usable["train"] = {index: names for index, names in usable["train"].items() if index not in lone}
        if self.task.labels and self.data.unlabelled:
            return
        learned = natural_order({name for (name,) in usable["train"].values()})
        if missing := [label for label in self.task.labels or () if label not in learned]:
            raise UserError(f"{where(train)} has no example of {listed(missing)}. Add some, or change task.labels.")
        if len(learned) < 2:
            raise UserError(f"{where(train)} has only {listed(learned)}. Give at least two classes, or set data.label.")
        for split, rows in usable.items():
            _check_known(parsed[split].table, rows, set(learned), f"the training labels ({listed(learned, 20)})")


def where(parsed: ParsedTable) -> str:
    return f"{parsed.table.source}: the column {parsed.label_column!r}"


def _check_class_count(count: int, table: Table, column: str | None) -> None:
    if count > MAX_CLASSES:
        problem = f"{table.source}: the column {column!r} has {count:,} different labels"
        fix = "Set data.label to the column of classes, or merge the rarer ones."
        raise UserError(f"{problem}, over the limit of {MAX_CLASSES} classes. {fix}")


def _check_known(table: Table, rows: Mapping[int, list[str]], known: Collection[str], among: str) -> None:
    for index, name in ((index, name) for index, names in rows.items() for name in names if name not in known):
        problem = f"{table.place(index)} has the label {quoted(name)}, which is not among {among}"
        raise UserError(f"{problem}. Correct it, add it there, or set data.no_label.")


def _check_texts(rows: Sequence[Example], labels: Sequence[str], parsed: ParsedTable, data: DataSettings) -> None:
    """A column with hardly any different values holds no texts, unless it was asked for and they tell the labels."""
    texts = set(map(text_key, rows))
    if len(parsed.labels) < max(FEWEST_ROWS, 4 * len(texts)) or len(texts) > max(len(labels), 3):
        return
    is_meant = data.text or all(slot == column for slot, column in parsed.columns.items())
    if len(texts) == 1 or not is_meant or len({(text_key(row), row.label, row.reference) for row in rows}) > len(texts):
        found = "the same text" if len(texts) == 1 else f"only {len(texts)} different texts"
        raise UserError(
            f"{parsed.table.source}: all {len(rows):,} rows have {found} in {listed(list(parsed.columns.values()))}, "
            f"such as {quoted(' '.join(rows[0].fields.values()))}. Set data.text to the column of texts, or add others."
        )


def _what_was_read(parsed: ParsedTable, labels: Sequence[str]) -> str:
    table = parsed.table
    answers = {counted(len(labels), "label") if labels else "label": parsed.label_column}
    roles = parsed.columns | answers | {"reference": parsed.reference_column}
    found = ", ".join(f"{role} from {column!r}" for role, column in roles.items() if column)
    return (
        f"Read {counted(len(table.rows), 'row')} of {table.source}{'' if table.has_header else ' (no header)'}: {found}"
    )


def _labels_and_first_row(rows: Sequence[Example], labels: Sequence[str]) -> str:
    counts = Counter(label for row in rows for label in row.labels)
    shown = ", ".join(f"{quoted(label)} {counts[label]:,}" for label in labels[:SHOWN_LABELS])
    if rest := [counts[label] for label in labels[SHOWN_LABELS:]]:
        shown += f", and {len(rest):,} more with {min(rest):,} to {max(rest):,}"
    texts = " ".join(quoted(text, 80) for text in rows[0].fields.values())
    return f"Labels: {shown}\nFirst row: {texts} -> {listed(rows[0].labels) or 'no label'}"


def _unlabelled(
    parsed: Sequence[ParsedTable], splits: Splits, data: DataSettings, parser: LabelParser
) -> list[Example]:
    """This returns the training rows without a label and the rows of data.unlabelled, less any text of dev or test."""
    train, *others = parsed
    found = [train.example(index) for index, names in enumerate(train.labels) if names is None]
    given = (each.example(index) for each in others for index in range(len(each.labels)))
    held_out = set(map(text_key, [*splits.dev, *splits.test, *given])) if found or data.unlabelled else set()
    found = [example for example in found if any(key := text_key(example)) and key not in held_out]
    if data.unlabelled:
        # A space as the separator would take the first word of each plain line for a label.
        settings = data.model_copy(update={"separator": None}) if data.separator in ("space", " ") else data
        inputs = open_inputs(data.unlabelled, list(train.columns), train.columns, settings)
        found += sample_rows(inputs, data, held_out, [*splits.train, *splits.dev, *splits.test], parser.remarks)
    return found
