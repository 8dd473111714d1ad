import inspect
import json
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import VotingClassifier
from sklearn.model_selection import cross_val_predict
from sklearn.multiclass import OneVsRestClassifier

import promptopt
from tests.tiny import SHORT_ROWS

TEXTS, LABELS = map(list, zip(*SHORT_ROWS, strict=True))


@pytest.fixture
def settings(tiny):
    models = {"task_lm.name": tiny("roberta"), "policy_lm": {"name": tiny("gpt2"), "hidden": 8}}
    return models | {"task.embedder": tiny("bert"), "budget.queries": 300, "budget.steps": 2}


def test_the_public_names_and_signatures():
    def parameters(function):
        return str(
            inspect.Signature([p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()])
        )

    assert promptopt.__all__ == [
        "Answer",
        "Classifier",
        "Generator",
        "Learner",
        "PromptClassifier",
        "RunError",
        "UserError",
        "load",
        "optimize",
    ]
    assert parameters(promptopt.optimize) == "(data, labels=None, *, dev=None, test=None, settings=None, progress=True)"
    assert parameters(promptopt.load) == "(path, *, device='auto', url=None, eager=False)"
    asking = "self, texts, *, min_confidence=None, in_scope=False"
    common = {
        "predict": f"({asking})",
        "answers": f"({asking}, explain=False)",
        "save": "(self, path, *, in_scope=False)",
    }
    for kind, own in ((promptopt.Classifier, "predict_proba"), (promptopt.Generator, "prompts")):
        methods = {name: parameters(f) for name, f in inspect.getmembers(kind, inspect.isfunction) if name[0] != "_"}
        assert methods == common | {own: "(self, texts)"}


def test_every_form_of_data_gives_the_same_prompt(settings, quick):
    columns = {"text": TEXTS, "label": LABELS}
    forms = [(TEXTS, LABELS), (pd.DataFrame(columns),), (datasets.Dataset.from_dict(columns),), (Path(quick[0][11:]),)]
    found = [promptopt.optimize(*form, settings=settings, progress=False) for form in forms]
    assert len({(each.prompt, str(each.metrics)) for each in found}) == 1
    assert len({each.run_dir for each in found}) == 4


def test_predict_save_and_load(settings, cli):
    numbers = [int(label == "positive") for label in LABELS]
    learned = promptopt.optimize(TEXTS[:40], numbers[:40], test=(TEXTS[40:], numbers[40:]), settings=settings)
    assert {name for name in dir(learned) if name[0] != "_" and not callable(getattr(learned, name))} == {
        "prompt",
        "template",
        "labels",
        "run_dir",
        "warnings",
        "metrics",
        "baselines",
    }
    assert learned.labels == ["0", "1"] and learned.baselines["empty"]["test"]["examples"] == 20
    right = [found == str(label) for found, label in zip(learned.predict(TEXTS[40:]), numbers[40:], strict=True)]
    assert sum(right) / 20 == learned.metrics["test"]["accuracy"]
    assert json.loads(cli("eval", learned.run_dir, "--json").out)["metrics"]["accuracy"] == sum(right) / 20

    learned.save("saved.json")
    loaded = promptopt.load("saved.json")
    assert loaded.predict_proba(pd.Series(TEXTS)) == learned.predict_proba(pd.DataFrame({"text": TEXTS}))
    assert (loaded.run_dir, loaded.metrics, loaded.predict([])) == (None, learned.metrics, [])
    with pytest.raises(promptopt.UserError, match="list of texts"):
        loaded.predict("one text")
    with pytest.raises(promptopt.UserError, match="Item 1 is None"):
        loaded.predict(["fine", None])


def test_mistakes_raise_user_error(settings):
    with pytest.raises(promptopt.UserError, match="differ in length"):
        promptopt.optimize(TEXTS, LABELS[:-1], settings=settings)
    with pytest.raises(promptopt.UserError, match=r"Did you mean budget\.queries"):
        promptopt.optimize(TEXTS, LABELS, settings={"queries": 5})


MOODS = np.array(["sad", "glad"] * 12)
WRAPPERS = {
    "one against the rest": lambda model, texts: OneVsRestClassifier(model).fit(texts, MOODS),
    "voting": lambda model, texts: VotingClassifier([("own", model)]).fit(texts, MOODS),
    "calibrated": lambda model, texts: CalibratedClassifierCV(model, cv=2, ensemble=False).fit(texts, MOODS),
    "cross-validated": lambda model, texts: cross_val_predict(model, texts, MOODS, cv=2, method="predict_proba"),
    "plain numbers": lambda model, texts: model.fit(texts, (MOODS == "sad").astype(int)),
}


@pytest.fixture
def estimator(settings):
    given = settings | {"task.embedder": None, "budget.steps": 0, "run.dir": "run"}
    return lambda labels: promptopt.PromptClassifier(given | {"task.labels": labels})


def stored_labels(folder):
    splits = json.loads(Path(folder, "run-data.json").read_text())["splits"]
    return {(fields["text"].split()[0], label) for rows in splits.values() for fields, label in rows}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_numbers_take_the_right_names_or_none_whoever_passes_them(estimator, wrapper):
    texts = np.array([f"{mood} {text}" for mood, text in zip(MOODS, TEXTS, strict=False)])
    with pytest.raises(ValueError, match="pass the names in y"):
        WRAPPERS[wrapper](estimator(["sad", "glad"]), texts)
    assert not Path("run").exists()
    WRAPPERS[wrapper](estimator(["glad", "sad"]), texts)
    assert stored_labels("run") == {("sad", "sad"), ("glad", "glad")}


@pytest.mark.parametrize("labels", [["a", "b", "c"], [0, 1, 2]])
def test_one_class_against_the_rest_is_not_named_after_two_others(estimator, labels):
    with pytest.raises(promptopt.UserError, match="drop the wrapper"):
        OneVsRestClassifier(estimator(labels)).fit(TEXTS[:24], labels * 8)


def test_numbers_that_no_wrapper_makes_follow_the_listed_order(estimator):
    texts = [f"{mood} {text}" for mood, text in zip(MOODS, TEXTS, strict=False)]
    model = estimator(["sad", "glad"]).fit(texts, [1, 5] * 12)
    assert stored_labels("run") == {("sad", "sad"), ("glad", "glad")}
    found, none = model.predict(["sad", " "])
    assert found in (1, 5) and none is None and model.score(["sad", " "], [found, 1]) == 0.5
