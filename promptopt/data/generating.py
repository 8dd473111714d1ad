"""The rows of the tasks that generate text: inputs with references, texts to rewrite, and rows for a user's reward."""

import random
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from promptopt.data.cells import parsed
from promptopt.data.columns import (
    asked_for,
    by_name,
    find_column,
    label_column,
    name_key,
    names_a_label,
    slot_columns,
    the_only,
)
from promptopt.data.examples import SPLIT_NAMES, Example, Splits
from promptopt.data.files import matching_lines, read_lines
from promptopt.data.labels import label_key, natural_order, row_labels, tidy
from promptopt.data.loading import LabelParser, Loaded, ParsedTable
from promptopt.data.remarks import Remarks, listed, quoted
from promptopt.data.sources import Tables, expand
from promptopt.data.splitting import Given
from promptopt.data.table import ReadOptions, Table
from promptopt.errors import UserError
from promptopt.settings import DataSettings, TaskSettings

# A name in an earlier set is preferred to any in a later one.
_REFERENCE_NAMES = (
    {"reference", "references"},
    {"answer", "answers", "output", "rewrite", "summary", "translation", "response", "completion", "expected"},
    {"target", "label", "gold"},
)

# A style judge is fitted on at most this many examples of each style, and tested on as many.
JUDGE_EXAMPLES = 500


class ReferenceParser(LabelParser):
    """References take the place of labels here, so `data.label` names their column too."""

    role = "reference"

    def needs_table(self) -> bool:
        return True

    def parse(self, table: Table, first: ParsedTable | None) -> ParsedTable:
        asked = self.data.reference or self.data.label
        free = _free_columns(table, self.data, self.slots)
        guesses = by_name(free, _REFERENCE_NAMES) or (free[-1:] if len(table.columns) == len(self.slots) + 1 else [])
        column = asked_for(table, asked, "data.reference") if asked else the_only(table, guesses, "reference")
        _check_one_reference(table, column, is_asked_for=bool(asked))
        settings = self.data.model_copy(update={"label": column})
        columns = slot_columns(table, self.slots, settings, first.columns if first else {})
        return ParsedTable(table, columns, None, [[] if cell.strip() else None for cell in table.cells(column)], column)


class FieldParser(LabelParser):
    """Every column becomes a field and every row is kept, since the reward may read any of them."""

    def load(self, tables: Tables | None, test_is_enough: bool) -> Loaded:
        data = self.data
        if tables or data.train or data.dev or data.test or data.dir or data.root or data.hub or self.task.hub:
            return super().load(tables, test_is_enough)
        nothing = [Example({}, "")]
        notes = ["There is no data, so each prompt is scored once."]
        warnings = ["data.unlabelled has no effect, because a reward does not use it"] if data.unlabelled else []
        return Loaded(Splits(nothing, nothing, [], []), {}, notes, warnings)

    def parse(self, table: Table, first: ParsedTable | None) -> ParsedTable:
        columns = {column: column for column in table.columns}
        with nullcontext() if self.data.text else suppress(UserError):  # A reward without a task LM needs no slots.
            filled = slot_columns(table, self.slots, self.data, first.columns if first else {})
            for column in filled.values():
                table.check_flat(column, "data.text")
            columns |= filled
        return ParsedTable(table, columns, None, [[]] * len(table.rows))

    def examples(self, parsed: Mapping[str, ParsedTable]) -> tuple[Given, list[str]]:
        return {split: list(map(each.example, range(len(each.labels)))) for split, each in parsed.items()}, []


class StyleParser(LabelParser):
    """It takes each row's style and its reference rewrite, where the table has columns for those."""

    def load(self, tables: Tables | None, test_is_enough: bool) -> Loaded:
        folder = self.data.dir
        self.from_style_files = _read_style_files(expand(folder), self.options) if tables is None and folder else {}
        if self.from_style_files:
            self.data = self.data.model_copy(update={"dir": None})
        loaded = super().load(tables, test_is_enough)
        return replace(loaded, splits=_by_style(loaded.splits, self.task, self.data.seed, self.remarks))

    def examples(self, parsed: Mapping[str, ParsedTable]) -> tuple[Given, list[str]]:
        return self.from_style_files | super().examples(parsed)[0], []

    def needs_table(self) -> bool:
        """Without `task.judge` a judge has to be fitted, so each row needs its style."""
        return not self.task.judge or super().needs_table()

    def parse(self, table: Table, first: ParsedTable | None) -> ParsedTable:
        data = self.data
        task = self.task
        named = (each for each in _free_columns(table, data, self.slots) if name_key(each) in ("reference", "rewrite"))
        reference = asked_for(table, data.reference, "data.reference") if data.reference else next(named, None)
        if reference:
            _check_one_reference(table, reference, is_asked_for=bool(data.reference))
        columns = slot_columns(table, self.slots, data, first.columns if first else {}, [reference])
        taken = [*columns.values(), *filter(None, [reference])]
        if not (data.label or (len(table.columns) > len(taken) and (not task.judge or names_a_label(table, "style")))):
            return ParsedTable(table, columns, None, [[]] * len(table.rows), reference)
        column = label_column(table, data, taken, (first and first.label_column) or "style")
        fixed = [name for name in (task.target, task.source, *(task.labels or ())) if name]
        styles = row_labels(table, column, table.cells(column), data, fixed, self.remarks)
        return ParsedTable(table, columns, column, [own and list(map(tidy, own)) for own in styles], reference)


def _free_columns(table: Table, data: DataSettings, slots: Sequence[str]) -> list[str]:
    """This returns the columns that no slot and no setting has claimed as an input."""
    taken = [find_column(table, name) for name in (*slots, data.text)]
    return [column for column in table.columns if column not in taken]


def _check_one_reference(table: Table, column: str, *, is_asked_for: bool) -> None:
    """A printed list may be several right answers or one output. It is the latter only if the user says so."""
    table.check_flat(column, "data.reference")
    is_plural = name_key(column).endswith(("answers", "references", "aliases"))
    for index, cell in enumerate(table.cells(column) if is_plural or not is_asked_for else ()):
        value = parsed(cell)
        is_list = isinstance(value, list) and cell.lstrip()[0] != "(" and (is_plural or str in map(type, value))
        if is_list or (is_plural and cell.startswith("{")):
            path = f"{column}.0" if is_list else f"{column}.text.0"
            other = "rename the column" if is_plural else f"set data.reference={column}"
            raise UserError(
                f"{table.place(index)}: {column!r} holds a list or an object, {quoted(cell)}, not one text. Set "
                f"data.reference to a path such as {path} or, if the whole cell is the wanted output, {other}."
            )


def _read_style_files(folder: Path, options: ReadOptions) -> Given:
    """Read the files named STYLE.SPLIT.txt, with any rewrites from STYLE.SPLIT.reference.txt."""
    given: Given = {}
    for split, names in SPLIT_NAMES.items():
        paths = sorted(path for name in names for path in folder.glob(f"[!.]*.{name}.txt"))
        for style, path in {path.name.rsplit(".", 2)[0]: path for path in paths}.items():
            texts = [line.strip() for line in read_lines(path, options)]
            beside = path.with_suffix(".reference.txt")
            while texts and not texts[-1]:
                texts.pop()
            rewrites = [""] * len(texts)
            if beside.is_file():
                rewrites = matching_lines(beside, len(texts), f"lines of {path.name}", options)
            pairs = zip(texts, rewrites, strict=True)
            given.setdefault(split, []).extend(Example({"text": text}, style, each) for text, each in pairs if text)
    return given


def _by_style(splits: Splits, task: TaskSettings, seed: int, remarks: Remarks) -> Splits:
    """The inputs are the rows that lack the target style. A judge is fitted on all styles."""
    parts = [splits.train, splits.dev, splits.test]
    spelled = {label_key(e.label): e.label for part in parts for e in part if e.label}
    styles = natural_order(list(spelled.values()))
    target = label_key(task.target or "")
    source = task.source
    if source is not None and styles and label_key(source) not in spelled:
        raise UserError(f"task.source is {source!r}, but the styles in the data are {listed(styles)}.")
    if target not in spelled and styles and source is None:
        fix = "Set task.target to one of them"
        if task.judge:
            fix += ", or task.source to the one to rewrite"
        raise UserError(f"task.target is {task.target!r}, but the styles in the data are {listed(styles)}. {fix}.")

    def is_input(example: Example) -> bool:
        key = label_key(example.label)
        return not key or (key != target if source is None else key == label_key(source))

    train, dev, test = ([replace(example, label="") for example in part if is_input(example)] for part in parts)
    if not (train and dev if splits.train else test):
        raise UserError(f"There are too few texts to rewrite. Add some whose style is not {task.target!r}.")
    if styles:
        remarks.notes.append(f"Rewriting {len(train):,} train, {len(dev):,} dev, {len(test):,} test rows")
    if task.judge:
        return Splits(train, dev, test, [])
    fitting = {split: _sample(part, seed) for split, part in zip(("train", "dev"), parts, strict=False)}
    known = {example.label for example in fitting["train"]}
    fitting["dev"] = [example for example in fitting["dev"] if example.label in known]
    if target not in known or len(known) < 2 or not fitting["dev"]:
        raise UserError(
            f"Without task.judge, a judge is fitted on the training data, which needs labelled examples of "
            f"{task.target!r} and of another style. Add those, or set task.judge to a Hugging Face classifier."
        )
    return Splits(train, dev, test, [], fitting)


def _sample(examples: Sequence[Example], seed: int) -> list[Example]:
    by_style: dict[str, list[Example]] = {}
    for example in random.Random(seed).sample(list(examples), len(examples)):
        if key := label_key(example.label):
            by_style.setdefault(key, []).append(Example(example.fields, key))
    return [example for each in by_style.values() for example in each[:JUDGE_EXAMPLES]]
