"""What an updated run takes from its parent, and how the two compare."""

from dataclasses import replace

from promptopt.data.examples import Splits
from promptopt.data.sameness import text_key
from promptopt.report.predictions import Changes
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
    write_atomically(folder.parent_export_file, to_json(parent.export().with_scope(None)))
    if parent.pool_file.is_file() and (pool := Pool.load(parent.pool_file)).from_teacher:
        unlabelled = set(map(text_key, splits.unlabelled))
        if kept := [index for index, row in enumerate(pool.rows) if text_key(row) in unlabelled]:
            rest = replace(pool, rows=[pool.rows[index] for index in kept], probabilities=pool.probabilities[kept])
            rest.save(folder.pool_file)


def what_changed(context: Context, folder: RunFolder, result: Result) -> Result:
    """The result with a note on the rows that both runs report. Both are judged by the labels as they are now."""
    changes = Changes.between(folder.answers(folder.parent_predictions_file), folder.answers(folder.predictions_file))
    count = len(changes.pairs)
    if not count:
        return result
    now = sum(after.prediction == after.wanted for _, after in changes.pairs)
    was = now - len(changes.mended) + len(changes.broken)
    note = (
        f"Of {counted(count, f'{result.reported_split} row')}, the update changed the prediction of "
        f"{len(changes.changed):,}: {len(changes.mended):,} became right, and {len(changes.broken):,} became wrong. "
        f"The share that is right went from {percent(was / count)}% to {percent(now / count)}%."
    )
    return result.model_copy(update={"notes": [*result.notes, note]})
