"""The methods that the suite compares. Each gets the same labelled rows, and is scored on the same test rows."""

import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from promptopt.runs.folder import RunFolder
from promptopt.tasks.classification.report import find_confidence

EMBEDDER = "sentence-transformers/all-mpnet-base-v2"
# What a person might write after a look at each task. The product never sees these.
MANUAL = {
    "sst-2": "It was",
    "sst-5": "It was",
    "subj": "This is",
    "trec": "The answer is a",
    "agnews": "This is about",
    "emotion": "I feel",
    "banking77": "This is about",
}


@dataclass(frozen=True)
class Case:
    """One draw of one task. `unlabelled` holds the texts of the task's pool, without their labels."""

    task: str
    labelled: Path
    unlabelled: Path
    test: Path
    # A checkout of release 185ff66.
    release: Path | None


def columns(path: Path) -> tuple[list[str], list[str]]:
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return [row["text"] for row in rows], [row["label"] for row in rows]


def promptopt(case: Case, *overrides: str, checkout: Path | None = None) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        data = ["task=classify", f"data.train={case.labelled}", f"data.test={case.test}", f"run.dir={folder}/run"]
        data.append("cache.max_mb=2048")
        environment = os.environ | ({"PYTHONPATH": str(checkout)} if checkout else {})
        command = [sys.executable, "-m", "promptopt", "train", *data, *overrides]
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=sys.stderr)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"This failed: {' '.join(command)}")
        result = json.loads(Path(folder, "run", "result.json").read_text(encoding="utf-8"))
        confidence = find_confidence(RunFolder(Path(folder, "run")).predictions())
    scores = {"accuracy": result["metrics"], **result["baselines"]}
    found = {
        name: scores[name]["test"]["accuracy"] for name in ("accuracy", "plain", "empty_tuned") if scores.get(name)
    }
    cost = {"cpu_seconds": round(usage.ru_utime + usage.ru_stime), "peak_gb": round(usage.ru_maxrss / 2**20, 2)}
    return (
        found
        | cost
        | {
            "prompt": result["prompt"],
            "steps": result["steps"],
            "calibration_error": confidence and confidence.calibration_error,
        }
    )


def ours(case: Case, *overrides: str) -> dict[str, Any]:
    return promptopt(case, f"data.unlabelled={case.unlabelled}", *overrides)


def manual(case: Case) -> dict[str, Any]:
    return ours(case, f"prompt.init={MANUAL[case.task]}", "budget.steps=0")


def release(case: Case) -> dict[str, Any]:
    if case.release is None:
        raise SystemExit("Name a checkout of 185ff66 with --release.")
    return promptopt(case, checkout=case.release)


def embed(texts: list[str]) -> Any:
    import torch

    from promptopt.models.cache import open_store
    from promptopt.models.embedder import Embedder, find_embedder
    from promptopt.settings import CacheSettings

    with open_store(CacheSettings(enabled=True, dir=None, max_mb=2048)) as store:
        return Embedder(find_embedder(EMBEDDER, None), torch.device("cpu"), store).embed(texts)


def embeddings(case: Case) -> dict[str, Any]:
    """Logistic regression, with its penalty chosen by cross-validation on the labelled rows."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV

    (texts, labels), (tested, truth) = columns(case.labelled), columns(case.test)
    model = GridSearchCV(LogisticRegression(max_iter=1000), {"C": [1, 10, 100]}, cv=4).fit(embed(texts), labels)
    return {"accuracy": model.score(embed(tested), truth)}


def setfit(case: Case) -> dict[str, Any]:
    """The `setfit` package, with the 20 pairs a row of its paper. Its default, all pairs, takes hours on a CPU."""
    import torch
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    # This hands the products to oneDNN, which promptopt uses too. It halves SetFit's time on an AMD CPU with bf16.
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    (texts, labels), (tested, truth) = columns(case.labelled), columns(case.test)
    model, rows = SetFitModel.from_pretrained(EMBEDDER), Dataset.from_dict({"text": texts, "label": labels})
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(folder, num_iterations=20, save_strategy="no", report_to="none")
        started = time.process_time()
        Trainer(model, arguments, train_dataset=rows).train()
    cost = {"cpu_seconds": round(time.process_time() - started)}
    torch.backends.mkldnn.matmul.fp32_precision = "ieee"
    return {"accuracy": sum(map(str.__eq__, map(str, model.predict(tested)), truth)) / len(truth)} | cost
