"""`promptopt predict`: rows in, the same rows out with a label and probabilities."""

import csv
import json
import logging
from itertools import islice
from pathlib import Path
from typing import TextIO

from promptopt.app.config import compose
from promptopt.app.exports import read_export
from promptopt.app.overrides import Overrides
from promptopt.data.cells import cell_text
from promptopt.data.inputs import open_inputs
from promptopt.data.template import Template
from promptopt.errors import UserError
from promptopt.runs.formatting import spreadsheet_text

log = logging.getLogger(__name__)

KEYS = ("data.text", "data.header", "data.encoding", "device")
BATCH_ROWS = 256


def predict(source: Path, file: str, overrides: Overrides, form: str | None, output: TextIO) -> None:
    if others := [key for key in overrides if key not in KEYS]:
        raise UserError(f"predict does not use {others[0]}. You may set: {', '.join(KEYS)}")
    settings, export = compose(overrides), read_export(source)
    inputs = open_inputs(file, Template.parse(export.source_template).slots, export.columns, settings.data)
    added = ["prediction", *(f"p_{label}" for label in export.labels)]
    # An earlier prediction in the input is kept, under another name.
    renamed = {column: _free_name(column, [*inputs.columns, *added]) for column in added}

    from promptopt.app.api import Classifier

    classifier = Classifier(source, device=settings.device)
    as_json = inputs.is_json if form is None else form == "jsonl"
    writer = csv.writer(output, lineterminator="\n")
    if not as_json:
        writer.writerow(map(spreadsheet_text, [*(renamed.get(name, name) for name in inputs.columns), *added]))
    while rows := list(islice(inputs.rows, BATCH_ROWS)):
        for row, found in zip(rows, classifier.predict_proba([row.fields for row in rows]), strict=True):
            label, shares = max(found, key=found.__getitem__), [round(share, 6) for share in found.values()]
            if as_json:
                cells = {renamed.get(name, name): cell for name, cell in row.cells.items()}
                cells |= zip(added, [label, *shares], strict=True)
                print(json.dumps(cells, ensure_ascii=False, default=str), file=output)
                continue
            if late := set(row.cells) - set(inputs.columns):
                raise UserError(f"The column {min(late)!r} first appears far into {file}. Use --format jsonl.")
            texts = [*(cell_text(row.cells.get(name)) for name in inputs.columns), label]
            writer.writerow([*map(spreadsheet_text, texts), *shares])
        output.flush()
    for warning in inputs.warnings:
        log.warning(warning)


def _free_name(column: str, taken: list[str]) -> str:
    return _free_name(f"input_{column}", taken) if column in taken else column
