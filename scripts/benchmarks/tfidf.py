"""TF-IDF with logistic regression, on the very splits that a run used. Dev chooses its settings.

python scripts/benchmarks/tfidf.py RUN
"""

import sys
from pathlib import Path

from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, f1_score
from sklearn.pipeline import make_pipeline

from promptopt.runs.folder import RunFolder
from promptopt.workflows.splits import by_split, stored_splits

splits = by_split(stored_splits(RunFolder(Path(sys.argv[1]))))
texts = {name: [" ".join(example.fields.values()) for example in rows] for name, rows in splits.items()}
labels = {name: [example.label for example in rows] for name, rows in splits.items()}
models = [
    make_pipeline(
        TfidfVectorizer(analyzer=analyzer, ngram_range=ngrams, sublinear_tf=True),
        LogisticRegression(C=strength, class_weight="balanced", max_iter=1000),
    ).fit(texts["train"], labels["train"])
    for analyzer, ngrams in (("word", (1, 1)), ("word", (1, 2)), ("char_wb", (2, 5)))
    for strength in (1, 10, 100)
]
best = max(models, key=lambda model: f1_score(labels["dev"], model.predict(texts["dev"]), average="macro"))
for split in ("dev", "test") if labels["test"] else ("dev",):
    predicted = best.predict(texts[split])
    accuracy, macro_f1 = accuracy_score(labels[split], predicted), f1_score(labels[split], predicted, average="macro")
    print(f"{split}: accuracy {accuracy:.1%}, macro-F1 {macro_f1:.1%}")
