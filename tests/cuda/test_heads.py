"""Heads, cheap steps and instructions on CUDA, against the CPU. These tests need a GPU."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import promptopt
from promptopt.runs.folder import RunFolder
from tests.tiny import MARKED, write_csv

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

TEXTS = [text for text, _ in MARKED[200:220]]


@pytest.fixture
def given(tiny):
    write_csv(Path("rows.csv"), MARKED[:60])
    write_csv(Path("pool.csv"), [row[:1] for row in MARKED[60:160]], ["text"])
    models = [f"task_lm.name={tiny('roberta')}", f"policy_lm.name={tiny('gpt2')}", f"task.embedder={tiny('bert')}"]
    return ["data.train=rows.csv", *models, "policy_lm.hidden=8", "budget.queries=1500", "device=cuda"]


def probabilities(run, device):
    return np.array([list(row.values()) for row in promptopt.load(run, device=device).predict_proba(TEXTS)])


def assert_same_on_both(run):
    np.testing.assert_allclose(probabilities(run, "cuda"), probabilities(run, "cpu"), atol=2e-3)


@pytest.mark.parametrize("family", ["roberta", "modernbert", "gpt2", "t5", "nli"])
def test_a_head_is_the_one_that_the_cpu_fits(cli, given, tiny, family):
    more = [f"task_lm.name={tiny(family)}", "task.verbalizer=fitted", "data.unlabelled=pool.csv", "budget.steps=0"]
    for device in ("cpu", "cuda"):
        cli("train", *given, *more, f"device={device}", f"run.dir={device}")
    np.testing.assert_allclose(probabilities("cuda", "cuda"), probabilities("cpu", "cpu"), atol=2e-3)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_cheap_steps_beside_several_readers_go_on_on_the_cpu(cli, given, tiny, precision):
    more = [f"task.readers=[{tiny('t5')},{tiny('nli')}]", "data.unlabelled=pool.csv", f"task_lm.precision={precision}"]
    cli("train", *given, *more, "run.dir=run")
    steps = RunFolder(Path("run")).result().steps
    assert_same_on_both("run")
    cli("resume", "run", "budget.queries=2500", "device=cpu")
    cli("resume", "run", "budget.queries=3500", "device=cuda")
    assert RunFolder(Path("run")).result().steps > steps > 2


def test_several_labels(cli, given):
    write_csv(Path("rows.csv"), [(text, label + ";so" * (len(text) % 2)) for text, label in MARKED[:60]])
    cli("train", *given, "task=multilabel", "run.dir=run")
    assert_same_on_both("run")


def test_a_run_is_updated_and_teaches_a_student(cli, given):
    cli("train", *given, "budget.steps=0", "run.dir=run")
    cli("update", "run", write_csv(Path("more.csv"), MARKED[160:180]), "run.dir=updated")
    cli("train", *given[1:], "data.teacher=updated", "data.unlabelled=pool.csv", "task.effort=fast", "run.dir=student")
    assert_same_on_both("student")
    options = ["--in-scope", "--explain", "--format=jsonl"]
    cpu, gpu = (cli("predict", "updated", "pool.csv", *options, f"device={each}").out for each in ("cpu", "cuda"))
    for first, second in zip(map(json.loads, cpu.splitlines()), map(json.loads, gpu.splitlines()), strict=True):
        assert (first["prediction"], first["nearest_1"]) == (second["prediction"], second["nearest_1"])


@pytest.mark.parametrize("adaptor", ["mlp", "lora"])
def test_an_instruction_is_learned(cli, given, tiny, adaptor):
    models = [f"{key}.name={tiny('long_instruct')}" for key in ("task_lm", "policy_lm")]
    more = ["prompt.style=instruction", "prompt.length=3", "search.prompts=2", "budget.steps=3"]
    cli("train", *given, *models, *more, f"policy_lm.adaptor={adaptor}", "run.dir=run")
    assert RunFolder(Path("run")).result().steps == 3
    assert_same_on_both("run")


def test_a_chat_request_is_learned(cli, given, tiny, monkeypatch):
    monkeypatch.setattr("promptopt.tasks.chat.ChatTask._better", lambda task, old, new, lead=0: new)
    more = [f"task_lm.name={tiny('long_instruct')}", "prompt.shots=2", "task.max_new_tokens=3", "budget.steps=3"]
    cli("train", *given, *more, "data.unlabelled=pool.csv", "run.dir=run")
    assert RunFolder(Path("run")).result().prompt
    assert_same_on_both("run")
