"""The CUDA path against the CPU's. These tests need a GPU."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import promptopt
from promptopt.data.examples import Example
from promptopt.models.backends import PlainBackend
from promptopt.models.fast import FastBackend
from promptopt.models.model import Decoding, Request
from promptopt.prompts.prompt import Prompt, Template
from tests.models.opened import opened
from tests.tiny import CAUSAL, MASKED, OTHERS, ROWS, SHORT_ROWS, write_csv

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

TEMPLATE = Template.parse("{text} {prompt} {mask} .")
INPUTS = [
    Prompt(p, TEMPLATE).render(Example({"text": text}, "")) for p in ("", "It was", "It is") for text, _ in ROWS[:6]
]


def on_both(folder):
    return [opened(folder, device=name, batch_tokens=None) for name in ("cpu", "cuda")]


def host_syncs(work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return [f"{each.filename}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message)]


@pytest.mark.parametrize("family", [*MASKED, *CAUSAL, *OTHERS, "t5"])
@pytest.mark.parametrize("words", [[" terrible", " great"], [" great", " not quite it"]])
def test_scores_are_the_cpus_in_every_precision(tiny, family, words):
    cpu, gpu = on_both(tiny(family))
    assert isinstance(gpu.loaded.backend, FastBackend if family in MASKED + CAUSAL else PlainBackend)
    for on_cpu, on_gpu in ((cpu.score, gpu.score), (cpu.estimate, gpu.estimate)):
        expected = on_cpu(INPUTS, words)
        for precision, tolerance in (("bf16", 0.3), ("tf32", 0.03), ("fp32", 1e-3)):
            np.testing.assert_allclose(on_gpu(INPUTS, words, precision), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("family", ["gpt2", "llama", "neox", "t5"])
@pytest.mark.parametrize("top_k", [1, 3])
def test_generations_are_the_cpus(tiny, family, top_k):
    requests = [Request(each, 3, seed) for seed, each in enumerate(INPUTS)]
    expected, found = (lm.generate(requests, Decoding(top_k, "", 6, False)) for lm in on_both(tiny(family)))
    assert found == expected and any(map(any, found))


def test_sampling_a_longer_prompt_takes_no_more_host_syncs(problem):
    def syncs(length):
        built = problem("device=cuda", f"prompt.length={length}")
        policy = built.shortlist.policy(built.shortlist.vocabulary())
        return host_syncs(lambda: policy.sample(4, torch.Generator()))

    assert syncs(8) == syncs(2) != []


@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("roberta", []),
        ("roberta", ["learner=ppo", "task.words=auto", "task.calibrate=auto", "search.layouts=true"]),
        ("roberta", ["learner=reinforce", "prompt.fluent=true", "task_lm.precision=tf32"]),
        ("gpt2", ["prompt.init=It was", "task_lm.precision=bf16"]),
        ("t5", []),
    ],
)
def test_a_run_goes_on_and_is_used_on_either_device(cli, quick, tiny, family, more):
    cli("train", *quick, f"task_lm.name={tiny(family)}", "device=cuda", "budget.queries=3000", *more, "run.dir=run")
    cli("resume", "run", "budget.queries=3500", "device=cpu")
    cli("resume", "run", "budget.queries=4000", "device=cuda")
    assert 3500 < json.loads(Path("run/result.json").read_text())["queries"] <= 4000
    texts = [text for text, _ in SHORT_ROWS]
    cpu, gpu = (promptopt.load("run", device=device).predict_proba(texts) for device in ("cpu", "cuda"))
    assert gpu == [pytest.approx(row, abs=1e-3) for row in cpu]


@pytest.mark.parametrize("mode", ["single", "per_input"])
def test_style_transfer(cli, tiny, mode):
    data = write_csv(Path("styles.csv"), SHORT_ROWS)
    models = [f"{key}={tiny('gpt2')}" for key in ("task_lm.name", "policy_lm.name", "task.perplexity_model")]
    task = ["task=style", f"data.train={data}", "task.target=positive", "task.samples=3", "task.max_new_tokens=4"]
    more = [f"task.content_model={tiny('roberta')}", f"prompt.mode={mode}", "budget.queries=200", "search.prompts=4"]
    cli("train", *task, *models, *more, "search.examples=2", "device=cuda", "run.dir=run")
    reported = json.loads(Path("run/result.json").read_text())["metrics"]["test"]["reward"]
    assert json.loads(cli("eval", "run", "device=cpu", "--json").out)["metrics"]["reward"] == pytest.approx(
        reported, abs=0.1
    )
