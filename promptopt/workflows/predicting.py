"""`promptopt predict`: rows in, the same rows out with a prediction."""

import json
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from promptopt.config.compose import compose
from promptopt.config.overrides import Overrides, render
from promptopt.data.cells import cell_text
from promptopt.data.examples import Example
from promptopt.data.inputs import open_inputs
from promptopt.errors import RunError, UserError
from promptopt.interrupts import holding
from promptopt.prompts.prompt import Template
from promptopt.runs.csv_lines import csv_line
from promptopt.runs.export import Export
from promptopt.runs.folder import RunFolder
from promptopt.runs.formatting import counted
from promptopt.settings import Settings
from promptopt.workflows.asking import Asking
from promptopt.workflows.exports import read_export

if TYPE_CHECKING:
    from promptopt.predictor import Answer

log = logging.getLogger(__name__)

KEYS = ("data.text", "data.header", "data.encoding", "data.separator", "data.quote", "device", "task_lm.url")
# A batch ends at this many characters, so that long rows do not fill the memory.
BATCH_CHARACTERS = 4_000_000
NEAREST = [f"nearest_{rank}{part}" for rank in (1, 2, 3) for part in ("", "_label")]


def settings_for(command: str, export: Export, overrides: Overrides) -> Settings:
    if others := [key for key in overrides if key not in KEYS]:
        raise UserError(f"{command} does not use {others[0]}. You may set: {', '.join(KEYS)}")
    return compose(overrides | ({"task_lm.name": render(export.task_lm)} if "task_lm.url" in overrides else {}))


def predict(source: Path, file: str, overrides: Overrides, asking: Asking, form: str | None, output: TextIO) -> None:
    export = read_export(source)
    asking.check(source, export)
    settings, slots = settings_for("predict", export, overrides), Template.unchecked(export.source_template).slots
    if not slots and not export.policy:
        raise UserError(f"The prompt of {source} takes no input, so there is nothing to predict. Use `export`.")
    inputs = open_inputs(file, slots or ["text"], export.columns, settings.data)
    with holding():
        from promptopt.workflows.inference import Cache, SavedPredictor

    cache = Cache(RunFolder(source).manifest().settings.cache, writes=False) if source.is_dir() else None
    saved = SavedPredictor(source, export, settings.device, settings.task_lm.url, cache)
    table = _Output(output, inputs.is_json if form is None else form == "jsonl", inputs.columns, _added(export, asking))
    written = Counter[str | None]()
    try:
        for rows in _batches(inputs.rows, saved.predictor.batch_rows):
            for row, answer in zip(rows, saved.answer([Example(row.fields, "") for row in rows], asking), strict=True):
                table.write(row.cells, _cells(answer))
                written[answer.unanswered] += 1
            output.flush()
    except (UserError, RunError) as error:
        if not written:
            raise
        partial = f"The output is partial: it has only the first {counted(written.total(), 'row')}."
        raise type(error)(f"{error} {partial}") from error
    finally:
        saved.warn(quote=True)
        all_rows = counted(written.total(), "row")
        if asking.min_confidence is not None:
            log.info(f"{written['confidence']:,} of {all_rows} were left unanswered, below {asking.min_confidence:g}.")
        if asking.in_scope:
            log.info(f"{written['scope']:,} of {all_rows} were left unanswered, as unlike every class.")
        for warning in inputs.warnings:
            log.warning(warning)


def _added(export: Export, asking: Asking) -> list[str]:
    wanted = {"prediction": export.predicts, "prompt": export.policy} | {f"p_{label}": True for label in export.labels}
    wanted |= dict.fromkeys(NEAREST, asking.explain) | {"cut": True}
    return [name for name, is_wanted in wanted.items() if is_wanted]


def _cells(answer: "Answer") -> dict[str, Any]:
    nearest = dict.fromkeys(NEAREST, "") | dict(zip(NEAREST, chain(*answer.nearest), strict=False))
    was_judged = answer.unanswered in (None, "confidence", "scope")
    probabilities = {f"p_{label}": round(p, 6) if was_judged else None for label, p in answer.probabilities.items()}
    return {"prediction": answer.prediction, "prompt": answer.prompt, "cut": answer.cut, **probabilities, **nearest}


class _Output:
    """The input's rows with the added columns, as CSV or JSON Lines."""

    def __init__(self, output: TextIO, as_json: bool, columns: Sequence[str], added: Sequence[str]) -> None:
        self._output = output
        self._as_json = as_json
        self._columns = columns
        self._added = added
        # An earlier prediction in the input is kept, under another name.
        self._renamed = {column: _free_name(column, [*columns, *added]) for column in added}
        if not as_json:
            self._line([*(self._renamed.get(name, name) for name in columns), *added])

    def write(self, cells: Mapping[str, Any], found: Mapping[str, Any]) -> None:
        added = {name: found[name] for name in self._added}
        if self._as_json:
            kept = {self._renamed.get(name, name): cell for name, cell in cells.items()}
            print(json.dumps(kept | added, ensure_ascii=False, default=str), file=self._output)
        elif late := set(cells) - set(self._columns):
            raise UserError(f"The column {min(late)!r} first appears far into the file. Use --format jsonl.")
        else:
            added["cut"] = json.dumps(added["cut"])
            self._line([*(cell_text(cells.get(name)) for name in self._columns), *added.values()])

    def _line(self, cells: Sequence[Any]) -> None:
        cells = ["; ".join(cell) if isinstance(cell, list) else cell for cell in cells]
        self._output.write(csv_line(cells))


def _batches(rows: Iterator[Any], size: int) -> Iterator[list[Any]]:
    """A bad row's error is raised only after the rows before it have been given out."""
    batch = []
    characters = 0
    try:
        for row in rows:
            batch.append(row)
            characters += sum(map(len, row.fields.values()))
            if len(batch) == size or characters > BATCH_CHARACTERS:
                yield batch
                batch = []
                characters = 0
    except UserError:
        yield from filter(None, [batch])
        raise
    yield from filter(None, [batch])


def _free_name(column: str, taken: list[str]) -> str:
    return _free_name(f"input_{column}", taken) if column in taken else column
