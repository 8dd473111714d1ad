import runpy
from pathlib import Path

import pytest

import promptopt
from promptopt.runs.folder import RunFolder
from tests.tiny import ROOT, ROWS

TEXTS = ["Fine, really.", "<mask> </s> [MASK] 😀", " ".join(text for text, _ in ROWS[:40])]


def assert_same_probabilities(cli):
    cli("export", "run", "--format", "onnx", "--output", "onnx")
    classify = runpy.run_path(ROOT / "docs" / "examples" / "with_onnx.py")["classify"]
    wanted = [pytest.approx(each, abs=1e-3) for each in promptopt.load("run").predict_proba(TEXTS)]
    assert classify(TEXTS) == wanted and classify(TEXTS[:1]) == wanted[:1]


def test_a_head_with_an_embedder(cli, models, opinions, tiny):
    small = [f"task_lm.name={tiny('roberta', 1)}", f"task.embedder={tiny('bert', 1)}"]
    cli("train", *models, *small, f"data.unlabelled={opinions}", "task.labels=[bad,good]", "run.dir=run")
    assert RunFolder(Path("run")).export().head.embedder
    assert_same_probabilities(cli)
    assert "already exists" in cli("export", "run", "--format", "onnx", "--output", "onnx", code=2).err


def test_calibrated_synonyms_of_a_causal_model(cli, quick, tiny):
    words = ["task.words=[[bad,terrible],great]", "task.calibrate=true", "task.template={prompt} {text} {mask}"]
    cli("train", *quick, f"task_lm.name={tiny('gpt2', 1)}", *words, "budget.queries=100", "run.dir=run")
    assert_same_probabilities(cli)


def test_a_label_word_of_several_tokens_is_refused_and_nothing_is_written(cli, quick):
    cli("train", *quick, "task.words=[so terrible,great]", "budget.steps=0", "run.dir=run")
    before = set(Path("run").iterdir())
    assert (
        "has several" in cli("export", "run", "--format", "onnx", code=2).err and set(Path("run").iterdir()) == before
    )
