"""The starting prompt beside the learned one, with the rows whose predictions differ."""

from dataclasses import dataclass

from promptopt.runs.folder import RunFolder
from promptopt.runs.records import Answered, Result

SHOWN_ROWS = 16


@dataclass(frozen=True)
class Changes:
    """What learning changed on the reported split."""

    starting: str
    learned: str
    # Each row under the starting prompt and under the learned one.
    rows: list[tuple[Answered, Answered]]

    @property
    def mended(self) -> list[tuple[Answered, Answered]]:
        return [(before, after) for before, after in self.rows if after.prediction == after.wanted]

    @property
    def broken(self) -> list[tuple[Answered, Answered]]:
        return [(before, after) for before, after in self.rows if before.prediction == before.wanted]

    @property
    def shown(self) -> list[tuple[Answered, Answered]]:
        """As many that became wrong as became right, and then any others."""
        first = self.mended[: SHOWN_ROWS // 2] + self.broken[: SHOWN_ROWS // 2]
        return (first + [pair for pair in self.rows[: 2 * SHOWN_ROWS] if pair not in first])[:SHOWN_ROWS]


def changes(folder: RunFolder, result: Result) -> Changes | None:
    if result.init_prompt is None or not (starting := folder.answers(folder.starting_predictions_file)):
        return None
    pairs = zip(starting, folder.answers(folder.predictions_file), strict=False)
    return Changes(result.init_prompt, result.prompt, [(a, b) for a, b in pairs if a.prediction != b.prediction])
