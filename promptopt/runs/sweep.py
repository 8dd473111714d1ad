"""A sweep's results, as a table to read and as CSV."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path

from promptopt.runs.formatting import MISSING, aligned, percent, spreadsheet_text, visible
from promptopt.runs.pooling import Outcome, Pool, Spread, pool_outcomes, read_outcome
from promptopt.runs.records import Job, Sweep
from promptopt.runs.storage import read_record

SWEEP_FILE = "sweep.json"
# These follow one column for each key of the setting.
CSV_COLUMNS = (
    "split",
    "runs",
    "failed",
    "unfinished",
    "accuracy_mean",
    "accuracy_sd",
    "macro_f1_mean",
    "macro_f1_sd",
    "empty_accuracy",
    "manual_accuracy",
)


def is_sweep(path: Path) -> bool:
    return (path / SWEEP_FILE).is_file()


def read_sweep(path: Path) -> Sweep:
    return read_record(path / SWEEP_FILE, Sweep)


def read_outcomes(path: Path) -> list[Outcome]:
    return [read_outcome(path, job) for job in read_sweep(path).jobs]


def job_name(job: Job) -> str:
    return f"{visible(job.folder)} {_assignments(job.overrides)}".rstrip()


def setting_name(pool: Pool) -> str:
    return _assignments(pool.setting) or "all jobs"


def mean_and_deviation(spread: Spread) -> str:
    return percent(spread.mean) + ("" if spread.deviation is None else f" ± {percent(spread.deviation)}")


def sweep_table(path: Path) -> str:
    """Several lines, with no newline after the last."""
    outcomes = read_outcomes(path)
    rows = [["setting", "split", "accuracy", "macro-F1", "empty", "manual", "runs", "failed", "unfinished"]]
    rows += [
        [
            setting_name(pool),
            pool.split or MISSING,
            mean_and_deviation(pool.accuracy),
            mean_and_deviation(pool.macro_f1),
            percent(pool.empty),
            percent(pool.manual),
            *map(str, (pool.count, pool.failed, pool.unfinished)),
        ]
        for pool in pool_outcomes(outcomes)
    ]
    legend = "Per cent, mean ± sample deviation. empty and manual are those prompts' mean accuracies."
    failures = [
        f"Job {job_name(outcome.job)} failed: {visible(' '.join(outcome.error.split()))}"
        for outcome in outcomes
        if outcome.error is not None
    ]
    return "\n\n".join(filter(None, [aligned(rows, left=range(4)), legend, "\n".join(failures)]))


def sweep_csv(path: Path) -> str:
    """One row a pool, with scores from 0 to 1."""
    pools = pool_outcomes(read_outcomes(path))
    keys = list(dict.fromkeys(key for pool in pools for key in pool.setting))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*map(_as_text, keys), *CSV_COLUMNS])
    for pool in pools:
        scores = (
            *(pool.accuracy.mean, pool.accuracy.deviation),
            *(pool.macro_f1.mean, pool.macro_f1.deviation),
            *(pool.empty, pool.manual),
        )
        writer.writerow(
            [
                *(_as_text(pool.setting.get(key, "")) for key in keys),
                *(pool.split, pool.count, pool.failed, pool.unfinished),
                *(None if score is None else round(score, 6) for score in scores),
            ]
        )
    return text.getvalue()


def _assignments(overrides: Mapping[str, str]) -> str:
    return visible(" ".join(f"{key}={value}" for key, value in overrides.items()))


def _as_text(cell: str) -> str:
    return spreadsheet_text(visible(cell))
