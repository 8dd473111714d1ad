"""The suite's methods for the work around a classifier: choosing rows, finding wrong labels, scope and a student."""

import csv
import io
import random
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from methods import NO_SEARCH, Case, columns, train, write_rows
from peers import embed
from scipy import special

from promptopt import optimize
from promptopt.cli.suggest import suggest
from promptopt.heads.pseudo_labels import PseudoLabels
from promptopt.heads.scope import in_scope
from promptopt.report.predictions import suspects
from promptopt.runs.folder import RunFolder

# Labelling starts from this many rows a class, and each round adds as many.
ROUNDS, ROWS_A_CLASS = 4, 4
# The rounds and the flipped labels take many runs, so they leave out the slow readers.
FAST = NO_SEARCH | {"task.readers": [], "task.words": "names", "cache.max_mb": 4000}
# Each of the other tasks gives this many unrelated rows.
UNRELATED_ROWS = 100


def _fit(rows: list[tuple[str, str]], test: Any, folder: Path) -> Any:
    texts, labels = map(list, zip(*rows, strict=True))
    return optimize(texts, labels, test=test, settings=FAST | {"run.dir": folder}, progress=False)


def rounds(case: Case) -> dict[str, Any]:
    """Rounds of `suggest`, answered from the pool's labels, against as many random rows (the mean of three draws)."""
    pool, test = dict(zip(*columns(case.labelled.with_name("pool.csv")), strict=True)), columns(case.test)
    labelled, labels = list(zip(*columns(case.labelled), strict=True)), case.names
    each = min(ROWS_A_CLASS, len(pool) // (2 * ROUNDS * len(labels)))
    start = [row for label in labels for row in [row for row in labelled if row[1] == label][:ROWS_A_CLASS]]
    answers, rows = pool | {f"'{text}": label for text, label in pool.items()}, list(start)
    with tempfile.TemporaryDirectory() as scratch:
        for number in range(ROUNDS):
            _fit(rows, (test[0][:2], test[1][:2]), folder := Path(scratch, str(number)))
            suggest(folder, str(case.unlabelled), each * len(labels), {}, output := io.StringIO())
            rows += [(text, answers[text]) for text, *_ in list(csv.reader(io.StringIO(output.getvalue())))[1:]]
        drawn = [start + random.Random(seed).sample(list(pool.items()), len(rows) - len(start)) for seed in range(3)]
        fits = [_fit(own, test, Path(scratch, f"last{index}")) for index, own in enumerate([rows, *drawn])]
    ours, *others = (fit.metrics["test"]["accuracy"] for fit in fits)
    return {"accuracy": ours, "random_rows": float(np.mean(others)), "rows": len(rows)}


def flips(case: Case) -> dict[str, Any]:
    """The share of the flipped labels that are among as many of the rows that the report flags, over three draws."""
    rows, labels, found = list(zip(*columns(case.labelled), strict=True)), case.names, []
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


def scope(case: Case) -> dict[str, Any]:
    """The other tasks' test texts are the unrelated rows. The head is the embedder's, whose features decide."""
    others = sorted(path for path in case.labelled.parents[1].glob("*/test.csv") if path.parent.name != case.task)
    unrelated = {path.parent.name: columns(path)[0][:UNRELATED_ROWS] for path in others}
    with tempfile.TemporaryDirectory() as scratch:
        head = train(case.settings | {"task.effort": "fast"}, scratch).export().head
    assert head and head.scope and head.embedder

    def answered(texts: list[str]) -> float:
        vectors = embed(texts)
        sure = special.softmax(vectors @ np.array(head.embedder.weights).T + head.bias, 1).max(1)
        return float(in_scope(head.scope, vectors, sure).mean())

    refused = {name: 1 - answered(texts) for name, texts in unrelated.items()}
    return {"answered": answered(columns(case.test)[0]), "refused": fmean(refused.values()), "by_task": refused}


def student(case: Case) -> dict[str, Any]:
    """`experiment=student`, taught by the default classifier on the unlabelled rows that this has read."""
    with tempfile.TemporaryDirectory() as scratch:
        teacher = train(case.settings | NO_SEARCH, Path(scratch, "teacher"))
        texts = [["text"], *([row.fields["text"]] for row in PseudoLabels.load(teacher.pool_file).rows)]
        given = {"data.teacher": teacher.path, "data.unlabelled": write_rows(Path(scratch, "texts.csv"), texts)}
        result = train(given | {"experiment": "student"}, Path(scratch, "student")).result()
    theirs = result.baselines["teacher"]
    assert result.student and theirs
    scores = {"accuracy": result.metrics["test"].scores["accuracy"], "teacher": theirs["test"].scores["accuracy"]}
    return scores | result.student.model_dump()
