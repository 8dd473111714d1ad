"""Compare task=multilabel with one-vs-rest logistic regression on sentence embeddings, by micro-F1.

    python scripts/suite/multi_label.py FOLDER

FOLDER holds labelled.csv and test.csv, with the columns `text` and `labels`.
"""

import csv
import sys
import tempfile
from pathlib import Path

from peers import embed
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import MultiLabelBinarizer

import promptopt


def read(path: Path) -> tuple[list[str], list[list[str]]]:
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return [row["text"] for row in rows], [list(filter(None, row["labels"].split("; "))) for row in rows]


def main(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        ours = promptopt.optimize(folder / "labelled.csv", test=folder / "test.csv", settings={"run.dir": scratch})
    print(
        "promptopt", repr(ours.prompt), ours.metrics["test"], "with the empty prompt", ours.baselines["empty"]["test"]
    )
    (texts, labels), (tested, truth) = read(folder / "labelled.csv"), read(folder / "test.csv")
    flags = MultiLabelBinarizer().fit(labels + truth).transform
    choices = {"estimator__C": [1, 10, 100], "estimator__class_weight": [None, "balanced"]}
    peer = GridSearchCV(OneVsRestClassifier(LogisticRegression(max_iter=1000)), choices, scoring="f1_micro", cv=4)
    given = peer.fit(embed(texts), flags(labels)).predict(embed(tested))
    scores = {each: f1_score(flags(truth), given, average=each) for each in ("micro", "macro")}
    print("Embeddings with logistic regression", scores, peer.best_params_)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
