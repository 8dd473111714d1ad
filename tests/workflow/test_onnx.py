import runpy
from pathlib import Path

import pytest
import torch

import promptopt
from promptopt.runs.folder import RunFolder
from tests.tiny import ROOT, ROWS

TEXTS = ["Fine, really.", "<mask> </s> [MASK] 😀", " ".join(text for text, _ in ROWS[:40])]


def assert_same_probabilities(cli):
    cli("export", "run", "--format", "onnx", "--output", "onnx")
    classify = runpy.run_path(ROOT / "docs" / "examples" / "with_onnx.py")["classify"]
    wanted = [pytest.approx(each, abs=1e-3) for each in promptopt.load("run").predict_proba(TEXTS)]
    assert classify(TEXTS) == wanted and classify(TEXTS[:1]) == wanted[:1]


def test_int8_is_written_only_if_the_predictions_agree(cli, models, opinions, tiny, monkeypatch):
    small = [f"task.embedder={tiny('bert', 1)}", "task.effort=fast", "budget.steps=0"]
    cli("train", *models, *small, f"data.unlabelled={opinions}", "task.labels=[bad,good]", "run.dir=run")
    # Tracing takes most of the time, so the second export reuses the first one's graph.
    programs = []
    export = torch.onnx.export

    def traced_once(*arguments, **options):
        programs.append(programs[0] if programs else export(*arguments, **options))
        return programs[0]

    monkeypatch.setattr(torch.onnx, "export", traced_once)
    assert "keep their prediction" in cli("export", "run", "--format", "onnx", "--int8", "--output", "onnx").err
    assert b"MatMulNBits" in Path("onnx/model.onnx").read_bytes()
    monkeypatch.setattr("promptopt.workflows.onnx.AGREEMENT", 1.01)
    assert "nothing was written" in cli("export", "run", "--format", "onnx", "--int8", code=1).err
    assert not Path("run/onnx").exists()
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


def test_a_head_over_every_kind_of_reader(cli, models, opinions, tiny):
    small = [f"task_lm.name={tiny('roberta', 1)}", f"task.embedder={tiny('bert', 1)}", "budget.steps=0"]
    readers = f"task.readers=[{tiny('t5', 1)},{tiny('deberta', 1)}]"
    cli("train", *models, *small, readers, f"data.unlabelled={opinions}", "task.labels=[bad,good]", "run.dir=run")
    assert len(RunFolder(Path("run")).export().head.readers) == 4
    assert_same_probabilities(cli)
