"""The runs of promptopt that the suite compares. Each gets the same labelled rows, and is scored on the same rows."""

import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from promptopt import optimize
from promptopt.config.overrides import from_mapping
from promptopt.report.predictions import find_confidence
from promptopt.runs.folder import RunFolder

# What a person might write after a look at each task. The product never sees these.
MANUAL = {
    "sst-2": "It was",
    "sst-5": "It was",
    "subj": "This is",
    "trec": "The answer is a",
    "agnews": "This is about",
    "emotion": "I feel",
    "banking77": "This is about",
    "fomc": "The policy is",
    "issue-titles": "This is a",
}
NO_SEARCH = {"budget.steps": 0}
# Where the prompt is all that is learned: the labels' names are the only label words.
TAUGHT = {"task.verbalizer": "words", "task.words": "names", "task.calibrate": True}
FEW_LABELS = 8


@dataclass(frozen=True)
class Case:
    """One draw of one task. `unlabelled` holds the texts of the task's pool, without their labels."""

    task: str
    labelled: Path
    unlabelled: Path
    test: Path
    seed: int
    # A checkout of release e2b27d9.
    release: Path | None

    @property
    def settings(self) -> dict[str, Any]:
        return {"data.train": self.labelled, "data.test": self.test, "data.unlabelled": self.unlabelled}

    @property
    def names(self) -> list[str]:
        return sorted(set(columns(self.labelled)[1]))


def columns(path: Path) -> tuple[list[str], list[str]]:
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return [row["text"] for row in rows], [row["label"] for row in rows]


def write_rows(path: Path, rows: list[Any]) -> Path:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def train(settings: dict[str, Any], folder: Path | str) -> RunFolder:
    """In this process, with the shared cache. What the readers computed for one run then serves all the others."""
    optimize(None, settings={"cache.max_mb": 4000, "run.dir": folder} | settings, progress=False)
    return RunFolder(Path(folder))


def figures(folder: RunFolder) -> dict[str, Any]:
    result, head = folder.result(), folder.export().head
    scores = {"accuracy": result.metrics, **result.baselines}
    names = ("accuracy", "plain", "plain_empty", "manual", "empty_tuned")
    found: dict[str, Any] = {name: own["test"].scores["accuracy"] for name in names if (own := scores.get(name))}
    if head and (confidence := find_confidence(folder.predictions())):
        found |= {"calibration_error": confidence.calibration_error, "readers": head.full.kinds if head.full else None}
    return found | {"prompt": result.prompt, "steps": result.steps, "queries": result.queries}


def ours(case: Case, more: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        return figures(train(case.settings | {"seed": case.seed} | more, folder))


def cold(case: Case, more: dict[str, Any], checkout: Path | None = None) -> dict[str, Any]:
    """The command in a process of its own, with an empty cache."""
    with tempfile.TemporaryDirectory() as folder:
        given = from_mapping(case.settings | more | {"run.dir": f"{folder}/run", "cache.dir": folder})
        command = [sys.executable, "-m", "promptopt", "train", *(f"{key}={value}" for key, value in given.items())]
        environment = os.environ | ({"PYTHONPATH": str(checkout)} if checkout else {})
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=sys.stderr)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"This failed: {json.dumps(command)}")
        cost = {"cpu_seconds": round(usage.ru_utime + usage.ru_stime), "peak_gb": round(usage.ru_maxrss / 2**20, 2)}
        return figures(RunFolder(Path(folder, "run"))) | cost


def training_time(case: Case) -> dict[str, Any]:
    """For a comparison with SetFit's training, which reads neither unlabelled rows nor test rows."""
    found = cold(case, NO_SEARCH | {"data.unlabelled": None, "data.max_test": 8})
    return {key: found[key] for key in ("readers", "cpu_seconds", "peak_gb")}


def release(case: Case) -> dict[str, Any]:
    if case.release is None:
        raise SystemExit("Name a checkout of e2b27d9 with --release.")
    return cold(case, {}, case.release)


def few_labels(case: Case) -> dict[str, Any]:
    seen, rows = Counter[str](), [("text", "label")]
    for text, label in zip(*columns(case.labelled), strict=True):
        seen[label] += 1
        if seen[label] <= FEW_LABELS:
            rows.append((text, label))
    return ours(case, NO_SEARCH | {"data.train": write_rows(case.unlabelled.with_name("few.csv"), rows)})


def no_labels(case: Case) -> dict[str, Any]:
    return ours(case, NO_SEARCH | {"data.train": None, "task.labels": case.names})


def taught(case: Case, learner: str = "fitted_q") -> dict[str, Any]:
    started = time.process_time()
    found = ours(case, TAUGHT | {"task.manual": MANUAL[case.task], "learner": learner})
    return found | {"cached_seconds": round(time.process_time() - started)}


def taught_time(case: Case) -> dict[str, Any]:
    """A whole run, from an empty cache, and a default run of e2b27d9 on the same machine."""
    before, now = release(case), cold(case, TAUGHT)
    return {"release_seconds": before["cpu_seconds"], **{key: now[key] for key in ("cpu_seconds", "peak_gb", "steps")}}


def taught_briefly(case: Case) -> dict[str, Any]:
    """With a quarter of the queries that `taught` has."""
    from promptopt.config.compose import compose
    from promptopt.workflows.splits import read_splits
    from promptopt.workflows.starting import new_task

    settings = compose(from_mapping(case.settings | TAUGHT))
    whole = new_task(settings, read_splits(settings).splits).settings.budget.queries
    return ours(case, TAUGHT | {"budget.queries": int(whole) // 4})
