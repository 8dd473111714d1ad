"""Label, rewrite or answer the rows of a file."""

import json
import logging
import sys
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from promptopt.cli.arguments import add_asking, add_overrides, overrides_of
from promptopt.config.compose import compose
from promptopt.config.overrides import Overrides, render
from promptopt.data.cells import cell_text
from promptopt.data.examples import Example
from promptopt.data.inputs import InputRow, open_inputs
from promptopt.errors import RunError, UserError
from promptopt.interrupts import holding
from promptopt.predictor import Answer
from promptopt.runs.export import Export
from promptopt.runs.folder import RunFolder
from promptopt.runs.formatting import counted, csv_line
from promptopt.runs.loading import Asking, read_export
from promptopt.settings import Settings

log = logging.getLogger(__name__)

KEYS = ("data.text", "data.header", "data.encoding", "data.separator", "data.quote", "device", "task_lm.url")
# A batch ends at this many characters, so that long rows do not fill the memory.
BATCH_CHARACTERS = 4_000_000
NEAREST = [f"nearest_{rank}{part}" for rank in (1, 2, 3) for part in ("", "_label")]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="RUN", help="a run's folder or an exported JSON file")
    parser.add_argument("file", metavar="FILE", help="a table or lines of text; - reads standard input")
    add_overrides(parser, "data.text, data.header, data.encoding, data.separator, device or task_lm.url")
    parser.add_argument("--format", choices=["csv", "jsonl"], help="default: jsonl for JSON input, else csv")
    add_asking(parser)
    parser.add_argument("--explain", action="store_true", help="add the three nearest labelled examples")


def run(arguments: Namespace) -> int:
    path = arguments.path
    overrides = overrides_of(arguments)
    export = read_export(path)
    asking = Asking(arguments.min_confidence, arguments.in_scope, arguments.explain)
    asking.check(path, export)
    settings = settings_for("predict", export, overrides)
    if not export.slots and not export.policy:
        raise UserError(f"The prompt of {path} takes no input, so there is nothing to predict. Use `export`.")
    inputs = open_inputs(arguments.file, export.slots or ["text"], export.columns, settings.data)
    with holding():
        from promptopt.workflows.inference import SavedPredictor

    cache = RunFolder(path).manifest().settings.cache if path.is_dir() else None
    saved = SavedPredictor(path, export, settings.device, settings.task_lm.url, cache)
    as_json = inputs.is_json if arguments.format is None else arguments.format == "jsonl"
    table = _Table(as_json, inputs.columns, _added(export, asking))
    written = Counter[str | None]()
    try:
        for rows in _batches(inputs.rows, saved.predictor.batch_rows):
            for row, answer in zip(rows, saved.answer([Example(row.fields, "") for row in rows], asking), strict=True):
                table.write(row.cells, _cells(answer))
                written[answer.unanswered] += 1
            sys.stdout.flush()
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
    return 0


def settings_for(command: str, export: Export, overrides: Overrides) -> Settings:
    if others := [key for key in overrides if key not in KEYS]:
        raise UserError(f"{command} does not use {others[0]}. You may set: {', '.join(KEYS)}")
    return compose(overrides | ({"task_lm.name": render(export.task_lm)} if "task_lm.url" in overrides else {}))


def _added(export: Export, asking: Asking) -> list[str]:
    wanted = {"prediction": export.predicts, "prompt": export.policy} | {f"p_{label}": True for label in export.labels}
    wanted |= dict.fromkeys(NEAREST, asking.explain) | {"cut": True}
    return [name for name, is_wanted in wanted.items() if is_wanted]


def _cells(answer: Answer) -> dict[str, Any]:
    nearest = dict.fromkeys(NEAREST, "") | dict(zip(NEAREST, chain(*answer.nearest), strict=False))
    was_judged = answer.unanswered in (None, "confidence", "scope")
    probabilities = {f"p_{label}": round(p, 6) if was_judged else None for label, p in answer.probabilities.items()}
    return {"prediction": answer.prediction, "prompt": answer.prompt, "cut": answer.cut, **probabilities, **nearest}


class _Table:
    """It prints the input's rows with the added columns, as CSV or JSON Lines."""

    def __init__(self, as_json: bool, columns: Sequence[str], added: Sequence[str]) -> None:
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
            print(json.dumps(kept | added, ensure_ascii=False, default=str))
        elif late := set(cells) - set(self._columns):
            raise UserError(f"The column {min(late)!r} first appears far into the file. Use --format jsonl.")
        else:
            added["cut"] = json.dumps(added["cut"])
            self._line([*(cell_text(cells.get(name)) for name in self._columns), *added.values()])

    def _line(self, cells: Sequence[Any]) -> None:
        cells = ["; ".join(cell) if isinstance(cell, list) else cell for cell in cells]
        sys.stdout.write(csv_line(cells))


def _batches(rows: Iterator[InputRow], size: int) -> Iterator[list[InputRow]]:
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
