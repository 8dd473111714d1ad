"""Other ways to use a few labels, or none."""

import random
import tempfile
import time
from contextlib import closing
from typing import Any

import numpy as np
import torch
from cpu_training import PairLoss, draw_dropout_with_numpy, multiply_with_numpy, unpad
from methods import Case, columns
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV

from promptopt.models.embedder import Embedder
from promptopt.models.store import Store
from promptopt.onednn import cpu_has
from promptopt.settings import CacheSettings

EMBEDDER = "sentence-transformers/all-mpnet-base-v2"
NLI_MODEL, NLI_ROWS = "facebook/bart-large-mnli", 100
# The peers compute in bf16 where promptopt does.
BF16 = cpu_has("avx512_bf16", "amx_bf16")


def embed(texts: list[str]) -> np.ndarray:
    with closing(Store(CacheSettings(enabled=True, dir=None, max_mb=4000))) as store:
        return Embedder(EMBEDDER, None, "cpu", store).embed(texts)


def embeddings(case: Case) -> dict[str, Any]:
    """Logistic regression, with its penalty chosen by cross-validation on the labelled rows."""
    (texts, labels), (tested, truth) = columns(case.labelled), columns(case.test)
    model = GridSearchCV(LogisticRegression(max_iter=1000), {"C": [1, 10, 100]}, cv=4).fit(embed(texts), labels)
    return {"accuracy": model.score(embed(tested), truth)}


def setfit(case: Case) -> dict[str, Any]:
    """The `setfit` package, with the 20 pairs a row of its paper. Its default, all pairs, takes hours on a CPU."""
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    (texts, labels), (tested, truth) = columns(case.labelled), columns(case.test)
    model, rows = SetFitModel.from_pretrained(EMBEDDER), Dataset.from_dict({"text": texts, "label": labels})
    unpad(model.model_body[0].auto_model.encoder)
    draw_dropout_with_numpy(model.model_body)
    if BF16:
        model.model_body.forward = torch.autocast("cpu", torch.bfloat16)(model.model_body.forward)
    else:
        multiply_with_numpy(model.model_body[0].auto_model.encoder)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(folder, num_iterations=20, loss=PairLoss, save_strategy="no", report_to="none")
        started = time.process_time()
        Trainer(model, arguments, train_dataset=rows).train()
    cost = {"cpu_seconds": round(time.process_time() - started)}
    return {"accuracy": sum(map(str.__eq__, map(str, model.predict(tested)), truth)) / len(truth)} | cost


def nli(case: Case) -> dict[str, Any]:
    """On a sample of the test rows, since it runs a large model once for each row and label."""
    from transformers import pipeline

    classify = pipeline("zero-shot-classification", NLI_MODEL, dtype=torch.bfloat16 if BF16 else torch.float32)
    labels = [name.replace("_", " ") for name in case.names]
    rows = random.Random(0).sample(list(zip(*columns(case.test), strict=True)), NLI_ROWS)
    right = [classify(text, labels, batch_size=40)["labels"][0] == label.replace("_", " ") for text, label in rows]
    return {"accuracy": float(np.mean(right))}
