import inspect
import json
from pathlib import Path

import datasets
import pandas as pd
import pytest

import promptopt
from tests.tiny import SHORT_ROWS

TEXTS, LABELS = map(list, zip(*SHORT_ROWS, strict=True))


@pytest.fixture
def settings(tiny):
    return {"task_lm.name": tiny("roberta"), "policy_lm": {"name": tiny("gpt2")}, "budget.queries": 300}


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
    common = {"predict": f"({asking})", "answers": f"({asking}, explain=False)", "save": "(self, path)"}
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
