"""`promptopt suggest`: the rows whose labels would help a run most."""

import csv
import logging
import warnings
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TextIO

import numpy as np
from sklearn.cluster import KMeans

from promptopt.config.overrides import Overrides
from promptopt.data.examples import Example
from promptopt.data.inputs import open_inputs
from promptopt.data.limits import check_rows
from promptopt.data.splitting import text_key
from promptopt.errors import UserError
from promptopt.predictor import Predictor
from promptopt.progress import RowProgress
from promptopt.prompts.template import Template
from promptopt.runs.folder import RunFolder
from promptopt.runs.formatting import counted, spreadsheet_text
from promptopt.search.sampling import capped
from promptopt.workflows.exports import read_export
from promptopt.workflows.loading import SavedPredictor
from promptopt.workflows.neighbours import points
from promptopt.workflows.predicting import settings_for
from promptopt.workflows.splits import stored_splits

log = logging.getLogger(__name__)

# The rows are picked from a sample of at most this many.
MOST_ROWS = 5000


def suggest(path: Path, file: str, count: int, overrides: Overrides, output: TextIO) -> None:
    folder = RunFolder(path)
    manifest, export = folder.manifest(), read_export(path)
    if not export.labels:
        raise UserError(f"suggest is for classification, and {path} is a run of task={manifest.settings.task.name}.")
    if count > MOST_ROWS:
        raise UserError(f"--count is {count:,}, and the limit is {MOST_ROWS:,}.")
    settings, splits = settings_for("suggest", export, overrides), stored_splits(folder)
    inputs = open_inputs(file, Template.unchecked(export.source_template).slots, export.columns, settings.data)
    done, rows = set(map(_key, [*splits.train, *splits.dev, *splits.test])), dict[tuple[str, ...], Example]()
    for number, row in enumerate(inputs.rows, 1):
        check_rows(file, number)
        if any(key := _key(example := Example(row.fields, ""))) and key not in done:
            rows.setdefault(key, example)
    if count > len(rows):
        raise UserError(
            f"--count is {count:,}, but {file} has only {counted(len(rows), 'different text')} that the run has no "
            "label for. Lower it, or name a larger file."
        )
    if len(rows) > MOST_ROWS:
        log.info(f"Picking from a sample of {MOST_ROWS:,} of the {len(rows):,} texts.")
    saved = SavedPredictor(path, export, settings.device, settings.task_lm.url, manifest.settings.cache)
    picked = _most_helpful(saved.predictor, capped(list(rows.values()), MOST_ROWS, len(done)), export.labels, count)
    saved.warn()
    # With the names and the settings of the run's own file, so that data.train can take both.
    header = [*(export.columns.get(slot, slot) for slot in picked[0].fields), manifest.label_column or "label"]
    data = manifest.settings.data
    lines = [header] * (data.header is not False) + [[*row.fields.values(), ""] for row in picked]
    separator = {"tab": "\t", "\\t": "\t"}.get(data.separator or ",", data.separator or ",")
    writer = csv.writer(output, lineterminator="\n", delimiter=separator if len(separator) == 1 else ",")
    writer.writerows([map(spreadsheet_text, line) for line in lines])
    log.info(f"Fill in the column {header[-1]!r}, and add the file to data.train.")


def _most_helpful(predictor: Predictor, rows: Sequence[Example], labels: Sequence[str], count: int) -> list[Example]:
    """The rows are clustered, and each cluster gives the row that the predictor is least sure of."""
    shares, views = [], []
    with closing(RowProgress("Reading rows", True, len(rows))) as progress:
        for start in range(0, len(rows), predictor.batch_rows):
            batch = rows[start : start + predictor.batch_rows]
            shares += [[found[f"p_{label}"] for label in labels] for found in predictor.predict(batch)]
            views.append(predictor.vectors(batch))
            progress.advance(len(batch))
    whole = [np.concatenate(each) for each in zip(*views, strict=True)]
    with warnings.catch_warnings(action="ignore"):  # texts with equal vectors leave clusters empty
        clusters = KMeans(count, n_init=1, random_state=0).fit_predict(points(whole, whole))
    unsure = np.argsort(predictor.margin(np.array(shares)), kind="stable")
    firsts = unsure[np.sort(np.unique(clusters[unsure], return_index=True)[1])]
    return [rows[index] for index in list(dict.fromkeys([*firsts, *unsure]))[:count]]


def _key(row: Example) -> tuple[str, ...]:
    """A text that came back from a spreadsheet may still have the apostrophe that kept it from being a formula."""
    return text_key(replace(row, fields={slot: spreadsheet_text(text) for slot, text in row.fields.items()}))
