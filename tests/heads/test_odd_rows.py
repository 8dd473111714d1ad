"""Long texts, near copies, rare n-grams and an off-topic pool."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from sklearn.feature_extraction.text import HashingVectorizer

import promptopt
from promptopt.models.embedder import Embedder
from tests.tiny import MARKED, ROWS, write_csv

WORDS = ["refund", "parcel", "weather"]
FILLER = "The weather was mild on that day. " * 45


@pytest.fixture
def fast(fitted):
    return [*fitted, "task.effort=fast"]


@pytest.fixture
def by_words(monkeypatch):
    """An embedder that counts three words, and sees nothing past the 400th character."""

    def embed(reader, texts):
        noise = [np.random.default_rng(list(text.encode())).normal(0, 0.2, 4) for text in texts]
        vectors = np.array([[1, *(text[:400].count(word) for word in WORDS)] for text in texts]) + noise
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    monkeypatch.setattr(Embedder, "embed", embed)


def tickets(start, count, words=WORDS[:2]):
    return [(f"{ROWS[i][0][:40]} {words[i % len(words)]}", words[i % len(words)]) for i in range(start, start + count)]


@pytest.mark.parametrize("trained_on", ["{}", f"{FILLER}{{}}. {FILLER}"], ids=["short", "long"])
def test_the_middle_of_a_long_text_is_read(train, fast, by_words, trained_on):
    write_csv(Path("rows.csv"), [(trained_on.format(text), label) for text, label in tickets(0, 60)])
    train(*fast)
    answers = promptopt.load("run").answers([f"{FILLER}{text}. {FILLER}" for text, _ in tickets(60, 20)])
    assert sum(each.prediction == label for each, (_, label) in zip(answers, tickets(60, 20), strict=True)) >= 18


def test_only_a_text_past_the_limit_is_marked_as_cut(cli, train, fast):
    train(*fast)
    text = " ".join(text for text, _ in ROWS)
    rows = write_csv(Path("new.csv"), [[text[:50]], [text[:300]], [text[:8001]]], ["text"])
    printed = cli("predict", "run", rows, "--format", "jsonl").out
    assert [json.loads(line)["cut"] for line in printed.splitlines()] == [False, False, True]


def test_near_copies_do_not_flatter_the_dev_score_or_narrow_the_scope(train, fast):
    labels = random.Random(0).choices("ab", k=70)
    rows = [(text, label) for (text, _), label in zip(ROWS, labels, strict=False)]
    write_csv(Path("rows.csv"), rows + [(f"{text} Thanks.", label) for text, label in rows])
    _, result, export = train(*fast)
    assert result.metrics["train"].scores["accuracy"] < 0.75 and export.head.labelled_rows == 140
    answered = promptopt.load("run").predict([text for text, _ in ROWS[70:170]], in_scope=True)
    assert answered.count(None) < 20


def test_an_off_topic_pool_does_not_move_the_class_priors(train, fast, by_words):
    write_csv(Path("rows.csv"), tickets(0, 60))
    unrelated = [f"{text} weather parcel" for text, _ in tickets(200, 120, ["weather"])]
    write_csv(Path("pool.csv"), [[text] for text in [*dict(tickets(60, 120)), *unrelated]], ["text"])
    _, _, export = train(*fast, "data.unlabelled=pool.csv")
    assert export.head.shares == pytest.approx({"parcel": 0.5, "refund": 0.5})
    assert "weather weather" not in Path("run/pool.json").read_text()


def test_the_weights_of_ngrams_do_not_give_away_a_number(train, fast):
    weights = []
    for pin in ("4821", "7390"):
        rows = [(text, "a; b" if label == "positive" else "b; c") for text, label in MARKED[:30]]
        write_csv(Path("rows.csv"), [*rows, (f"My PIN is {pin}", "a"), ("Nothing", "c")])
        export = train(*fast, "task=multilabel", name=pin)[2]
        weights.append(np.array(export.head.readers[export.head.kinds.index("ngrams")].weights))
    hashed = HashingVectorizer(analyzer="char_wb", ngram_range=(3, 4), n_features=4096).transform(["4821"]).indices
    used = [np.abs(each).max(0) > 0 for each in weights]
    assert used[0].any() and (used[0] == used[1]).all() and not used[0][hashed].all()
