"""The file that `update` is given, which may be laid out unlike the run's own and be only partly labelled."""

import re
import shlex
from dataclasses import dataclass, replace
from difflib import get_close_matches

from promptopt.config.overrides import DATA_SOURCES, Overrides, render
from promptopt.data.columns import find_column, guess_labels, label_column, slot_columns
from promptopt.data.labels import label_key
from promptopt.data.loading import Loaded
from promptopt.data.nested import merge_flags
from promptopt.data.remarks import Remarks, counted, listed, quoted
from promptopt.data.sources import read_source
from promptopt.data.table import Table, read_options
from promptopt.errors import UserError
from promptopt.runs.records import Manifest
from promptopt.settings import DataSettings, Settings, TaskSettings
from promptopt.tasks import task_of

# These settings describe one file. They have the values that leave everything to be detected.
DETECTED = {"text": None, "label": None, "header": None, "encoding": None, "separator": None, "quote": "double"}
MOST_ADVISED = 20


class _OnlyPredictions(UserError):
    """The file is the output of `predict`, and any other way to read it would only hide that."""


@dataclass(frozen=True)
class _Attempt:
    """One way to read the file, and the columns that it finds."""

    data: DataSettings
    table: Table
    label_column: str
    remarks: Remarks

    def names(self) -> list[str]:
        """Returns what seem to be its labels, roughly enough to compare attempts and to word advice."""
        cells = self.table.cells(self.label_column)
        return [name for cell in cells for part in re.split("[;|]", cell) if (name := part.strip(" []\"'"))]


def read_update_file(file: str, settings: Settings, manifest: Manifest, overrides: Overrides) -> Loaded:
    """Reads it as a test file, since it need not have every label. Of several ways, the one with most labels wins."""
    labels = settings.task.labels or manifest.labels
    task = settings.task.model_copy(update={"labels": labels, "hub": None})
    attempts: list[_Attempt] = []
    errors: list[UserError] = []
    for data in _ways_to_read(file, settings.data, overrides):
        try:
            attempts.append(_attempt(data, task, manifest, "data.label" in overrides))
        except _OnlyPredictions:
            raise
        except UserError as error:
            errors.append(error)
    if not attempts:
        raise errors[0]
    known = {label_key(label): label for label in labels}
    best = max(attempts, key=lambda attempt: sum(label_key(name) in known for name in attempt.names()))
    table = _labelled_part(best) if task.kind == "multilabel" else best.table
    try:
        loaded = task_of(task.kind).read(best.data, task, {"test": table}, True)
    except UserError as error:
        strange = [name for name in dict.fromkeys(best.names()) if label_key(name) not in known]
        raise UserError(f"{error} {_advice(strange, known)}".strip()) from error
    warnings = [each for each in loaded.warnings if "duplicate row" not in each]
    return replace(loaded, notes=best.remarks.notes + loaded.notes, warnings=best.remarks.warnings + warnings)


def _ways_to_read(file: str, data: DataSettings, overrides: Overrides) -> list[DataSettings]:
    """The run's layout was set for another file, so it comes second. Its encoding gives way to UTF-8 by itself."""
    sources = dict.fromkeys([*(key.removeprefix("data.") for key in DATA_SOURCES), "unlabelled", "shots"])
    own = data.model_copy(update=sources | {"test": file})
    detected = own.model_copy(update={key: value for key, value in DETECTED.items() if f"data.{key}" not in overrides})
    ways = [detected.model_copy(update={"encoding": data.encoding}), own, detected]
    return [way for index, way in enumerate(ways) if way not in ways[:index]]


def _attempt(data: DataSettings, task: TaskSettings, manifest: Manifest, is_label_asked_for: bool) -> _Attempt:
    slots = task_of(task.kind).slots(task)
    options = read_options(data, [*slots, *manifest.columns.values(), manifest.label_column])
    tables = read_source(data, task, options, None)[0]
    if not tables["test"].rows:
        raise UserError(f"{tables['test'].source} is empty. It needs rows with a text and a label.")
    table = (tables if data.label else merge_flags(tables, options.remarks))["test"]
    columns = slot_columns(table, slots, data, manifest.columns)
    if not is_label_asked_for and _has_only_predictions(table, manifest):
        raise _OnlyPredictions(
            f"{table.source} has the model's own predictions, and no column of your labels. Add a column named "
            "'label', or set data.label to the column that you have checked."
        )
    label = label_column(table, data, columns.values(), manifest.label_column)
    found = data.model_copy(update={"text": columns.get("text"), "label": label})
    return _Attempt(found, table, label, options.remarks)


def _has_only_predictions(table: Table, manifest: Manifest) -> bool:
    """A run's own labels may be in a column named `prediction`, but not beside the probabilities of `predict`."""
    if "prediction" not in table.columns:
        return False
    if manifest.label_column == "prediction":
        return any(f"p_{label}" in table.columns for label in manifest.labels)
    return not (find_column(table, manifest.label_column) or guess_labels(table, table.columns))


def _labelled_part(attempt: _Attempt) -> Table:
    """With several labels a row, an empty cell could mean none of them. In this file, it means that nobody looked."""
    table = attempt.table
    kept = [index for index, cell in enumerate(table.cells(attempt.label_column)) if cell.strip()]
    how = "Write [] for a row to which no label applies."
    if not kept:
        raise UserError(f"{table.source} has no labels in {attempt.label_column!r}. Fill them in. {how}")
    if skipped := len(table.rows) - len(kept):
        attempt.remarks.warnings.append(f"{table.source}: left out {counted(skipped, 'row')} with no label. {how}")
    return replace(table, rows=[table.rows[index] for index in kept], numbers=[table.numbers[index] for index in kept])


def _advice(strange: list[str], known: dict[str, str]) -> str:
    """A name that is close to a label is more likely a slip than a new class."""
    for name in strange:
        if close := get_close_matches(label_key(name), known, 1, 0.8):
            return f"Is {quoted(name)} a slip for {quoted(known[close[0]])}?"
    if not strange:
        return ""
    names = [name if name.isidentifier() else render(name) for name in strange[:MOST_ADVISED]]
    setting = shlex.quote(f"task.labels=[{','.join(names)}]")
    return f"To add {listed(strange)} to the run's classes, repeat the command with {setting}"
