"""`budget.minutes` holds for every recipe. The clock is made up, and moves only as the models read tokens."""

import time
from pathlib import Path

import pytest
import torch

from promptopt.deadline import Deadline, check_time
from promptopt.runs.folder import RunFolder
from tests.tiny import MARKED, write_csv


@pytest.fixture
def clock(monkeypatch):
    now = [1.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return now


def test_an_attempt_stops_at_its_share_of_the_time_and_is_listed(clock):
    deadline = Deadline(2)
    deadline.begin("final evaluation")
    with deadline.attempt("the long stage", 0.5):
        while True:
            check_time()
            clock[0] += 1
    with deadline.attempt("the short stage"):
        check_time(50)
    check_time(1000)
    assert deadline.seconds == 57 and deadline.left_out == ["the long stage"]


@pytest.mark.parametrize(("cached", "least", "most"), [(0, 40, 60), (8, 45, 68), (1000, 1000, 1000)])
def test_as_many_rows_as_fit_are_read_even_if_the_first_were_cached(clock, cached, least, most):
    deadline = Deadline(2)
    deadline.begin("final evaluation")
    read = set(range(cached))

    def work(count):
        for row in sorted(set(range(count)) - read):
            check_time()
            clock[0] += 1
            read.add(row)
        return count

    count = deadline.as_many_as_fit("rows", 1000, work, 0.5, 8)
    assert least <= count <= most and deadline.seconds <= 57
    assert deadline.left_out == ([f"{1000 - count} of the 1,000 rows"] if count < 1000 else [])


RECIPES = {
    "head": "task_lm.name={roberta} task.embedder={bert} data.unlabelled=pool.csv",
    "taught": "task_lm.name={roberta} task.embedder={bert} data.unlabelled=pool.csv task.verbalizer=words",
    "words": "task_lm.name={gpt2} task.verbalizer=words task.words=auto prompt.init=so",
    "instruction": "task_lm.name={long_gpt2} prompt.style=instruction policy_lm.name={long_gpt2} prompt.length=5",
    "style": "task=style task.target=positive task_lm.name={gpt2} task.content_model={roberta} task.max_new_tokens=4 "
    "task.perplexity_model={gpt2} task.samples=3",
}


# Reading all the examples for its judge would take longer than the limit.
RECIPES["long_style"] = RECIPES["style"] + " data.train=long.csv"


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_run_ends_in_time_with_a_score_and_says_what_it_left_out(cli, tiny, clock, monkeypatch, recipe):
    def slow_norm(states, *rest, real=torch.nn.functional.layer_norm, **named):
        clock[0] += states[..., 0].numel() / 400
        return real(states, *rest, **named)

    write_csv(Path("rows.csv"), MARKED[:60])
    long = [(" ".join(text for text, _ in MARKED[at % 97 :: at // 97 + 11][:8]), "ab"[at % 2]) for at in range(1300)]
    write_csv(Path("long.csv"), [(text, label.replace("a", "positive")) for text, label in long])
    write_csv(Path("test.csv"), MARKED[60:200])
    write_csv(Path("pool.csv"), [(text,) for text, _ in MARKED[200:]], ["text"])
    models = {name: tiny(name) for name in ("roberta", "bert", "gpt2", "long_gpt2")}
    settings = ["data.train=rows.csv", "data.test=test.csv", f"policy_lm.name={tiny('gpt2')}", "policy_lm.hidden=8"]
    settings += ["budget.minutes=2", "task_lm.batch_tokens=256", "task_lm.precision=fp32", "device=cpu", "run.dir=run"]
    monkeypatch.setattr(torch.nn.functional, "layer_norm", slow_norm)
    cli("train", *settings, *RECIPES[recipe].format(**models).split())
    result = RunFolder(Path("run")).result()
    assert 60 < result.waited_seconds <= 1.15 * 120
    scored = result.metrics["test"].examples
    assert result.stop_reason == "minutes" and scored >= 4 and result.metrics["dev"].examples >= 4
    assert scored == RunFolder(Path("run")).manifest().data_rows["test"] or "test rows to score" in result.warnings[-1]
    assert recipe != "long_style" or "examples of the style judge" in result.warnings[-1]
