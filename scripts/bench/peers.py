"""Other ways to use a few labels, or none."""

import random
import time
from pathlib import Path
from statistics import fmean

import numpy as np
from case import Case, Figures, Method, columns, read_rows
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, f1_score
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import MultiLabelBinarizer

EMBEDDER = "sentence-transformers/all-mpnet-base-v2"
NLI_MODEL = "facebook/bart-large-mnli"
NLI_ROWS = 100


def embed(texts: list[str]) -> np.ndarray:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(EMBEDDER).encode(texts, normalize_embeddings=True)


def fit_embeddings(labelled: Path) -> GridSearchCV:
    """Logistic regression, with its penalty chosen by cross-validation on the labelled rows."""
    texts, labels = columns(labelled)
    return GridSearchCV(LogisticRegression(max_iter=1000), {"C": [1, 10, 100]}, cv=4).fit(embed(texts), labels)


def embeddings(case: Case) -> Figures:
    tested, truth = columns(case.test)
    return {"accuracy": 100 * fit_embeddings(case.labelled).score(embed(tested), truth)}


def multi_label_embeddings(case: Case) -> Figures:
    def read(name: str) -> tuple[list[str], list[list[str]]]:
        texts, cells = columns(case.data / "multi-label" / name)
        return texts, [cell.split("; ") if cell else [] for cell in cells]

    texts, labels = read("labelled.csv")
    tested, truth = read("test.csv")
    flags = MultiLabelBinarizer().fit(labels + truth).transform
    choices = {"estimator__C": [1, 10, 100], "estimator__class_weight": [None, "balanced"]}
    model = GridSearchCV(OneVsRestClassifier(LogisticRegression(max_iter=1000)), choices, scoring="f1_micro", cv=4)
    given = model.fit(embed(texts), flags(labels)).predict(embed(tested))
    return {f"{each}_f1": 100 * f1_score(flags(truth), given, average=each) for each in ("micro", "macro")}


def setfit(case: Case) -> Figures:
    """It has the 20 pairs a row of its paper. Its default, all pairs, takes far longer on a CPU."""
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    texts, labels = columns(case.labelled)
    tested, truth = columns(case.test)
    model = SetFitModel.from_pretrained(EMBEDDER)
    arguments = TrainingArguments(str(case.scratch), num_iterations=20, save_strategy="no", report_to="none")
    started = time.process_time()
    Trainer(model, arguments, train_dataset=Dataset.from_dict({"text": texts, "label": labels})).train()
    seconds = time.process_time() - started
    return {"accuracy": 100 * accuracy_score(truth, model.predict(tested)), "cpu_seconds": seconds}


def nli(case: Case) -> Figures:
    """It is scored on a sample of the test rows, since it runs a large model once for each row and label."""
    from transformers import pipeline

    classify = pipeline("zero-shot-classification", NLI_MODEL)
    names = sorted({label.replace("_", " ") for label in columns(case.labelled)[1]})
    rows = random.Random(0).sample(read_rows(case.test), NLI_ROWS)
    right = [classify(text, names, batch_size=40)["labels"][0] == label.replace("_", " ") for text, label in rows]
    return {"accuracy": 100 * fmean(right)}


METHODS = {
    "embeddings": Method("Logistic regression on sentence embeddings", embeddings, seeds=3),
    "multi_label_embeddings": Method("The same, one label against the rest", multi_label_embeddings, ["nlu++"]),
    "setfit": Method("SetFit, which needs `pip install setfit`", setfit),
    "nli": Method("Zero-shot classification by bart-large-mnli", nli),
}
