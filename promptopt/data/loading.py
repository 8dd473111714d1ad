"""The one loader of rows: from settings to splits, with an account of every row that is left out."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import combinations, groupby

from promptopt.data.columns import Roles, find_roles, names_a_label, unused_prose
from promptopt.data.examples import JOINER, Example, Loaded, Remarks, Splits, counted, listed, quoted
from promptopt.data.labels import (
    MARKS,
    LabelParser,
    class_names_in,
    decoded,
    descriptions,
    is_undecided,
    label_key,
    natural_order,
    spellings,
)
from promptopt.data.nested import is_annotated
from promptopt.data.sameness import text_key
from promptopt.data.sources import Tables, hub_name, open_inputs, read_source
from promptopt.data.splitting import arrange, by_style, check_missing, sample_rows, with_pool
from promptopt.data.table import MAX_CLASSES, ReadOptions, Table, cell_text, check_rows
from promptopt.errors import SeveralLabels, UserError
from promptopt.settings import DataSettings, TaskSettings

PRESET_SHOTS = 16
SHOWN_LABELS = 20
FEWEST_ROWS = 10  # Fewer rows than this show no pattern.
# Without doubt, the data has several labels a row if this many rows, and this share of them, do.
FEWEST_JOINED = 2
SMALLEST_SHARE = 0.05


def read_rows(
    data: DataSettings, task: TaskSettings, slots: Sequence[str], tables: Tables | None, test_is_enough: bool
) -> Loaded:
    """Training data that plainly has several labels a row is read as for `multilabel`, and `Loaded.kind` says so."""
    try:
        return _Loader(data, task, slots).load(tables, test_is_enough)
    except SeveralLabels:
        if task.kind == "classify" and task.verbalizer == "fitted" and not (test_is_enough or task.words):
            # A few rows with two labels may be slips, and a slash may be part of a name. Those leave a doubt.
            loader = _Loader(data, task.model_copy(update={"kind": "multilabel"}), slots, MARKS[:-1])
            with suppress(UserError):
                loaded = loader.load(tables, False)
                rows = [*loaded.splits.train, *loaded.splits.dev, *loaded.splits.test]
                several = sum(len(row.labels) > 1 for row in rows)
                if several >= max(FEWEST_JOINED, SMALLEST_SHARE * len(rows)):
                    loaded.notes.append(f"{several:,} rows have several labels, so this is task=multilabel")
                    return replace(loaded, kind="multilabel")
        raise


@dataclass(slots=True)
class _Entry:
    """A row on its way to being an example."""

    roles: Roles
    number: int | str
    example: Example  # without its labels
    cell: str  # its labels as they are written
    labels: list[str] = field(default_factory=list)

    def has(self, what: str) -> str:
        return f"{self.roles.table.place(self.number)} has {quoted(what)} in {self.roles.label!r}"


@dataclass
class _Loader:
    """It finds each table's columns, joins the tables of a split, parses the labels, checks them and makes splits."""

    data: DataSettings
    task: TaskSettings
    slots: Sequence[str]
    marks: Sequence[str] = MARKS
    remarks: Remarks = field(default_factory=Remarks)
    first: Roles | None = None
    class_names: dict[str, str] = field(default_factory=dict)  # what each class number stands for

    def load(self, given: Tables | None, test_is_enough: bool) -> Loaded:
        entries = self._read(given)
        data = self.data
        task = self.task
        remarks = self.remarks
        if data.unlabelled and task.kind != "classify":
            remarks.warnings.append("data.unlabelled has no effect, because only tasks with one label a row use it")
        if task.kind == "custom" and not entries:
            nothing = [Example({}, "")]
            note = "There is no data, so each prompt is scored once."
            return Loaded(Splits(nothing, nothing, [], []), {}, [note], remarks.warnings)
        by_names = bool(task.kind == "classify" and data.unlabelled and not ("train" in entries or test_is_enough))
        if by_names and (len(task.labels or ()) < 2 or task.verbalizer != "fitted" or data.dev):
            needs = "two or more classes, as in task.labels=[billing,login], task.verbalizer=fitted, and no data.dev"
            raise UserError(f"Without data.train, a run needs {needs}.")
        labelled: dict[str, list[_Entry]] = {}
        for split in entries:
            labelled[split] = self._labelled(entries[split], labelled.get("train", []))
        labels = [] if task.generates else self._classes(labelled)
        examples = {split: [self._example(entry, labels) for entry in own] for split, own in labelled.items()}
        splits = Splits([], [], [], labels)
        if examples or not by_names:
            splits = arrange(examples, labels, data, remarks, test_is_enough or by_names)
        columns = self.first.slots if self.first else {}
        if self.first:
            self._describe(self.first, next(iter(examples.values())), labels)
        if task.kind == "style":
            splits = by_style(splits, task, data.seed, remarks)
        if task.kind == "classify" and (splits.train or by_names):
            # The pool has the training rows without a label and the rows of data.unlabelled.
            pool = [entry.example for entry in entries.get("train", ()) if not entry.labels]
            held_out = [entry.example for split in ("dev", "test") for entry in entries.get(split, ())]
            if data.unlabelled:
                # A space as the separator would take the first word of each plain line for a label.
                settings = data.model_copy(update={"separator": None}) if data.separator in ("space", " ") else data
                inputs = open_inputs(data.unlabelled, self.slots, columns, settings)
                pool += sample_rows(inputs, data, splits, remarks)
                columns = inputs.slots if by_names else columns
            if task.verbalizer == "fitted" or data.unlabelled or data.teacher:
                splits = with_pool(splits, pool, held_out, data.seed)
        if labels and not test_is_enough:
            check_missing(splits, task, remarks)
        label_column = self.first.label if self.first and labels else None
        return Loaded(splits, columns, remarks.notes, remarks.warnings, label_column)

    def _read(self, given: Tables | None) -> dict[str, list[_Entry]]:
        """Return the rows of each split that the run uses."""
        data = self.data
        task = self.task
        # A file may be plain lines, unless the task or a setting asks for a second column.
        allows_lines = task.kind == "custom" or (task.kind == "style" and task.judge)
        labelled = bool(not allows_lines or data.label or data.reference)
        expected = [*self.slots, *(("reference", "answer") if labelled and task.generates else ())]
        tables = read_source(task, ReadOptions(data, expected, labelled, self.remarks), given)
        is_hub = given is None and hub_name(data, task) is not None
        if tables and not task.generates:
            self._apply_preset(tables[0][1], is_hub)
        entries: dict[str, list[_Entry]] = {}
        for split, table in tables:
            may_be_hidden = split == "test" and "train" in entries and not (data.test or task.generates)
            lacks_column = may_be_hidden and not names_a_label(table, entries["train"][0].roles.label)
            own = [] if lacks_column else self._entries(table, split in entries)
            if may_be_hidden and _are_hidden(own, entries["train"]):
                self.remarks.notes.append(f"{table.source} has no labels, so it is not used")
            else:
                entries[split] = _uncorrected(entries.get(split, []), own) + own
                check_rows(f"data.{split}", len(entries[split]))
        if not task.generates and "dev" in entries and "test" not in entries and (is_hub or "test" in dict(tables)):
            entries["test"] = entries.pop("dev")
            self.remarks.notes.append(f"Testing on {dict(tables)['dev'].source}, and drawing dev from train")
        if is_hub and task.hub and not task.generates:
            self.data = self.data.model_copy(update={"shots": data.shots or PRESET_SHOTS})
            entries.pop("dev", None)
        return entries

    def _apply_preset(self, table: Table, is_hub: bool) -> None:
        """A preset's columns and label values hold for its own hub set, and for another that has those columns."""
        if not (hub := self.task.hub):
            return
        has_columns = {hub.label, self.data.text or hub.text} <= set(table.columns)
        if is_hub and self.data.label in (None, hub.label) and (has_columns or not self.data.hub):
            self.data = self.data.model_copy(update={"text": self.data.text or hub.text, "label": hub.label})
            return
        self.task = self.task.model_copy(update={"hub": None})
        if has_columns and hub.values != self.task.labels:
            fix = f"If this is a copy of {hub.id}, whose labels differ, name its folder with data.hub instead."
            table.warn(f"took the labels as task={self.task.name}'s own. {fix}")

    def _entries(self, table: Table, is_later: bool) -> list[_Entry]:
        """Return the rows that have a text. A user's reward gets every column as a field."""
        roles = find_roles(table, self.slots, self.data, self.task, self.first)
        self.first = self.first or roles
        cells = [""] * len(table.rows)
        if roles.label:
            self.class_names |= class_names_in(table, roles.label, self.data, self.task)
            cells = decoded(table, roles.label, self.class_names, self.task.labels)
        # An empty cell says that no label fits, unless the file may be half filled or has its own way to say so.
        if self.task.kind == "multilabel" and not (is_later or "[]" in cells or is_annotated(table)):
            cells = [cell if cell.strip() else "[]" for cell in cells]
        others = table.columns if self.task.kind == "custom" else ()
        if is_later:
            if others and (missing := [column for column in self.first.table.columns if column not in others]):
                raise UserError(f"{table.source} lacks {listed(missing)}. Give each file of data.train those columns.")
            used = [column for column in (*roles.slots.values(), roles.label, roles.reference) if column]
            table.note(f"read {counted(len(table.rows), 'more row')} from the columns {listed(others or used)}")
        kept: list[_Entry] = []
        empty: list[_Entry] = []
        for row, cell in zip(table.rows, cells, strict=True):
            fields = {column: cell_text(row.cells.get(column)) for column in others} | table.fields(row, roles.slots)
            reference = table.text(row, roles.reference, "data.reference").strip() if roles.reference else ""
            entry = _Entry(roles, row.number, Example(fields, "", reference), cell)
            (kept if any(map(str.strip, fields.values())) else empty).append(entry)
        return self._only(kept, empty, f"with no text in {listed(list(roles.slots.values()))}")

    def _labelled(self, entries: list[_Entry], train: list[_Entry]) -> list[_Entry]:
        """Give the rows of a split their labels, and return those that have the answer which the task needs."""
        task = self.task
        roles = entries[0].roles
        places = {}
        for entry in entries:
            if entry.roles.label and entry.cell not in places:
                places[entry.cell] = entry.has(entry.cell)
        # Legal classes cannot have this many words, so the slower count of labels is not needed. Objects hold scores.
        if len(set(re.findall(r"\w+", " ".join(cell for cell in places if "{" not in cell)))) > 100 * MAX_CLASSES:
            _check_class_count(max(len(places), MAX_CLASSES + 1), roles)
        classes = task.labels or roles.table.class_names.get(roles.label or "") or _counts(train)
        fixed = {label_key(name) for name in (*classes, task.target, task.source) if name}
        parser = LabelParser(places, fixed, self.data, self.remarks)
        parsed = parser.any_number(self.marks) if task.kind == "multilabel" else parser.one_each()
        kept: list[_Entry] = []
        others: list[_Entry] = []
        for entry in entries:
            names = parsed[entry.cell] if entry.roles.label else []
            entry.labels = names or []
            has_answer = bool(entry.example.reference) if task.kind == "generate" else names is not None
            (kept if has_answer else others).append(entry)
        answer = f"label in {roles.label!r}" if roles.label else f"reference in {roles.reference!r}"
        return self._only(kept, others, f"with no {answer}")

    def _only(self, kept: list[_Entry], others: Sequence[_Entry], reason: str) -> list[_Entry]:
        """Name the other rows in a warning, and return the kept ones."""
        for table, own in groupby(others, lambda entry: entry.roles.table):
            numbers = [entry.number for entry in own]
            table.warn(f"left out {counted(len(numbers), 'row')} {reason}", numbers)
        if not kept:
            fix = "Fill them in, or choose other columns with data.text, data.label or data.reference."
            raise UserError(f"{self.remarks.warnings[-1]}, so no row is left. {fix}")
        return kept

    def _classes(self, labelled: dict[str, list[_Entry]]) -> list[str]:
        """Give each label one spelling, and return the classes that the rows can teach."""
        fixed = self.task.labels
        entries = [entry for own in labelled.values() for entry in own]
        spelled = spellings(_counts(entries), fixed, self.remarks)
        if self.first:
            _check_class_count(len(set(fixed or spelled.values())), self.first)
        _check_known(entries, spelled, f"task.labels ({listed(fixed or (), 20)})")
        for entry in entries:
            entry.labels = list(dict.fromkeys(spelled[name] for name in entry.labels))
        if self.task.kind == "multilabel":
            labelled |= {split: _merged(own) for split, own in labelled.items()}
        counts = _counts([entry for own in labelled.values() for entry in own])
        if "train" in labelled and not fixed:
            labelled["train"] = self._without_lone_labels(labelled["train"], counts)
        labels = list(fixed or natural_order(_counts([entry for own in labelled.values() for entry in own])))
        if self.task.kind == "multilabel" and self.first and (len(labels) < 2 or JOINER.strip() in "".join(labels)):
            raise UserError(f"{_column(self.first)} needs two or more labels, none with a `;`, not {listed(labels)}.")
        if train := labelled.get("train"):
            self._check_training(train, [*labelled.get("dev", ()), *labelled.get("test", ())])
            _check_texts(train, labels, self.data)
        descriptions(self.task, labels)
        return labels

    def _without_lone_labels(self, train: list[_Entry], counts: Counter[str]) -> list[_Entry]:
        """A label that only one row has is a slip, a total or a second header, unless most rows have such a label."""
        lone = [entry for entry in train if any(counts[name] == 1 for name in entry.labels)]
        if not lone or len(train) < max(FEWEST_ROWS, 2 * len(lone) + 1):
            return train
        for table, group in groupby(lone, lambda entry: entry.roles.table):
            own = list(group)
            names = listed([name for entry in own for name in entry.labels if counts[name] == 1])
            message = f"left out the labels that only one row has: {names}. Add rows, or set task.labels"
            table.warn(message, [entry.number for entry in own])
        # A row stays if it has another label too, or never had one.
        rest = [replace(entry, labels=[name for name in entry.labels if counts[name] > 1]) for entry in train]
        return [new for new, old in zip(rest, train, strict=True) if new.labels or not old.labels]

    def _check_training(self, train: list[_Entry], others: list[_Entry]) -> None:
        """Unless unlabelled rows can stand in, train needs every class. Of several labels a row, it may lack some."""
        fixed = self.task.labels
        counts = _counts(train)
        where = _column(train[0].roles)
        if self.task.kind == "classify" and not (fixed and self.data.unlabelled):
            if missing := [label for label in fixed or () if label not in counts]:
                raise UserError(f"{where} has no example of {listed(missing)}. Add some, or change task.labels.")
            if len(counts) < 2:
                raise UserError(f"{where} has only {listed([*counts])}. Give at least two classes, or set data.label.")
            _check_known(others, counts, f"the training labels ({listed(natural_order(counts), 20)})")
        if fixed or len(train) < FEWEST_ROWS:
            return
        if always := [label for label, count in counts.items() if count == len(train)]:
            problem = f"{where} gives every row the label {quoted(always[0])}, so there is nothing to learn about it"
            raise UserError(f"{problem}. Set data.label to the right column, or list the labels in task.labels.")
        pairs = Counter(pair for entry in train for pair in combinations(sorted(entry.labels), 2))
        if twins := [pair for pair, count in pairs.items() if 2 < count == counts[pair[0]] == counts[pair[1]]]:
            problem = f"{where} has the labels {listed(twins[0])} only together"
            self.remarks.warnings.append(f"{problem}. If they are parts of one name, list the labels in task.labels.")

    def _example(self, entry: _Entry, labels: Sequence[str]) -> Example:
        if self.task.kind == "multilabel":
            return Example(entry.example.fields, "", JOINER.join(sorted(entry.labels, key=labels.index)))
        return Example(entry.example.fields, "".join(entry.labels), entry.example.reference)

    def _describe(self, first: Roles, rows: Sequence[Example], labels: Sequence[str]) -> None:
        """Note what was read from the first table, so that a wrong guess shows."""
        table = first.table
        notes = self.remarks.notes
        roles = {**first.slots, counted(len(labels), "label") if labels else "label": first.label}
        roles["reference"] = first.reference
        found = ", ".join(f"{role} from {column!r}" for role, column in roles.items() if column)
        source = table.source if table.has_header else f"{table.source} (no header)"
        notes.insert(0, f"Read {counted(len(table.rows), 'row')} of {source}: {found or 'every column'}")
        if labels:
            counts = Counter(label for row in rows for label in row.labels)
            shown = ", ".join(f"{quoted(label)} {counts[label]:,}" for label in labels[:SHOWN_LABELS])
            if rest := [counts[label] for label in labels[SHOWN_LABELS:]]:
                shown += f", and {len(rest):,} more with {min(rest):,} to {max(rest):,}"
            texts = " ".join(quoted(text, 80) for text in rows[0].fields.values())
            notes.append(f"Labels: {shown}\nFirst row: {texts} -> {listed(rows[0].labels) or 'no label'}")
        if self.task.kind != "custom" and (prose := unused_prose(table, roles.values())):
            notes.append(f"The text in {listed(prose)} is not used. To use it, give it a slot in task.template.")


def _counts(entries: Sequence[_Entry]) -> Counter[str]:
    return Counter(name for entry in entries for name in entry.labels)


def _column(roles: Roles) -> str:
    return f"{roles.table.source}: the column {roles.label!r}"


def _are_hidden(test: Sequence[_Entry], train: Sequence[_Entry]) -> bool:
    """Competitions and benchmarks hide their test labels: the column is missing, empty, all -1 or all `?`."""
    blanks = {"[]"} if any(label_key(entry.cell) == "-1" for entry in train) else {"[]", "-1"}
    return all(is_undecided(entry.cell) or label_key(entry.cell) in blanks for entry in test)


def _uncorrected(earlier: list[_Entry], later: list[_Entry]) -> list[_Entry]:
    """A text that a later file labels in another way loses its earlier label."""
    now = defaultdict(set)
    for entry in later if earlier else ():
        if not is_undecided(entry.cell):
            now[text_key(entry.example)].add(label_key(entry.cell))
    kept = [each for each in earlier if not (new := now.get(text_key(each.example))) or label_key(each.cell) in new]
    if count := len(earlier) - len(kept):
        later[0].roles.table.note(f"it replaces the label of {counted(count, 'earlier row')}")
    return kept


def _merged(entries: list[_Entry]) -> list[_Entry]:
    """A file may have a row for each text and label. Rows with one text and different labels become one."""
    groups = defaultdict(list)
    for entry in entries:
        groups[text_key(entry.example)].append(entry)
    spread = {key: own for key, own in groups.items() if len({frozenset(entry.labels) for entry in own}) > 1}
    if spread:
        entries[0].roles.table.note(f"joined the labels of {counted(len(spread), 'text')} that came in several rows")
    merged = [replace(own[0], labels=list(_counts(own))) for own in spread.values()]
    return [entry for entry in entries if text_key(entry.example) not in spread] + merged


def _check_class_count(count: int, roles: Roles) -> None:
    if count > MAX_CLASSES:
        problem = f"{_column(roles)} has {count:,} different labels, over the limit of {MAX_CLASSES} classes"
        raise UserError(f"{problem}. Set data.label to the column of classes, or merge the rarer ones.")


def _check_known(entries: Sequence[_Entry], known: Collection[str], among: str) -> None:
    for entry in entries:
        if unknown := [name for name in entry.labels if name not in known]:
            fix = "Correct it, add it there, or set data.no_label."
            raise UserError(f"{entry.has(unknown[0])}, which is not among {among}. {fix}")


def _check_texts(train: Sequence[_Entry], labels: Sequence[str], data: DataSettings) -> None:
    """A column with hardly any different values holds no texts, unless it was asked for and they tell the labels."""
    texts = {text_key(entry.example) for entry in train}
    if len(train) < max(FEWEST_ROWS, 4 * len(texts)) or len(texts) > max(len(labels), 3):
        return
    roles = train[0].roles
    is_meant = data.text or all(slot == column for slot, column in roles.slots.items())
    if len(texts) == 1 or not is_meant or len({(text_key(each.example), *each.labels) for each in train}) > len(texts):
        found = "the same text" if len(texts) == 1 else f"only {len(texts)} different texts"
        raise UserError(
            f"{roles.table.source}: all {len(train):,} rows have {found} in {listed(list(roles.slots.values()))}, "
            f"such as {quoted(' '.join(min(texts)))}. Set data.text to the column of texts, or add others."
        )
