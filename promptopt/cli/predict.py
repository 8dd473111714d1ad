"""Label, rewrite or answer the rows of a file."""

import hashlib
import json
import logging
import time
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from promptopt.cli import add_asking, add_overrides, overrides_of
from promptopt.cli.outputs import OutputFile, Printed, RowFormat, added_columns
from promptopt.config.compose import compose
from promptopt.config.overrides import Overrides, render
from promptopt.data.examples import Example, counted
from promptopt.data.sources import InputRow, Inputs, expand, open_inputs
from promptopt.errors import RunError, UserError
from promptopt.interrupts import holding
from promptopt.progress import LINE_SECONDS, Progress
from promptopt.runs.export import Export
from promptopt.runs.folder import RunFolder
from promptopt.runs.formatting import duration
from promptopt.runs.loading import Asking, read_export
from promptopt.settings import Settings

if TYPE_CHECKING:
    from promptopt.workflows.inference import SavedPredictor

log = logging.getLogger(__name__)

KEYS = ("data.text", "data.header", "data.encoding", "data.separator", "data.quote", "device", "task_lm.url")
WORKER_KEYS = ("workers", "workers.count", "workers.threads", "workers.address")
# Rows are sorted by length, and written, in chunks of up to this many batches. The first has only a few rows.
CHUNK_BATCHES = 8
FIRST_ROWS = 16
# A chunk ends at this many characters, so that long rows do not fill the memory.
CHUNK_CHARACTERS = 4_000_000
# A job with this many seconds to go, and this many rows, is offered a student.
LONG_SECONDS = 1800
LONG_ROWS = 10_000


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="RUN", help="a run's folder or an exported JSON file")
    parser.add_argument("file", metavar="FILE", help="a table or lines of text; - reads standard input")
    add_overrides(parser, "data.text, data.header, data.encoding, data.separator, device, workers or task_lm.url")
    parser.add_argument("--format", choices=["csv", "jsonl"], help="default: jsonl for JSON input, else csv")
    add_asking(parser)
    parser.add_argument("--explain", action="store_true", help="add the three nearest labelled examples")
    parser.add_argument("--output", type=expand, metavar="FILE", help="write here, and go on after a stop")
    parser.add_argument("--student", action="store_true", help="teach a fast classifier to answer the easy rows")


def run(arguments: Namespace) -> int:
    path = arguments.path
    overrides = overrides_of(arguments)
    export, asking = asked_export(arguments)
    settings = settings_for("predict", export, overrides, () if export.endpoint else WORKER_KEYS)
    if not export.slots and not export.policy:
        raise UserError(f"The prompt of {path} takes no input, so there is nothing to predict. Use `export`.")
    read = partial(open_inputs, arguments.file, export.slots or ["text"], export.columns, settings.data)
    can_teach = bool(export.head) and not (export.thresholds or asking.min_confidence is not None or asking.in_scope)
    if arguments.student and not can_teach:
        raise UserError(
            "--student needs a head that gives one label a row, and cannot go with --min-confidence or --in-scope."
        )
    inputs = read()
    is_file = _can_reread(arguments.file)
    is_strict = bool(arguments.output or arguments.student)
    if is_strict and not is_file:
        raise UserError("--output and --student read the input more than once, so save it as a file first.")
    as_json = inputs.is_json if arguments.format is None else arguments.format == "jsonl"
    table = RowFormat(as_json, inputs.columns, added_columns(export, asking, arguments.student))
    digest = hashlib.sha256() if arguments.output else None
    total = _count(map(table.checked, read().rows), is_strict, digest) if is_file else None
    with ExitStack() as stack:
        output = None
        if digest:
            # A job may go on with other workers.
            given = sorted(each for each in overrides.items() if each[0] not in WORKER_KEYS)
            job = {
                "version of promptopt": version("promptopt"),
                "choice of options": _digest(json.dumps([given, as_json, asdict(asking), arguments.student])),
                "classifier": _digest(export.model_dump_json()),
                "input": digest.hexdigest(),
            }
            output = OutputFile(arguments.output, job, table.header, stack)
            if output.rows == total:
                output.finish()
                return 0
        with holding():
            from promptopt.workflows.inference import SavedPredictor
            from promptopt.workflows.student import with_student

        # What the cache holds may change before a job is started again, and would show in the last digits.
        cache = RunFolder(path).manifest().settings.cache if path.is_dir() and not is_strict else None
        saved = SavedPredictor(path, export, settings.device, settings.task_lm.url, cache)
        if arguments.student and total:
            rows = (Example(row.fields, "") for row in read().rows)
            saved = with_student(saved, rows, total, output.cache if output else None)
        stack.enter_context(closing(saved)).use_workers(settings.workers)
        sink = output or Printed(table.header)
        progress = _JobProgress(sink.rows, total, offers_student=can_teach and not arguments.student)
        with closing(progress):
            _label(saved, asking, inputs, table, sink, progress)
        sink.finish()
    return 0


def _label(
    saved: "SavedPredictor",
    asking: Asking,
    inputs: Inputs,
    table: RowFormat,
    output: Printed,
    progress: "_JobProgress",
) -> None:
    # An endpoint gains nothing from the order of the rows, and its replies are paid for.
    largest = saved.batch_rows * (1 if saved.export.endpoint else CHUNK_BATCHES)
    written = Counter[str | None]()
    seen = 0
    try:
        for rows in _chunks(map(table.checked, inputs.rows), largest):
            # A row's last digits depend on its chunk, so a job that goes on cuts the whole file as it did before.
            seen += len(rows)
            if seen > output.rows:
                rows = rows[output.rows - seen :]
                answers = saved.answer([Example(row.fields, "") for row in rows], asking, progress.advance)
                output.add("".join(map(table.line, rows, answers)), len(rows))
                written.update(answer.unanswered for answer in answers)
    except (UserError, RunError) as error:
        if not output.rows:
            raise
        note = f"The output is partial: it has only the first {counted(output.rows, 'row')}."
        raise type(error)(f"{error} {note}") from error
    finally:
        saved.warn(quote=True)
        all_rows = counted(written.total(), "row")
        if asking.min_confidence is not None:
            log.info(f"{written['confidence']:,} of {all_rows} were left unanswered, below {asking.min_confidence:g}.")
        if asking.in_scope:
            log.info(f"{written['scope']:,} of {all_rows} were left unanswered, as unlike every class.")
        for warning in inputs.warnings:
            log.warning(warning)


def asked_export(arguments: Namespace) -> tuple[Export, Asking]:
    """Return the export that `predict` or `serve` was given, and the options, which it is checked to support."""
    export = read_export(arguments.path)
    asking = Asking(arguments.min_confidence, arguments.in_scope, arguments.explain)
    asking.check(arguments.path, export)
    return export, asking


def settings_for(command: str, export: Export, overrides: Overrides, more_keys: tuple[str, ...] = ()) -> Settings:
    if others := [key for key in overrides if key not in KEYS + more_keys]:
        raise UserError(f"{command} does not use {others[0]}. You may set: {', '.join(KEYS + more_keys)}")
    return compose(overrides | ({"task_lm.name": render(export.task_lm)} if "task_lm.url" in overrides else {}))


class _JobProgress(Progress):
    """It shows the rate and, if the number of rows is known, the time left."""

    def __init__(self, done: int, total: int | None, offers_student: bool) -> None:
        # A bar would only flicker for a single chunk.
        super().__init__("Predicting", (total or 0) > FIRST_ROWS, done / (total or 1), quiet_at_first=True)
        self._before = done
        self._done = done
        self._total = total
        self._offers_student = offers_student

    def advance(self, rows: int) -> None:
        if not rows:
            return
        self._done += rows
        now = time.monotonic()
        rate = (self._done - self._before) / max(now - self._started, 1e-3)
        note = f"{counted(self._done, 'row')} done, {rate:,.1f} a second"
        if not self._total:
            if now - self._last_line >= LINE_SECONDS:
                self._last_line = now
                log.info(f"Predicting, {note}")
            return
        self.show(self._done / self._total, note)
        left = self._total - self._done
        # The first seconds go into loading the models, and say little about the rate.
        is_long = now - self._started >= 4 * LINE_SECONDS and left >= LONG_ROWS and left / rate >= LONG_SECONDS
        if self._offers_student and is_long:
            self._offers_student = False
            log.info(f"About {duration(left / rate)} to go. A new job with --student may be much faster.")


def _can_reread(name: str) -> bool:
    is_stream = name == "-" or name.startswith(("/dev/stdin", "/dev/fd/"))
    return not is_stream and (expand(name).is_file() or expand(name).is_dir())


def _count(rows: Iterator[InputRow], is_strict: bool, digest: Any) -> int:
    """Count the rows, and add them to any `digest`. A bad row ends them or, if `is_strict`, is refused at once."""
    count = 0
    with ExitStack() if is_strict else suppress(UserError):
        for row in rows:
            count += 1
            if digest:
                digest.update(json.dumps([row.cells, row.fields], default=str).encode())
    return count


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _chunks(rows: Iterator[InputRow], largest: int) -> Iterator[list[InputRow]]:
    """They start small, so that the first rows come soon. A bad row's error is raised after the rows before it."""
    size = min(FIRST_ROWS, largest)
    chunk = []
    characters = 0
    try:
        for row in rows:
            chunk.append(row)
            characters += sum(len(str(cell)) for cell in row.cells.values())
            if len(chunk) == size or characters > CHUNK_CHARACTERS:
                yield chunk
                chunk = []
                characters = 0
                size = min(4 * size, largest)
    except UserError:
        yield from filter(None, [chunk])
        raise
    yield from filter(None, [chunk])
