"""What a program that was written against release e2b27d9 relies on, when it leaves every choice to promptopt."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest

import promptopt
from tests.release import defaults, stored, traces
from tests.tiny import SHORT_ROWS

PROGRAMS = traces.HERE / "programs"
EXPECTED = json.loads((traces.HERE / "expected" / "e2b27d9" / "defaults.json").read_text())


@pytest.fixture(autouse=True)
def default_models(own_folders):
    traces.prepare()
    with defaults.default_models():
        yield


def assert_has_shape(found, wanted, place=""):
    if isinstance(wanted, dict):
        assert isinstance(found, dict) and set(wanted) <= set(found), place
        for key, value in wanted.items():
            assert_has_shape(found[key], value, f"{place}.{key}")
    elif isinstance(wanted, list):
        assert isinstance(found, list) and len(found) >= len(wanted), place
        for each, value in zip(found, wanted, strict=False):
            assert_has_shape(each, value, f"{place}[0]")
    else:
        assert wanted in (None, found), place


@pytest.mark.parametrize("name", defaults.COMMANDS)
def test_a_default_command_writes_what_programs_read(name):
    found, wanted = defaults.run_and_describe(name), EXPECTED[name]
    assert set(wanted["files"]) <= set(found["files"]) and found["fixed"] == wanted["fixed"]
    for command, columns in wanted["columns"].items():
        assert found["columns"][command][: len(columns)] == columns
    # A list of predicted labels may be empty.
    if name == "multilabel":
        wanted["shapes"]["predict"]["prediction"] = []
    assert_has_shape(found["shapes"], wanted["shapes"])

    result, export = defaults.read("run", "result.json"), defaults.read("run", "prompt.json")
    assert result["prompt"] == export["prompt"] == result["candidates"][0]["prompt"]
    assert traces.command("export", "run") == Path("run/prompt.txt").read_text(encoding="utf-8")
    assert result["steps"] == len(defaults.read("run", "metrics.jsonl"))
    if name == "no_labels":
        assert not result["metrics"] and export["head"]["labelled_rows"] == 0
    else:
        defaults.check_scores("run", predicts_as_reported=name != "classify")

    Path("prompt.json").write_text(traces.command("export", "run", "--format", "json"), encoding="utf-8")
    probabilities = promptopt.load("run").predict_proba(stored.TEXTS)
    assert promptopt.load("prompt.json").predict_proba(stored.TEXTS) == list(map(pytest.approx, probabilities))
    if name in ("classify", "classify_with_test", "no_labels"):
        check_without_promptopt(export)


def check_without_promptopt(export):
    """The released example gives what the export's released fields mean to promptopt."""
    program = runpy.run_path(str(PROGRAMS / "without_promptopt.py"))
    sample, embedded = (defaults.read(stored.FOLDER / name, "prompt.json") for name in ("head", "thresholds"))
    sample["head"]["embedder"] = embedded["head"]["embedder"]  # The first sample's did not join its head.
    with_head = released_part(export, sample)
    for function, part in {"with_head": with_head, "with_words": with_head | {"head": None}}.items():
        Path("part.json").write_text(json.dumps(part))
        wanted = promptopt.load("part.json").predict_proba(traces.TEXTS)
        assert [program[function](text) for text in traces.TEXTS] == [pytest.approx(row, abs=1e-3) for row in wanted]


def released_part(found, sample):
    return {
        key: released_part(value, sample[key]) if key in ("head", "embedder") and value else value
        for key, value in found.items()
        if key in sample
    }


def test_the_estimator_gives_the_labels_as_they_were_given():
    texts, labels = zip(*SHORT_ROWS[:30], strict=True)
    estimator = promptopt.PromptClassifier().fit(list(texts), [label == "positive" for label in labels])
    probabilities = estimator.predict_proba(traces.TEXTS)
    assert estimator.classes_.tolist() == [False, True] and isinstance(estimator.classifier_, promptopt.Classifier)
    assert probabilities.shape == (3, 2) and np.allclose(probabilities.sum(1), 1)
    assert estimator.predict(traces.TEXTS).tolist() == probabilities.argmax(1).astype(bool).tolist()


@pytest.mark.parametrize("more", [[], [f"task.reward={PROGRAMS / 'research.py'}:worst_class"]])
def test_the_released_example_of_a_learner_learns(more):
    learner = f"learner={PROGRAMS / 'research.py'}:BestOfBatch"
    traces.command("train", "task=classify", "data.train=rows.csv", learner, "budget.steps=2", "run.dir=run", *more)
    assert [step["loss"] > 0 for step in defaults.read("run", "metrics.jsonl")] == [True, True]
