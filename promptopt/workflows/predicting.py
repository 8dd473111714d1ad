"""`promptopt predict`: rows in, the same rows out with a prediction."""

import csv
import json
import logging
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from promptopt.config import values
from promptopt.config.compose import compose
from promptopt.config.overrides import Overrides
from promptopt.data.cells import cell_text
from promptopt.data.inputs import open_inputs
from promptopt.errors import UserError
from promptopt.prompts.template import Template
from promptopt.runs.formatting import spreadsheet_text
from promptopt.runs.records import Export
from promptopt.workflows.exports import read_export

log = logging.getLogger(__name__)

KEYS = ("data.text", "data.header", "data.encoding", "device", "task_lm.url")
BATCH_ROWS = 256
# Generation is slow, so its rows come out in smaller groups.
GENERATED_ROWS = 32


def predict(source: Path, file: str, overrides: Overrides, form: str | None, output: TextIO) -> None:
    if others := [key for key in overrides if key not in KEYS]:
        raise UserError(f"predict does not use {others[0]}. You may set: {', '.join(KEYS)}")
    export = read_export(source)
    named = {"task_lm.name": values.render(export.task_lm)} if "task_lm.url" in overrides else {}
    settings, slots = compose(overrides | named), Template.unchecked(export.source_template).slots
    writes = export.kind != "none"
    if not slots and not export.policy:
        raise UserError(f"The prompt of {source} takes no input, so there is nothing to predict. Use `export`.")
    inputs = open_inputs(file, slots or ["text"], export.columns, settings.data)
    added = ["prediction"] * writes + ["prompt"] * bool(export.policy) + [f"p_{label}" for label in export.labels]
    # An earlier prediction in the input is kept, under another name.
    renamed = {column: _free_name(column, [*inputs.columns, *added]) for column in added}

    from promptopt.api import load

    learned = load(source, device=settings.device, url=settings.task_lm.url)
    as_json = inputs.is_json if form is None else form == "jsonl"
    writer = csv.writer(output, lineterminator="\n")
    if not as_json:
        writer.writerow(map(spreadsheet_text, [*(renamed.get(name, name) for name in inputs.columns), *added]))
    while rows := list(islice(inputs.rows, GENERATED_ROWS if export.generation else BATCH_ROWS)):
        for row, found in zip(rows, _answers(learned, export, [row.fields for row in rows]), strict=True):
            if as_json:
                cells = {renamed.get(name, name): cell for name, cell in row.cells.items()}
                cells |= zip(added, found, strict=True)
                print(json.dumps(cells, ensure_ascii=False, default=str), file=output)
                continue
            if late := set(row.cells) - set(inputs.columns):
                raise UserError(f"The column {min(late)!r} first appears far into {file}. Use --format jsonl.")
            line = [*(cell_text(row.cells.get(name)) for name in inputs.columns), *found]
            writer.writerow([spreadsheet_text(cell) if isinstance(cell, str) else cell for cell in line])
        output.flush()
    for warning in inputs.warnings:
        log.warning(warning)


def _answers(learned: Any, export: Export, rows: Sequence[Mapping[str, str]]) -> list[Sequence[str | float]]:
    """For each row, its cells in the added columns."""
    if export.generation is None:
        found = learned.predict_proba(rows)
        return [[max(each, key=each.get), *(round(share, 6) for share in each.values())] for each in found]
    columns = [learned.predict(rows)] if export.kind != "none" else []
    return list(zip(*columns, *([learned.prompts(rows)] if export.policy else []), strict=True))


def _free_name(column: str, taken: list[str]) -> str:
    return _free_name(f"input_{column}", taken) if column in taken else column
