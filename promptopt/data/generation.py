"""The splits of style transfer, generation and custom rewards: inputs, with references where there are any."""

import random
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace

from promptopt.data.columns import label_column, names_a_label, reference_column, slot_columns
from promptopt.data.examples import Example, Splits
from promptopt.data.extraction import usable_rows
from promptopt.data.labels import label_key, natural_order, tidy
from promptopt.data.lines import read_styles, style_files
from promptopt.data.loading import Loaded, arrange
from promptopt.data.records import Reading
from promptopt.data.remarks import Remarks, counted, listed
from promptopt.data.sources import expand, read_source
from promptopt.data.table import Table
from promptopt.errors import UserError
from promptopt.settings import DataSettings, TaskSettings

# A style judge is fitted on at most this many examples of each style, and tested on as many.
JUDGE_EXAMPLES = 500
Columns = dict[str, str]


def load_inputs(
    data: DataSettings,
    task: TaskSettings,
    slots: Sequence[str],
    tables: Mapping[str, Table] | None = None,
    test_is_enough: bool = False,
) -> Loaded:
    names = [name for name in (data.text, data.label, data.reference, *slots) if name]
    # Without a second column to look for, a file may be plain lines.
    is_table = (
        task.kind == "generate" or (task.kind == "style" and not task.judge) or bool(data.label or data.reference)
    )
    reading = Reading(data.header, data.encoding, names + ["reference", "answer"] * is_table, labelled=is_table)
    remarks = reading.remarks
    given, columns = _read(data, task, slots, tables, reading)
    if not given and task.kind == "custom":
        nothing = [Example({}, "")]
        return Loaded(Splits(nothing, nothing, [], []), {}, ["There is no data, so each prompt is scored once."], [])
    if "train" in given:
        splits = arrange(given, [], data.shots, data.seed, remarks)
    elif test_is_enough and "test" in given:
        splits = Splits([], [], given["test"], [])
    else:
        layout = "STYLE.train.txt files, or " * (task.kind == "style")
        key, what = ("data.test", "data to evaluate on") if test_is_enough else ("data.train", "training data")
        raise UserError(f"There is no {what}. Set {key} to a file, or data.dir to a folder with {layout}a train file.")
    if task.kind == "style":
        splits = _by_style(splits, task, data.seed, remarks)
    return Loaded(splits, columns, remarks.notes, remarks.warnings)


def _read(
    data: DataSettings, task: TaskSettings, slots: Sequence[str], tables: Mapping[str, Table] | None, reading: Reading
) -> tuple[dict[str, list[Example]], Columns]:
    given: dict[str, list[Example]] = {}
    if tables is None:
        if task.kind == "style" and data.dir and (files := style_files(expand(data.dir))):
            given = {split: read_styles(each, reading) for split, each in files.items()}
            data = data.model_copy(update={"dir": None})
        tables = read_source(data, task, reading).tables
    columns: Columns = {}
    for split, table in tables.items():
        given[split], found = _examples(table, data, task, slots, columns, reading.remarks)
        if not columns:
            columns, roles = found, ", ".join(f"{role} from {column!r}" for role, column in found.items())
            reading.remarks.notes.append(f"Read {counted(len(table.rows), 'row')} of {table.source}: {roles}")
    return given, {slot: column for slot, column in columns.items() if slot in slots}


def _examples(
    table: Table, data: DataSettings, task: TaskSettings, slots: Sequence[str], like: Columns, remarks: Remarks
) -> tuple[list[Example], Columns]:
    """The rows, and the column for each slot and for the reference and the style."""
    if not table.rows:
        raise UserError(f"{table.source} is empty. It needs a row for each input.")
    if task.kind == "custom":
        columns = {column: column for column in table.columns}
        with nullcontext() if data.text else suppress(UserError):  # a reward without a task LM needs no slots
            columns |= slot_columns(table, slots, data, like)
        rows = ({name: row[table.columns.index(column)] for name, column in columns.items()} for row in table.rows)
        return [Example(fields, "") for fields in rows], columns
    reference = reference_column(table, data, slots, required=task.kind == "generate")
    hidden = data.model_copy(update={"label": reference}) if task.kind == "generate" else data
    columns = slot_columns(table, slots, hidden, like, [reference])
    label = None
    if task.kind == "style" and (data.label or (len(table.columns) > len(columns) + bool(reference))):
        taken = [*columns.values(), reference or ""]
        if data.label or not task.judge or names_a_label(table, "style"):
            label = label_column(table, data, taken, like.get("style", "style"))
    labels, references = (table.cells(each) if each else [""] * len(table.rows) for each in (label, reference))
    needed = ("reference", reference) if task.kind == "generate" else ("label", label)
    cells, examples = {slot: table.cells(column) for slot, column in columns.items()}, []
    for row in usable_rows(table, columns, needed, references if task.kind == "generate" else labels, remarks):
        fields = {slot: each[row] for slot, each in cells.items()}
        examples.append(Example(fields, tidy(labels[row]), references[row].strip()))
    return examples, columns | {role: each for role, each in (("reference", reference), ("style", label)) if each}


def _by_style(splits: Splits, task: TaskSettings, seed: int, remarks: Remarks) -> Splits:
    """The inputs are the rows that lack the target style. A judge is fitted on all styles."""
    parts = [splits.train, splits.dev, splits.test]
    spelled = {label_key(e.label): e.label for part in parts for e in part if e.label}
    styles, target, source = natural_order(list(spelled.values())), label_key(task.target or ""), task.source
    if source is not None and styles and label_key(source) not in spelled:
        raise UserError(f"task.source is {source!r}, but the styles in the data are {listed(styles)}.")
    if target not in spelled and styles and source is None:
        fix = "Set task.target to one of them" + ", or task.source to the one to rewrite" * bool(task.judge)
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
