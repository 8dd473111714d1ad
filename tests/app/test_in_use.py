"""A classifier in scikit-learn, in a service and in a notebook."""

import csv
import io
import json
import pickle
import shutil
import sys
from enum import Enum
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import promptopt
from promptopt.models.local import LocalLM
from tests.tiny import SHORT_ROWS, write_csv

TEXTS = [f"{text} {'great' if index % 2 else 'bad'}" for index, (text, _) in enumerate(SHORT_ROWS[:24])]
Mood = Enum("Mood", "SAD GLAD")


@pytest.fixture
def settings(tiny):
    models = {"task_lm.name": tiny("roberta"), "policy_lm.name": tiny("gpt2"), "task.embedder": None}
    return models | {"policy_lm.hidden": 8, "budget.steps": 0, "device": "cpu", "cache.enabled": False}


@pytest.fixture
def telling(monkeypatch):
    def states(lm, inputs):
        return np.array([[each[0].text.lower().endswith("great")] * 16 for each in inputs], np.float32)

    monkeypatch.setattr(LocalLM, "states", states)


@pytest.mark.parametrize("pair", [(10, -1), (True, False), ("Yes", "yes"), (1, "1"), (("a", 1), ("b", 2)), tuple(Mood)])
def test_labels_of_any_type_come_back_as_they_were_given(settings, telling, pair):
    labels = [pair[index % 2] for index in range(24)]
    model = promptopt.PromptClassifier(settings).fit(np.array(TEXTS), labels)
    assert model.predict(pd.Series(["so bad", "so great"])).tolist() == list(pair)
    assert model.classes_[model.predict_proba(["so great"]).argmax()] == pair[1]
    assert not list(Path().iterdir()) and model.classifier_.metrics["test"]["accuracy"] == 1


def test_it_works_in_a_pipeline_under_cross_validation(settings, telling):
    model = make_pipeline(FunctionTransformer(lambda frame: frame[["text"]]), promptopt.PromptClassifier(settings))
    frame, labels = pd.DataFrame({"id": range(24), "text": TEXTS}), pd.Series([0, 1] * 12)
    assert cross_val_score(model, frame, labels, cv=2, scoring="roc_auc").tolist() == [1, 1]
    with pytest.raises(NotFittedError):
        clone(model[-1]).predict(["so bad"])
    with pytest.raises(promptopt.UserError, match="one column"):
        model[-1].fit(frame, labels)


@pytest.mark.parametrize("missing", [None, pd.NA, np.nan, -1])
def test_a_row_may_have_no_label(settings, telling, missing):
    labels = pd.Series([missing if index % 3 == 0 else ["bad", "good"][index % 2] for index in range(24)], dtype=object)
    model = promptopt.PromptClassifier(settings).fit(TEXTS, labels)
    assert model.classes_.tolist() == ["bad", "good"] and model.predict(["so great"]).tolist() == ["good"]


def test_the_names_and_their_words_survive_a_wrapper_that_numbers_the_labels(settings, telling):
    named = {"task.labels": ["glad", "sad"], "task.words": ["great", "terrible"], "run.dir": "run"}
    labels = [["sad", "glad"][index % 2] for index in range(24)]
    assert cross_val_predict(promptopt.PromptClassifier(settings | named), TEXTS, labels, cv=2).tolist() == labels
    cross_val_predict(promptopt.PromptClassifier(settings | named), TEXTS, labels, cv=2, method="predict_proba")
    for folder in ("run", "run-2", "run-3", "run-4"):
        assert promptopt.load(folder).predict(["so great"]) == ["glad"]
        best = json.loads(Path(folder, "result.json").read_text())["candidates"][0]
        assert best["words"] == {"sad": [" terrible"], "glad": [" great"]}


def test_a_grid_search_sets_single_settings_and_a_row_may_have_several_labels(settings, telling):
    grid = {"settings__task.metric": ["accuracy"]}
    found = GridSearchCV(promptopt.PromptClassifier(settings), grid, cv=2).fit(TEXTS, [0, 1] * 12)
    assert found.best_score_ == 1 and found.best_estimator_.settings == settings | {"task.metric": "accuracy"}
    flags = np.array([[index % 2, 1 - index % 2, index % 2] for index in range(24)])
    assert promptopt.PromptClassifier(settings).fit(TEXTS, flags).predict(TEXTS[:2]).tolist() == flags[:2].tolist()


def test_a_classifier_pickles_after_use_and_a_saved_one_keeps_its_scores(settings):
    learned = promptopt.optimize(TEXTS, ["<b>", "a"] * 12, settings=settings)
    wanted = learned.predict_proba(TEXTS)
    assert pickle.loads(pickle.dumps(learned)).predict_proba(TEXTS) == wanted
    learned.save("saved.json")
    again = promptopt.load("saved.json")
    assert again.warnings and (again.metrics, again.baselines) == (learned.metrics, learned.baselines)
    assert "macro-F1" in again._repr_html_() and "<b>" not in again._repr_html_()


def test_eager_loading_finds_a_missing_model_at_once(settings, tiny):
    shutil.copytree(tiny("roberta"), "model")
    promptopt.optimize(TEXTS, list("ab" * 12), settings=settings | {"task_lm.name": "model", "run.dir": "run"})
    assert promptopt.load("run", eager=True).predict(["so bad"])[0] in "ab"
    Path("model/model.safetensors").unlink()
    promptopt.load("run")
    with pytest.raises(promptopt.UserError, match="weights"):
        promptopt.load("run", eager=True)


def test_predict_leaves_unsure_rows_unanswered(cli, quick):
    cli("train", *quick, "budget.steps=0", "task.verbalizer=fitted", "run.dir=run")
    write_csv(Path("rows.csv"), SHORT_ROWS)

    def predicted(*more):
        return [
            json.loads(line) for line in cli("predict", "run", "rows.csv", "--format", "jsonl", *more).out.splitlines()
        ]

    sureness = [max(row["p_negative"], row["p_positive"]) for row in predicted()]
    middle = sum(sorted(sureness)[29:31]) / 2
    assert [row["prediction"] is None for row in predicted("--min-confidence", middle)] == [
        p < middle for p in sureness
    ]
    assert "from 0 to 1" in cli("predict", "run", "rows.csv", "--min-confidence", 80, code=2).err


def test_min_confidence_needs_calibrated_probabilities(cli, quick):
    cli("train", *quick, "budget.steps=0", "task.calibrate=true", "run.dir=run")
    write_csv(Path("rows.csv"), SHORT_ROWS)
    assert "task.verbalizer=fitted" in cli("predict", "run", "rows.csv", "--min-confidence", 0.5, code=2).err
    with pytest.raises(promptopt.UserError, match="calibrated"):
        promptopt.load("run").predict(["so bad"], min_confidence=0.5)


def test_an_empty_text_gets_no_prediction_and_a_cut_one_is_marked(cli, quick):
    cli("train", *quick, "budget.steps=0", "task_lm.max_length=40", "run.dir=run")
    texts = ["so bad", "", " \u200b\t", "so great " * 50]
    write_csv(Path("rows.csv"), list(enumerate(texts)), ["id", "text"])
    finished = cli("predict", "run", "rows.csv")
    rows = list(csv.DictReader(io.StringIO(finished.out)))
    assert [bool(row["prediction"] or row["p_positive"]) for row in rows] == [True, False, False, True]
    assert [row["cut"] for row in rows] == ["false", "false", "false", "true"]
    assert "2 of 4 rows had an empty text" in finished.err and "1 of 4 rows had a text that was cut" in finished.err
    answers = promptopt.load("run").answers(texts)
    assert [each.prediction for each in answers] == [row["prediction"] or None for row in rows]
    assert [each.unanswered for each in answers] == [None, "empty", "empty", None]
    assert [each.cut for each in answers] == [False, False, False, True]


@pytest.mark.parametrize("command", [["predict", "--format", "csv"], ["suggest", "--count", 1]])
def test_a_row_stays_one_row_and_its_escapes_reach_no_terminal(cli, quick, monkeypatch, command):
    cli("train", *quick, "budget.steps=0", "run.dir=run")
    note = "b\r=3+3\x1b[2J\x9b"
    Path("rows.jsonl").write_text(json.dumps({"text": "a\r=2+2", "note": note}))
    arguments = [command[0], "run", "rows.jsonl", *command[1:]]
    (row,) = csv.DictReader(io.StringIO(cli(*arguments).out, newline=""))
    assert (row["text"], row["note"]) == ("a\r=2+2", note)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    shown = cli(*arguments).out
    assert r"\u001b[2J" in shown and shown.replace("\n", "").isprintable()
    line = cli("predict", "run", "rows.jsonl").out.strip()
    assert line.isprintable() and json.loads(line)["note"] == note


def test_every_config_file_counts(cli, quick):
    Path("a.yaml").write_text("budget: {steps: 3, patience: 4}")
    Path("b.yaml").write_text("budget: {steps: 5}")
    assert "steps=5, patience=4" in cli("train", *quick, "--config", "a.yaml", "--config", "b.yaml", "--dry-run").out
    assert promptopt.__version__[0].isdigit()
