"""What an updated run takes from its parent, and how the two compare."""

from dataclasses import replace

from promptopt.data.examples import Splits
from promptopt.data.sameness import text_key
from promptopt.runs.folder import RunFolder
from promptopt.runs.formatting import counted, percent
from promptopt.runs.records import Result
from promptopt.runs.storage import to_json, write_atomically
from promptopt.search.context import Context
from promptopt.search.pool import Pool


def inherit(folder: RunFolder, parent: RunFolder, splits: Splits) -> None:
    """Copies the parent's predictions, its export, and its teacher's labels for the rows that are still unlabelled."""
    if parent.predictions_file.is_file():
        write_atomically(folder.parent_predictions_file, parent.predictions_file.read_bytes())
    # The parent's readers, label words and pool know nothing of a new class.
    if list(splits.labels) != parent.manifest().labels:
        return
    write_atomically(folder.parent_export_file, to_json(parent.export()))
    if parent.pool_file.is_file() and (pool := Pool.load(parent.pool_file)).from_teacher:
        unlabelled = set(map(text_key, splits.unlabelled))
        if kept := [index for index, row in enumerate(pool.rows) if text_key(row) in unlabelled]:
            rest = replace(pool, rows=[pool.rows[index] for index in kept], probabilities=pool.probabilities[kept])
            rest.save(folder.pool_file)


def what_changed(context: Context, folder: RunFolder, result: Result) -> Result:
    """The result with a note on the rows that both runs report. Both are judged by the labels as they are now."""
    before = {tuple(row.fields.values()): row.prediction for row in folder.answers(folder.parent_predictions_file)}
    rows = [row for row in folder.answers(folder.predictions_file) if tuple(row.fields.values()) in before]
    if not rows:
        return result
    pairs = [(before[tuple(row.fields.values())], row.prediction, row.wanted) for row in rows]
    was, now = (sum(pair[which] == pair[2] for pair in pairs) for which in (0, 1))
    mended = sum(old != new == wanted for old, new, wanted in pairs)
    broken = mended - now + was
    note = (
        f"Of {counted(len(rows), f'{result.reported_split} row')}, the update changed the prediction of "
        f"{sum(old != new for old, new, _ in pairs):,}: {mended:,} became right, and {broken:,} became wrong. "
        f"The share that is right went from {percent(was / len(rows))}% to {percent(now / len(rows))}%."
    )
    return result.model_copy(update={"notes": [*result.notes, note]})
