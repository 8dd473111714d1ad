"""Pick the rows of a file that are most worth labelling."""

import logging
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TextIO

from promptopt.cli import add_overrides, count, overrides_of
from promptopt.cli.predict import settings_for
from promptopt.config.overrides import Overrides
from promptopt.data.examples import Example, counted
from promptopt.data.sameness import are_copies, text_key
from promptopt.data.sources import InputRow, open_inputs
from promptopt.data.table import cell_text, check_rows
from promptopt.errors import UserError
from promptopt.interrupts import holding
from promptopt.runs.folder import RunFolder
from promptopt.runs.formatting import csv_line
from promptopt.runs.loading import read_export
from promptopt.workflows.splits import stored_splits

log = logging.getLogger(__name__)

# The rows are picked from a sample of at most this many, or of the second number for a head with slow readers.
MOST_ROWS = 5000
FEWER_ROWS = 1000


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "example:\n  promptopt suggest RUN texts.csv --count 40 > next.csv"
    parser.add_argument("path", type=Path, metavar="RUN", help="a run's folder")
    parser.add_argument("file", metavar="FILE", help="a table or lines of text; - reads standard input")
    add_overrides(parser, "data.text, data.header, data.encoding, data.separator, device or task_lm.url")
    parser.add_argument("--count", type=count, default=32, metavar="N", help="the rows to write as CSV (default: 32)")


def run(arguments: Namespace) -> int:
    suggest(arguments.path, arguments.file, arguments.count, overrides_of(arguments), sys.stdout)
    return 0


def suggest(path: Path, file: str, count: int, overrides: Overrides, output: TextIO) -> None:
    folder = RunFolder(path)
    manifest = folder.manifest()
    export = read_export(path)
    if not export.labels:
        raise UserError(f"suggest is for classification, and {path} is a run of task={manifest.settings.task.name}.")
    if count > MOST_ROWS:
        raise UserError(f"--count is {count:,}, and the limit is {MOST_ROWS:,}.")
    settings = settings_for("suggest", export, overrides)
    splits = stored_splits(folder)
    inputs = open_inputs(file, export.slots, export.columns, settings.data)
    done = {text_key(row) for row in [*splits.train, *splits.dev, *splits.test]}
    rows: dict[tuple[str, ...], InputRow] = {}
    for number, row in enumerate(inputs.rows, 1):
        check_rows(file, number)
        if any(key := text_key(Example(row.fields, ""))) and key not in done:
            rows.setdefault(key, row)
    if count > len(rows):
        raise UserError(
            f"--count is {count:,}, but {file} has only {counted(len(rows), 'different text')} that the run has no "
            "label for. Lower it, or name a larger file."
        )
    with holding():
        from promptopt.search.sampling import seeded
        from promptopt.workflows.inference import SavedPredictor

    most = max(2 * count, FEWER_ROWS) if export.head and len(export.head.readers) > 2 else MOST_ROWS
    if len(rows) > most:
        log.info(f"Picking from a sample of {most:,} of the {len(rows):,} texts.")
    # The rows that the run has read come first, since the store has all that the models make of them.
    pool = dict.fromkeys(text_key(row) for row in splits.unlabelled)
    read = [key for key in pool if key in rows][:most]
    others = list(rows.keys() - read) if len(rows) > most else []
    keys = [*read, *seeded(len(done), "suggest").sample(sorted(others), most - len(read))] if others else rows
    candidates = [rows[key] for key in keys]
    # A near copy of a labelled row would teach little, so it is offered only if too few other rows are left.
    copies = are_copies([Example(row.fields, "") for row in candidates], [*splits.train, *splits.dev, *splits.test])
    if copies.count(False) >= count:
        candidates = [row for row, is_copy in zip(candidates, copies, strict=True) if not is_copy]
    saved = SavedPredictor(path, export, settings.device, settings.task_lm.url, manifest.settings.cache, writes=True)
    places = saved.most_helpful([Example(row.fields, "") for row in candidates], count)
    saved.warn(quote=True)
    # The output has the names and the settings of the run's own file, so that data.train can take both.
    data = manifest.settings.data
    label = manifest.label_column or "label"
    header = [*(export.columns.get(slot, slot) for slot in candidates[0].fields), label]
    kept = [
        name for name in inputs.columns if name not in (*inputs.slots.values(), *header) and data.header is not False
    ]
    lines = [] if data.header is False else [[*header, *kept]]
    for row in map(candidates.__getitem__, places):
        lines.append([*row.fields.values(), "", *(cell_text(row.cells.get(name)) for name in kept)])
    separator = {"tab": "\t", "\\t": "\t"}.get(data.separator or ",", data.separator or ",")
    for line in lines:
        output.write(csv_line(line, separator if len(separator) == 1 else ","))
    no_label = ", with [] for a row that has no label" if export.thresholds else ""
    then = (
        "train again with both files" if export.reply or export.conversation else f"run: promptopt update {path} FILE"
    )
    log.info(f"Fill in the column {label!r}{no_label}, and then {then}")
