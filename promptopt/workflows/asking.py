"""What may be asked of a saved run beside its predictions, and whether it can give that."""

from dataclasses import dataclass
from pathlib import Path

from promptopt.errors import UserError
from promptopt.runs.export import Export
from promptopt.runs.folder import RunFolder
from promptopt.workflows.exports import scope_of


@dataclass(frozen=True)
class Asking:
    """The options that the command line, Python and the server share."""

    min_confidence: float | None = None
    in_scope: bool = False
    explain: bool = False

    def check(self, path: Path, export: Export) -> None:
        has_one_label = export.labels and not export.thresholds
        if self.min_confidence is not None and not (has_one_label and 0 <= self.min_confidence <= 1):
            raise UserError(
                "--min-confidence is for one label a row, and takes a probability from 0 to 1, such as 0.8."
            )
        if self.min_confidence is not None and not (export.head and export.head.labelled_rows > 0):
            raise UserError(
                f"--min-confidence needs calibrated probabilities, and those of {path} are not. Only a head that was "
                "fitted on labelled rows has them. Train on labelled rows with task.verbalizer=fitted, or add some "
                "to a run that has a head with `promptopt update`."
            )
        if self.in_scope and not scope_of(path, export):
            raise UserError(
                "--in-scope needs the folder of a run whose head was fitted on 8 labelled rows or more, or a file from "
                "`promptopt export RUN --format json --in-scope`. `promptopt update` gives an older run that check."
            )
        if self.explain and not (export.labels and path.is_dir() and RunFolder(path).manifest().data_rows["train"]):
            raise UserError("--explain shows labelled examples, so it needs the folder of a run that had some.")
