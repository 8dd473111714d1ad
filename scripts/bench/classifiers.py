"""promptopt's classifiers on the suite. They have no search, since the search does not change a head."""

from collections import Counter
from statistics import fmean

import numpy as np
from case import SUITE, Case, Figures, Method, Run, columns, read_rows

import promptopt

NO_SEARCH = "budget.steps=0"
FEW_LABELS = 8
CALIBRATION_BINS = 10
# In the scope check, each of the other tasks gives this many unrelated rows.
UNRELATED_ROWS = 100


def figures(run: Run) -> Figures:
    """The accuracy, and the expected calibration error."""
    rows = run.read("predictions.jsonl")
    sure = np.array([row["probabilities"].get(row["prediction"], 0) for row in rows])
    right = np.array([row["prediction"] == row["label"] for row in rows])
    bins = np.minimum(sure * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    error = np.abs(np.bincount(bins, sure - right)).sum() / len(rows)
    return {"accuracy": run.test_score(), "calibration_error": 100 * error}


def head_run(case: Case) -> Run:
    return case.train(*case.suite, NO_SEARCH, name="head")


def fast_run(case: Case) -> Run:
    return case.train(*case.suite, "task.effort=fast", name="fast")


def student_run(case: Case) -> Run:
    """The default classifier teaches it, on the unlabelled rows that the teacher has read."""
    teacher = head_run(case)
    texts = case.write("texts.csv", ([row["text"]] for row in teacher.read("pool.json")["rows"]), ["text"])
    return case.train("experiment=student", f"data.teacher={teacher.path}", f"data.unlabelled={texts}", name="student")


def few_labels(case: Case) -> Figures:
    seen = Counter[str]()
    rows = []
    for text, label in read_rows(case.labelled):
        seen[label] += 1
        if seen[label] <= FEW_LABELS:
            rows.append((text, label))
    return figures(case.train(*case.suite, NO_SEARCH, f"data.train={case.write('few.csv', rows)}"))


def no_labels(case: Case) -> Figures:
    names = ",".join(sorted(set(columns(case.labelled)[1])))
    return figures(case.train(*case.suite, NO_SEARCH, "data.train=null", f"task.labels=[{names}]"))


def training_time(case: Case) -> Figures:
    """It reads neither unlabelled rows nor test rows, like SetFit's training."""
    return case.train_cold(*case.suite, NO_SEARCH, "data.unlabelled=null", "data.max_test=8").cost


def student(case: Case) -> Figures:
    run = student_run(case)
    found = run.read("result.json")["student"]
    scores = {"accuracy": run.test_score(), "teacher": run.test_score("teacher")}
    return scores | found | {"agreement": 100 * found["agreement"]}


def scope(case: Case) -> Figures:
    """The check rests on the embedder alone, so the fast classifier serves."""
    classifier = promptopt.load(fast_run(case).path)

    def answered(texts: list[str]) -> float:
        return 100 * fmean(label is not None for label in classifier.predict(texts, in_scope=True))

    others = [columns(case.data / "suite" / task / "test.csv")[0] for task in SUITE if task != case.task]
    refused = fmean(100 - answered(texts[:UNRELATED_ROWS]) for texts in others)
    return {"answered": answered(columns(case.test)[0]), "refused": refused}


def multi_label(case: Case) -> Figures:
    folder = case.data / "multi-label"
    run = case.train("task=multilabel", f"data.train={folder}/labelled.csv", f"data.test={folder}/test.csv")
    return {score: run.test_score(score=score) for score in ("micro_f1", "macro_f1")}


METHODS = {
    "head": Method(
        "The default classifier", lambda case: figures(head_run(case)), seeds=3, against=["embeddings", "setfit"]
    ),
    "fast": Method("The same with task.effort=fast", lambda case: figures(fast_run(case))),
    "few_labels": Method("The same with at most 8 labels a class", few_labels, against=["embeddings"]),
    "no_labels": Method("The same with only the labels' names", no_labels, against=["nli"]),
    "training_time": Method("The default classifier's training, from an empty cache", training_time),
    "student": Method("A student of the default classifier", student, against=["student.teacher"]),
    "scope": Method("The task's rows that --in-scope answers, and other tasks' rows that it refuses", scope),
    "multi_label": Method("Several labels a row", multi_label, ["nlu++"]),
}
