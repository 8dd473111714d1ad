"""The suite's methods for working without labels, choosing rows to label and finding wrong labels."""

import csv
import io
import random
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from methods import Case, columns, embed, promptopt

from promptopt import optimize
from promptopt.runs.folder import RunFolder
from promptopt.tasks.classification.report import suspects
from promptopt.workflows.suggesting import suggest

# Labelling starts from this many rows a class, and each round adds as many.
ROUNDS, ROWS_A_CLASS = 4, 4
NLI_MODEL, NLI_ROWS = "facebook/bart-large-mnli", 100
# The rounds and the flipped labels take many runs, so they keep the empty prompt and only fit its head.
NO_SEARCH = {
    "budget.steps": 0,
    "task.words": "names",
    "task.calibrate": False,
    "task.verbalizer": "fitted",
    "cache.max_mb": 2048,
}


def names(case: Case) -> list[str]:
    return sorted(set(columns(case.labelled)[1]))


def no_labels(case: Case, *overrides: str) -> dict[str, Any]:
    labels = ",".join(f"'{name}'" for name in names(case))
    return promptopt(
        case, "data.train=null", f"data.unlabelled={case.unlabelled}", f"task.labels=[{labels}]", *overrides
    )


def cosine(case: Case) -> dict[str, Any]:
    (texts, truth), labels = columns(case.test), names(case)
    nearest = (embed(texts) @ embed([name.replace("_", " ") for name in labels]).T).argmax(1)
    return {"accuracy": float(np.mean(np.array(labels)[nearest] == truth))}


def nli(case: Case) -> dict[str, Any]:
    """On a sample of the test rows, since it runs a large model once for each row and label."""
    from transformers import pipeline

    classify, labels = pipeline("zero-shot-classification", NLI_MODEL), [name.replace("_", " ") for name in names(case)]
    rows = random.Random(0).sample(list(zip(*columns(case.test), strict=True)), NLI_ROWS)
    right = [classify(text, labels, batch_size=8)["labels"][0] == label.replace("_", " ") for text, label in rows]
    return {"accuracy": float(np.mean(right))}


def _fit(rows: list[tuple[str, str]], test: Any, folder: Path) -> Any:
    texts, labels = map(list, zip(*rows, strict=True))
    return optimize(texts, labels, test=test, settings=NO_SEARCH | {"run.dir": folder}, progress=False)


def rounds(case: Case) -> dict[str, Any]:
    """Rounds of `suggest`, answered from the pool's labels, against as many random rows (the mean of three draws)."""
    pool, test = dict(zip(*columns(case.labelled.with_name("pool.csv")), strict=True)), columns(case.test)
    labelled, labels = list(zip(*columns(case.labelled), strict=True)), names(case)
    each = min(ROWS_A_CLASS, len(pool) // (2 * ROUNDS * len(labels)))
    start = [row for label in labels for row in [row for row in labelled if row[1] == label][:ROWS_A_CLASS]]
    answers, rows = pool | {f"'{text}": label for text, label in pool.items()}, list(start)
    with tempfile.TemporaryDirectory() as scratch:
        for number in range(ROUNDS):
            _fit(rows, (test[0][:2], test[1][:2]), folder := Path(scratch, str(number)))
            suggest(folder, str(case.unlabelled), each * len(labels), {}, output := io.StringIO())
            rows += [(text, answers[text]) for text, _ in list(csv.reader(io.StringIO(output.getvalue())))[1:]]
        drawn = [start + random.Random(seed).sample(list(pool.items()), len(rows) - len(start)) for seed in range(3)]
        fits = [_fit(own, test, Path(scratch, f"last{index}")) for index, own in enumerate([rows, *drawn])]
    ours, *others = (fit.metrics["test"]["accuracy"] for fit in fits)
    return {"accuracy": ours, "random_rows": float(np.mean(others)), "rows": len(rows)}


def flips(case: Case) -> dict[str, Any]:
    """The share of the flipped labels that are among as many of the rows that the report flags, over three draws."""
    rows, labels, found = list(zip(*columns(case.labelled), strict=True)), names(case), []
    for draw in map(random.Random, range(3)):
        chosen = draw.sample(rows, len(rows) // 10)
        flipped = {text: draw.choice([other for other in labels if other != label]) for text, label in chosen}
        with tempfile.TemporaryDirectory() as scratch:
            test = tuple(column[:2] for column in columns(case.test))
            _fit([(text, flipped.get(text, label)) for text, label in rows], test, Path(scratch))
            folder = RunFolder(Path(scratch))
            flagged = suspects(folder.predictions(folder.training_predictions_file))[: len(flipped)]
        found.append(sum(row.fields["text"] in flipped for row in flagged) / len(flipped))
    return {"found": float(np.mean(found))}
