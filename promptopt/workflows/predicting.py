"""`promptopt predict`: rows in, the same rows out with a prediction."""

import csv
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from promptopt.config import values
from promptopt.config.compose import compose
from promptopt.config.overrides import Overrides
from promptopt.data.cells import cell_text
from promptopt.data.examples import Example
from promptopt.data.inputs import open_inputs
from promptopt.errors import RunError, UserError
from promptopt.interrupts import holding
from promptopt.prompts.template import Template
from promptopt.runs.export import Export
from promptopt.runs.folder import RunFolder
from promptopt.runs.formatting import counted, spreadsheet_text
from promptopt.settings import Settings
from promptopt.workflows.exports import read_export
from promptopt.workflows.splits import stored_splits

log = logging.getLogger(__name__)

KEYS = ("data.text", "data.header", "data.encoding", "data.separator", "data.quote", "device", "task_lm.url")
# A batch ends at this many characters, so that long rows do not fill the memory.
BATCH_CHARACTERS = 4_000_000


class Options(NamedTuple):
    """The flags of `predict`."""

    form: str | None = None
    min_confidence: float | None = None
    explain: bool = False


def settings_for(command: str, export: Export, overrides: Overrides) -> Settings:
    if others := [key for key in overrides if key not in KEYS]:
        raise UserError(f"{command} does not use {others[0]}. You may set: {', '.join(KEYS)}")
    return compose(overrides | ({"task_lm.name": values.render(export.task_lm)} if "task_lm.url" in overrides else {}))


def predict(source: Path, file: str, overrides: Overrides, options: Options, output: TextIO) -> None:
    export, (form, min_confidence, explain) = read_export(source), options
    if min_confidence is not None and not (export.labels and not export.thresholds and 0 <= min_confidence <= 1):
        raise UserError("--min-confidence is for one label a row, and takes a probability from 0 to 1, such as 0.8.")
    if explain and not (export.labels and source.is_dir() and RunFolder(source).manifest().data_rows["train"]):
        raise UserError("--explain shows labelled examples, so it needs the folder of a run that had some.")
    settings, slots = settings_for("predict", export, overrides), Template.unchecked(export.source_template).slots
    if not slots and not export.policy:
        raise UserError(f"The prompt of {source} takes no input, so there is nothing to predict. Use `export`.")
    inputs = open_inputs(file, slots or ["text"], export.columns, settings.data)
    added = ["prediction"] * export.predicts + ["prompt"] * bool(export.policy)
    added += [f"p_{label}" for label in export.labels]

    with holding():
        from promptopt.workflows.loading import SavedPredictor
        from promptopt.workflows.neighbours import COLUMNS, Neighbours, labelled_rows

    saved = SavedPredictor(source, export, settings.device, settings.task_lm.url)
    size, written, unsure = saved.predictor.batch_rows, 0, 0
    neighbours = Neighbours(saved.predictor, labelled_rows(stored_splits(RunFolder(source)))) if explain else None
    added += COLUMNS * explain
    table = _Output(output, inputs.is_json if form is None else form == "jsonl", inputs.columns, added)
    try:
        for rows in _batches(inputs.rows, size):
            examples = [Example(row.fields, "") for row in rows]
            predictions = saved.predict(examples)
            nearest = neighbours(examples) if neighbours else [{}] * len(rows)
            for row, found, reasons in zip(rows, predictions, nearest, strict=True):
                if min_confidence and found.get(f"p_{found['prediction']}", 0) < min_confidence:
                    found["prediction"], unsure = None, unsure + 1
                table.write(row.cells, found | reasons)
                written += 1
            output.flush()
    except (UserError, RunError) as error:
        partial = f" The output is partial: it has only the first {counted(written, 'row')}."
        raise type(error)(f"{error}{partial * bool(written)}") from error
    finally:
        saved.warn()
        if min_confidence is not None:
            log.info(f"{unsure:,} of {counted(written, 'row')} were left unanswered, below {min_confidence:g}.")
        for warning in inputs.warnings:
            log.warning(warning)


class _Output:
    """The input's rows with the added columns, as CSV or JSON Lines."""

    def __init__(self, output: TextIO, as_json: bool, columns: Sequence[str], added: Sequence[str]) -> None:
        self._output, self._as_json, self._columns, self._added = output, as_json, columns, added
        # An earlier prediction in the input is kept, under another name.
        self._renamed = {column: _free_name(column, [*columns, *added]) for column in added}
        self._csv = csv.writer(output, lineterminator="\n")
        if not as_json:
            self._line([*(self._renamed.get(name, name) for name in columns), *added])

    def write(self, cells: Mapping[str, Any], found: Mapping[str, Any]) -> None:
        added = {name: round(found[name], 6) if name.startswith("p_") else found[name] for name in self._added}
        if self._as_json:
            kept = {self._renamed.get(name, name): cell for name, cell in cells.items()}
            print(json.dumps(kept | added, ensure_ascii=False, default=str), file=self._output)
        elif late := set(cells) - set(self._columns):
            raise UserError(f"The column {min(late)!r} first appears far into the file. Use --format jsonl.")
        else:
            self._line([*(cell_text(cells.get(name)) for name in self._columns), *added.values()])

    def _line(self, cells: Sequence[Any]) -> None:
        cells = ["; ".join(cell) if isinstance(cell, list) else cell for cell in cells]
        self._csv.writerow([spreadsheet_text(cell) if isinstance(cell, str) else cell for cell in cells])


def _batches(rows: Iterator[Any], size: int) -> Iterator[list[Any]]:
    """A bad row's error is raised only after the rows before it have been given out."""
    batch, characters = [], 0
    try:
        for row in rows:
            batch.append(row)
            characters += sum(map(len, row.fields.values()))
            if len(batch) == size or characters > BATCH_CHARACTERS:
                yield batch
                batch, characters = [], 0
    except UserError:
        yield from filter(None, [batch])
        raise
    yield from filter(None, [batch])


def _free_name(column: str, taken: list[str]) -> str:
    return _free_name(f"input_{column}", taken) if column in taken else column
