"""The pool's pseudo-labels, which are the probabilities that a classifier gave to unlabelled rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy import special

from promptopt.data.examples import Example, listed
from promptopt.data.labels import label_key
from promptopt.errors import UserError
from promptopt.runs.records import StoredPool
from promptopt.runs.storage import read_record, write_atomically
from promptopt.settings import TaskSettings

# The chance of finding uneven class priors where the labels are equally common.
FALSE_ALARM = 0.001


@dataclass(frozen=True, eq=False)
class PseudoLabels:
    """Every pseudo-label in a run comes from one of these."""

    rows: Sequence[Example]
    labels: Sequence[str]
    probabilities: np.ndarray  # [rows, labels]
    source: str = ""
    from_teacher: bool = False

    def surer_places(self, fraction: float) -> list[int]:
        """Of the rows that each label is guessed for, this fraction with the highest probability."""
        ranked = np.argsort(-self.probabilities.max(1), kind="stable")
        guesses = self.probabilities.argmax(1)
        groups = (ranked[guesses[ranked] == label] for label in range(len(self.labels)))
        return sorted(int(row) for group in groups for row in group[: int(fraction * len(group))])

    def surer(self, fraction: float) -> list[Example]:
        """Those rows, under their pseudo-labels."""
        guesses = self.probabilities.argmax(1)
        return [replace(self.rows[row], label=self.labels[guesses[row]]) for row in self.surer_places(fraction)]

    def stand_ins(self, missing: Sequence[str], fewest: int, most: int) -> list[Example]:
        """For each label without examples, the rows that are most like it, under that label."""
        found: dict[int, str] = {}
        guesses = self.probabilities.argmax(1)
        rankings = {
            x: np.argsort(-self.probabilities[:, self.labels.index(x)], kind="stable").tolist() for x in missing
        }
        for label, ranked in rankings.items():
            found |= dict.fromkeys([row for row in ranked if row not in found][:fewest], label)
        for label, ranked in rankings.items():
            own = [row for row in ranked if self.labels[guesses[row]] == label]
            found = dict.fromkeys(own[: min(len(own) // 2, most)], label) | found
        return [replace(self.rows[row], label=label) for row, label in found.items()]

    def save(self, file: Path) -> None:
        stored = StoredPool(
            source=self.source,
            from_teacher=self.from_teacher,
            labels=list(self.labels),
            rows=[dict(row.fields) for row in self.rows],
            probabilities=self.probabilities.tolist(),
        )
        write_atomically(file, stored.model_dump_json())

    @staticmethod
    def load(file: Path) -> "PseudoLabels":
        stored = read_record(file, StoredPool)
        rows = [Example(fields, "") for fields in stored.rows]
        return PseudoLabels(rows, stored.labels, np.array(stored.probabilities), stored.source, stored.from_teacher)


def stated_priors(task: TaskSettings, labels: Sequence[str]) -> np.ndarray | None:
    if isinstance(given := task.shares, str):
        return None
    if isinstance(given, dict):
        by_key = {label_key(label): fraction for label, fraction in given.items()}
        given = [by_key[key] for key in map(label_key, labels) if key in by_key] if len(given) == len(labels) else []
    if len(given) != len(labels):
        raise UserError(f"task.shares needs one number for each of the labels {listed(labels, 20)}.")
    return np.array(given) / sum(given)


def priors_in_use(pool: PseudoLabels | None, task: TaskSettings, labels: Sequence[str]) -> dict[str, float] | None:
    """Return the class priors for calibration: the user's, or the pool's if those are clearly uneven."""
    if (stated := stated_priors(task, labels)) is not None:
        return dict(zip(labels, stated.tolist(), strict=True))
    if pool is None or task.shares == "labelled":
        return None
    counts = pool.probabilities.sum(0) + 1
    chi_square = len(counts) * counts.var() / counts.mean()
    if special.chdtrc(len(counts) - 1, chi_square) >= FALSE_ALARM:
        return None
    return dict(zip(pool.labels, (counts / counts.sum()).tolist(), strict=True))
