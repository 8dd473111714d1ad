"""`promptopt suggest`: the rows whose labels would help a run most."""

import logging
import warnings
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TextIO

import numpy as np
from sklearn.cluster import KMeans

from promptopt.config.overrides import Overrides
from promptopt.data.cells import cell_text
from promptopt.data.examples import Example
from promptopt.data.inputs import InputRow, open_inputs
from promptopt.data.sameness import text_key
from promptopt.data.table import check_rows
from promptopt.errors import UserError
from promptopt.heads.readers import unit_rows
from promptopt.progress import RowProgress
from promptopt.prompts.prompt import Template
from promptopt.runs.csv_lines import csv_line
from promptopt.runs.folder import RunFolder
from promptopt.runs.formatting import counted
from promptopt.search.sampling import seeded
from promptopt.workflows.exports import read_export
from promptopt.workflows.inference import Cache, SavedPredictor
from promptopt.workflows.predicting import settings_for
from promptopt.workflows.stored_rows import stored_splits

log = logging.getLogger(__name__)

# The rows are picked from a sample of at most this many, or of the second number for a head with slow readers.
MOST_ROWS, FEWER_ROWS = 5000, 1000


def suggest(path: Path, file: str, count: int, overrides: Overrides, output: TextIO) -> None:
    folder = RunFolder(path)
    manifest, export = folder.manifest(), read_export(path)
    if not export.labels:
        raise UserError(f"suggest is for classification, and {path} is a run of task={manifest.settings.task.name}.")
    if count > MOST_ROWS:
        raise UserError(f"--count is {count:,}, and the limit is {MOST_ROWS:,}.")
    settings, splits = settings_for("suggest", export, overrides), stored_splits(folder)
    inputs = open_inputs(file, Template.unchecked(export.source_template).slots, export.columns, settings.data)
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
    most = max(2 * count, FEWER_ROWS) if export.head and len(export.head.readers) > 2 else MOST_ROWS
    if len(rows) > most:
        log.info(f"Picking from a sample of {most:,} of the {len(rows):,} texts.")
    # The rows that the run has read come first, since the store has all that the models make of them.
    pool = dict.fromkeys(text_key(row) for row in splits.unlabelled)
    read = [key for key in pool if key in rows][:most]
    others = list(rows.keys() - read) if len(rows) > most else []
    keys = [*read, *seeded(len(done), "suggest").sample(sorted(others), most - len(read))] if others else rows
    candidates = [rows[key] for key in keys]
    saved = SavedPredictor(path, export, settings.device, settings.task_lm.url, Cache(manifest.settings.cache, True))
    places = _most_helpful(saved, [Example(row.fields, "") for row in candidates], count)
    saved.warn(quote=True)
    # With the names and the settings of the run's own file, so that data.train can take both.
    data, label = manifest.settings.data, manifest.label_column or "label"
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
    log.info(f"Fill in the column {label!r}{no_label}, and then run: promptopt update {path} FILE")


def _most_helpful(saved: SavedPredictor, rows: Sequence[Example], count: int) -> list[int]:
    """The rows are clustered, and each cluster gives the row that the predictor is least sure of."""
    predictor = saved.predictor
    probabilities = []
    parts = []
    with closing(RowProgress("Reading rows", True, len(rows))) as progress:
        for start in range(0, len(rows), predictor.batch_rows):
            batch = rows[start : start + predictor.batch_rows]
            probabilities += [list(answer.probabilities.values()) for answer in saved.answer(batch)]
            parts.append(predictor.vectors(batch))
            progress.advance(len(batch))
    vectors = np.concatenate(parts)
    with warnings.catch_warnings(action="ignore"):  # texts with equal vectors leave clusters empty
        clusters = KMeans(count, n_init=1, random_state=0).fit_predict(unit_rows(vectors - vectors.mean(0)))
    unsure = np.argsort(predictor.margin(np.array(probabilities)), kind="stable")
    firsts = unsure[np.sort(np.unique(clusters[unsure], return_index=True)[1])]
    return list(dict.fromkeys([*firsts, *unsure]))[:count]
