"""Whole runs with a fitted verbalizer, on tiny models."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import promptopt
from promptopt.config.compose import compose
from promptopt.data.examples import Example
from promptopt.heads import ridge
from promptopt.models.local import LocalLM
from promptopt.prompts.prompt import Prompt, Template
from promptopt.runs.folder import RunFolder
from tests.endpoint.servers import MadeUp, Proxy
from tests.models.opened import opened
from tests.tiny import MARKED, ROWS, SHORT_ROWS, write_csv

TEXTS = [text for text, _ in MARKED[200:210]]


def evaluated(cli, *arguments):
    return json.loads(cli("eval", *arguments, "--json").out.splitlines()[0])


@pytest.mark.parametrize(
    ("overrides", "recipe", "reason"),
    [
        ({}, "head", "local model"),
        ({"task": "sst2", "task.verbalizer": "fitted"}, "head", "task.verbalizer=fitted"),
        ({"task": "sst2"}, "words", "task.verbalizer=words"),
        ({"task": "messages"}, "taught", "can label more rows"),
        ({"experiment": "paper"}, "paper", "experiment=paper"),
        ({"search.objective": "gap"}, "head", "local model"),
        ({"search.lenient_start": "false"}, "head", "local model"),
        ({"search.examples": "2"}, "head", "local model"),
        ({"experiment": "taught", "data.unlabelled": "texts.csv"}, "taught", "task.verbalizer=words"),
        ({"task_lm.url": "http://localhost:1/v1", "task_lm.name": "m"}, "chat", "chat model"),
        ({"task_lm.url": "http://localhost:1/v1", "task_lm.name": "m", "prompt.style": "words"}, "words", "endpoint"),
    ],
)
def test_each_recipe_names_the_setting_that_chose_it(overrides, recipe, reason):
    settings = compose({"task": "classify"} | overrides)
    assert settings.recipe.name == recipe and reason in settings.recipe.reason
    assert (settings.task.verbalizer == "fitted") == (recipe == "head")


@pytest.mark.parametrize("family", ["roberta", "t5", "chat", "nli"])
def test_every_way_of_scoring_agrees_with_the_run(cli, train, fitted, tiny, family):
    more = [f"task_lm.name={tiny(family)}", "data.test=test.csv", "task.manual=It was", "budget.queries=700"]
    finished, result, export = train(*fitted, *more, "prompt.style=words")
    assert result.queries <= 700
    assert not export.head.includes_test and "fitted head" in finished.out and "Recipe: head" in finished.err
    assert evaluated(cli, "run")["metrics"] == result.metrics["test"].scores
    assert evaluated(cli, "run", "--prompt", "It was")["metrics"] == result.baselines["manual"]["test"].scores
    plain = evaluated(cli, "run", "task.verbalizer=words")
    assert (plain["metrics"], plain["reading"]) == (result.baselines["plain"]["test"].scores, "calibrated label words")
    stored = RunFolder(Path("run")).predictions()
    found = promptopt.load("run").predict_proba([row.fields for row in stored])
    assert found == [pytest.approx(row.probabilities, abs=1e-3) for row in stored]


@pytest.mark.parametrize("family", ["roberta", "albert", "gpt2", "neox", "t5"])
def test_a_state_times_the_output_layer_gives_the_models_logits(tiny, family):
    lm = opened(tiny(family))
    prompt, words = Prompt("It was", Template.parse("{text} {prompt} {mask}")), lm.whole_words()[:5]
    inputs = [prompt.render(Example({"text": text}, "")) for text in TEXTS]
    rows = lm.output_rows(words)
    logits, scores = lm.states(inputs) @ rows[:, :-1].T + rows[:, -1], lm.score(inputs, words)
    assert lm.has_states() and logits - logits[:, :1] == pytest.approx(scores - scores[:, :1], abs=1e-3)


def test_test_rows_join_the_fit_only_after_they_are_scored(cli, train, fitted, monkeypatch):
    sizes, fit = [], ridge.regress
    monkeypatch.setattr(ridge, "regress", lambda rows, *rest: sizes.append(len(rows)) or fit(rows, *rest))
    finished, result, export = train(*fitted)
    assert sizes == sorted(sizes) and set(sizes) == {42, 60}
    assert export.head.includes_test and export.head.labelled_rows == 60 and "test rows included" in finished.out
    sizes.clear()
    assert evaluated(cli, "run")["metrics"] == result.metrics["test"].scores and not sizes
    for again in ("data.max_test=1000", "data.train=rows.csv"):
        assert evaluated(cli, "run", again)["metrics"] == result.metrics["test"].scores and 60 not in sizes
    sizes.clear()
    assert evaluated(cli, "run", "data.test=test.csv")["examples"] == 30 and not sizes


def test_copies_of_a_row_count_once(train, fitted):
    write_csv(Path("rows.csv"), MARKED[:30] + [(text.upper(), label) for text, label in MARKED[:30]])
    assert train(*fitted, "budget.steps=1", "data.test=test.csv")[2].head.labelled_rows == 30


def test_given_words_stay_the_plain_prompts_words(cli, train, fitted):
    _, result, export = train(*fitted, "budget.steps=1", "task.words=[terrible,great]")
    alone = result.candidates[0]
    assert alone.words == {"negative": [" terrible"], "positive": [" great"]} and alone.offsets and not export.words
    assert list(result.baselines["plain"]) == ["test"] and result.candidates[0].dev == result.metrics["dev"]
    with Proxy(MadeUp()) as server:
        line = evaluated(cli, "run", f"task_lm.url={server.url}", "task_lm.name=made-up")
    assert "label words" in line["reading"] and server.answered


def test_an_edit_that_the_head_cannot_follow_is_refused(cli, train, fitted):
    _, _, export = train(*fitted, "budget.steps=0")
    readers = [each.model_copy(update={"weights": [row[:3] for row in each.weights]}) for each in export.head.readers]
    narrow = export.head.model_copy(update={"readers": readers})
    edits = [
        export.with_prompt("Other"),
        *(export.model_copy(update=u) for u in ({"labels": export.labels[::-1]}, {"head": narrow})),
    ]
    for edited in edits:
        Path("edited.json").write_text(edited.model_dump_json())
        assert "`head` was fitted for another" in cli("predict", "edited.json", "test.csv", code=2).err


def test_rows_of_the_fit_are_scored_by_leave_one_out(cli, train, fitted):
    labels = np.random.default_rng(0).permutation(["a", "b"] * 30)
    write_csv(Path("rows.csv"), [(text, label) for (text, _), label in zip(ROWS, labels, strict=False)])
    write_csv(Path("dev.csv"), [(text, label) for (text, _), label in zip(ROWS[60:], labels, strict=False)])
    _, result, _ = train(*fitted, "data.dev=dev.csv", "budget.steps=0")
    fitted_rows = promptopt.load("run").predict([text for text, _ in ROWS[:60]])
    assert result.metrics["dev"].scores["accuracy"] < min(0.7, (fitted_rows == labels).mean())
    assert evaluated(cli, "run")["metrics"] == result.metrics["dev"].scores


def test_the_pool_reaches_the_steps_but_test_texts_never_do(train, fitted, monkeypatch):
    read, estimate = set(), LocalLM.estimate
    monkeypatch.setattr(
        LocalLM,
        "estimate",
        lambda lm, inputs, *rest: read.update(x[0].text for x in inputs) or estimate(lm, inputs, *rest),
    )
    _, result, _ = train(*fitted, "data.test=test.csv", "data.unlabelled=pool.csv")
    labelled, tested = ({text for text, _ in rows} for rows in (MARKED[:60], MARKED[60:90]))
    pooled = {row["text"] for row in json.loads(Path("run/pool.json").read_text())["rows"]}
    assert (read - labelled) and (read - labelled) <= pooled and not pooled & tested and result.queries <= 1500


@pytest.mark.parametrize("reading", [[], ["task.verbalizer=words", "task.calibrate=true"]])
def test_no_steps_keeps_the_users_prompt_and_scores_it_as_eval_does(cli, train, fitted, reading):
    finished, result, _ = train(*fitted, *reading, "task.words=names", "prompt.init=It was so", "budget.steps=0")
    assert (result.prompt, result.steps) == ("It was so", 0) and "learning step" not in finished.err
    line = evaluated(cli, *fitted, *reading, "task.words=names", "--prompt", "It was so")
    assert (line["metrics"], line["reading"]) == (result.metrics["test"].scores, result.readings["learned"])


def test_only_the_default_embedder_may_be_missing(cli, train, fitted, monkeypatch):
    monkeypatch.setattr("promptopt.heads.models.DEFAULT_EMBEDDER", "./absent")
    assert "task.embedder" in cli("train", *fitted, "task.embedder=./absent", code=2).err
    finished, result, export = train(*fitted, "task.embedder=auto", "budget.steps=1")
    assert "without an embedder" in finished.err and export.head.kinds == ["state"]
    assert "without an embedder" in result.warnings[0]
    assert "without an embedder" not in cli("resume", "run", "budget.steps=2").err


def test_a_model_without_states_leaves_the_head_to_the_embedder(cli, train, fitted, monkeypatch):
    monkeypatch.setattr(LocalLM, "has_states", lambda lm: False)
    finished, result, export = train(*fitted, "budget.steps=1")
    assert export.head.kinds == ["embedding"] and "does not read with it" in finished.err
    assert evaluated(cli, "run")["metrics"] == result.metrics["test"].scores


def test_a_budget_too_small_to_learn_is_named_in_a_run_and_in_a_sweep(cli, train, fitted):
    finished = cli("train", "-m", *fitted, "budget.queries=1", "learner=fitted_q,random", "hydra.sweep.dir=sweep")
    (needed,) = re.findall(r"Job 0 learner=fitted_q took only 0 learning steps.*budget.queries=(\d+)", finished.out)
    assert f"budget.queries={needed}" in finished.err and "Job 1 learner=random took" not in finished.out
    assert RunFolder(Path("sweep/0")).result().queries <= 1
    assert train(*fitted, f"budget.queries={needed}")[1].steps >= 3


def test_a_prompt_that_says_one_thing_or_only_ties_a_baseline_is_warned_of(cli, quick, monkeypatch):
    monkeypatch.setattr(LocalLM, "score", lambda lm, inputs, *_: np.array([[0.0, 1.0]] * len(inputs)))
    err = cli("train", *quick, "budget.steps=1", "prompt.init=So").err
    assert "predicts 'positive' for every test row" in err and "the empty prompt (" in err
    assert "the starting prompt" in err


def test_behind_an_api_the_head_weighs_words_that_are_no_label_words(train, fitted):
    truth = dict(SHORT_ROWS)

    def upstream(path, body):
        label = next((truth[text] for text in truth if text in body["messages"][0]["content"]), "negative")
        top = {"Yes": -1.0 if label == "positive" else -3.0, "No": -2.0, "great": -5.0, "terrible": -5.0}
        listed = {"content": [{"top_logprobs": [{"token": token, "logprob": each} for token, each in top.items()]}]}
        return 200, {"choices": [{"message": {"content": "Yes"}, "logprobs": listed}], "usage": {"total_tokens": 1}}

    with Proxy(upstream) as server:
        data = write_csv(Path("short.csv"), SHORT_ROWS[:30])
        remote = [f"task_lm.url={server.url}", "task_lm.name=any", "task.verbalizer=fitted", "budget.steps=0"]
        _, result, _ = train(*fitted, *remote, f"data.train={data}", "task.embedder=null", "data.unlabelled=null")
        assert result.metrics["test"].scores["accuracy"] == 1 > result.baselines["plain"]["test"].scores["accuracy"]
        assert promptopt.load("run").predict(list(truth)[30:]) == list(truth.values())[30:]
