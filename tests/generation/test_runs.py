"""Generation tasks through the commands."""

import csv
import io
import json
from pathlib import Path

import pytest
import torch

import promptopt
from promptopt.config.compose import compose
from promptopt.models.local import LocalLM
from promptopt.models.model import source_text
from promptopt.runs.folder import RunFolder
from promptopt.tasks.generator import Generation
from tests.tiny import SHORT_ROWS, write_csv

STYLE_SCORES = ["joint", "content", "style", "fluency", "perplexity", "reward"]


def train(cli, *overrides, name="run"):
    finished = cli("train", *overrides, f"run.dir={name}")
    return finished, json.loads(Path(name, "result.json").read_text())


def check_use(cli, result, headline):
    """`eval`, `predict` from the export alone, and the API all give what the run reported."""
    stored = RunFolder(Path("run")).predictions()
    line = json.loads(cli("eval", "run", "--json", "--save", "saved.jsonl").out)
    assert line["metrics"][headline] == pytest.approx(result["metrics"]["test"][headline])
    saved = [json.loads(each) for each in Path("saved.jsonl").read_text().splitlines()]
    assert [each["prediction"] for each in saved] == [each.prediction for each in stored]
    Path("export.json").write_text(cli("export", "run", "--format", "json").out)
    texts = [each.fields["text"] for each in stored]
    write_csv(Path("new.csv"), [[text] for text in texts], ["text"])
    rows = [json.loads(each) for each in cli("predict", "export.json", "new.csv", "--format", "jsonl").out.splitlines()]
    assert [row["prediction"] for row in rows] == [each.prediction for each in stored]
    assert promptopt.load("run").predict(texts) == [each.prediction for each in stored]
    assert any(each.prediction for each in stored)
    cli("report", "run")
    assert "paired by input" in Path("run/report.html").read_text()
    return rows, stored


@pytest.mark.parametrize("fitted", [False, True])
def test_style_transfer(cli, style, tiny, fitted):
    finished, result = train(cli, *style, "task.manual=So", *([] if fitted else [f"task.judge={tiny('judge')}"]))
    assert list(result["metrics"]["test"])[1:] == STYLE_SCORES and result["queries"] <= 100
    assert set(result["gains"]) == {"empty", "manual", "random"}
    lead = result["metrics"]["test"]["joint"] - result["baselines"]["empty"]["test"]["joint"]
    assert result["gains"]["empty"]["mean"] == pytest.approx(lead)
    assert ("held-out accuracy" in finished.out) == fitted and "judged by perplexity" in finished.out
    _, stored = check_use(cli, result, "joint")
    assert {each.fields["text"] for each in stored} <= {text for text, label in SHORT_ROWS if label == "negative"}


@pytest.mark.parametrize("family", ["gpt2", "t5", "chat"])
def test_generate(cli, generate, tiny, family):
    _, result = train(
        cli, *generate, f"task_lm.name={tiny(family)}", "task.top_k=3", "task.stop=", "prompt.style=words"
    )
    assert list(result["metrics"]["test"])[1:] == ["chrf", "exact_match", "token_f1", "rouge_l"]
    _, stored = check_use(cli, result, "chrf")
    assert all(each.reference == " ".join(each.fields["text"].split()[:2]) for each in stored)


@pytest.mark.parametrize("family", ["t5", "chat"])
def test_seq2seq_and_chat_models_classify(cli, quick, tiny, family):
    _, result = train(
        cli, *quick, f"task_lm.name={tiny(family)}", "budget.queries=300", "task.words=null", "prompt.style=words"
    )
    export = json.loads(cli("export", "run", "--format", "json").out)
    assert (export["kind"], export["chat"]) == (("seq2seq", False) if family == "t5" else ("causal", True))
    stored = RunFolder(Path("run")).predictions()
    found = promptopt.load("run").predict_proba([each.fields["text"] for each in stored])
    assert found == [pytest.approx(each.probabilities, abs=1e-4) for each in stored]
    assert json.loads(cli("eval", "run", "--json").out)["metrics"]["accuracy"] == result["metrics"]["test"]["accuracy"]


@pytest.mark.parametrize("more", [["learner=ppo"], ["search.race=0", "search.validate_every=3", "prompt.fluent=true"]])
def test_a_prompt_for_each_input(cli, style, more):
    finished, result = train(cli, *style, "prompt.mode=per_input", "search.propose=false", *more)
    assert result["per_input"] and "A prompt for each input" in finished.out
    rows, stored = check_use(cli, result, "joint")
    assert [row["prompt"] for row in rows] == [each.prompt for each in stored]
    assert len({each.prompt for each in stored}) > 1
    assert "--format json exports the policy" in cli("export", "run").err


def test_the_race_takes_fresh_draws_and_no_gradient(cli, style, monkeypatch):
    seeds, generate = [], LocalLM.generate

    def watched(lm, requests, decoding):
        hook = lm.loaded.model.transformer.ln_f.register_forward_hook(lambda *_: seeds.append(torch.is_grad_enabled()))
        seeds.extend((source_text(request.input), request.seed) for request in requests)
        with hook:
            return generate(lm, requests, decoding)

    monkeypatch.setattr(LocalLM, "generate", watched)
    monkeypatch.setattr(Generation, "outputs", lambda self, pairs: ["Fine."] * len(pairs))
    cli("train", *style, "search.propose=false")
    by_text = {}
    for text, seed in (each for each in seeds if isinstance(each, tuple)):
        by_text.setdefault(text, set()).add(seed)
    assert False in seeds and True not in seeds and max(map(len, by_text.values())) == 2


def test_the_result_is_never_worse_on_dev_than_the_starting_prompt(cli, generate):
    # Dev's references are the starting prompt's own outputs, so whatever wins on train is worse there.
    write_csv(Path("new.csv"), [(text, "?") for text, _ in SHORT_ROWS[30:36]], ("question", "answer"))
    asking = [each for each in generate if not each.startswith("data.")]
    cli("eval", *asking, "task.stop=", "data.test=new.csv", "--prompt", "It was", "--save", "said.jsonl")
    said = [json.loads(line) for line in Path("said.jsonl").read_text().splitlines()]
    write_csv(Path("dev.csv"), [(each["fields"]["text"], each["prediction"]) for each in said], ("question", "answer"))
    # Without a race, the only finalist is its last greedy prompt, which a large rate takes far from the start.
    straying = ["search.race=0", "search.validate_every=1000", "learner.lr=0.1", "budget.steps=5"]
    _, result = train(cli, *generate, *straying, "data.dev=dev.csv", "prompt.init=It was", "task.stop=")
    assert result["prompt"] == "It was" and len(result["candidates"]) == 2
    assert result["metrics"]["dev"]["chrf"] == result["baselines"]["init"]["dev"]["chrf"] == 100


def test_the_papers_recipe(cli, style):
    paper = compose({"task": "yelp_to_positive", "experiment": "paper"})
    assert (paper.task.samples, paper.task.groups, paper.search.prompts, paper.search.examples) == (32, 4, 4, 2)
    assert (paper.learner.reward_scale, paper.learner.reward_shift, paper.policy_lm.logit_bias) == (100, -20, -10)
    assert (paper.policy_lm.top_k, paper.search.validate_every, paper.task_lm.name) == (50, 50, "distilbert/distilgpt2")
    _, result = train(cli, *style, "experiment=paper", "budget.steps=3")
    steps = RunFolder(Path("run")).steps()
    assert [step.queries for step in steps] == [8, 16, 24] and result["stop_reason"] == "steps"


def test_ready_made_outputs_with_references_and_empty_lines(cli, style, tiny):
    Path("yelp").mkdir()
    texts = ["the soup was cold.", "we waited, and waited."]
    Path("yelp/negative.test.txt").write_text("\r\n".join(texts))
    Path("yelp/negative.test.reference.txt").write_text("the soup was very hot.\nwe sat down at once.\n")
    task = ["task=yelp_to_positive", "data.dir=yelp", f"task.judge={tiny('judge')}", *style[5:7], "task_lm.name=absent"]

    def scores(content, *more):
        Path("outputs.txt").write_text(content)
        return json.loads(cli("eval", *task, *more, "--outputs", "outputs.txt", "--json").out)

    assert scores("\n".join(texts))["metrics"]["content"] == pytest.approx(100, abs=0.01)
    half = scores("the soup was very hot.\n\n")["metrics"]
    assert (half["bleu"], half["bertscore"]) == pytest.approx((50, 50), abs=0.01)
    empty = scores("\n\n", f"task.fluency_model={tiny('judge')}")
    assert empty["metrics"].pop("perplexity") > 1 and set(empty["metrics"].values()) == {0}
    assert empty["judges"]["fluency"] == tiny("judge")
    Path("outputs.txt").write_text("one\n")
    assert "one for each of the 2 test rows" in cli("eval", *task, "--outputs", "outputs.txt", code=2).err


def test_a_fitted_judge_stays_the_judge_of_new_unlabelled_data(cli, style):
    _, result = train(cli, *style, "budget.steps=1")
    Path("new.txt").write_text("The soup, alas, was cold.\nNo.\n")
    line = json.loads(cli("eval", "run", "data.test=new.txt", "--json").out)
    assert (line["examples"], line["judges"]) == (2, result["judges"])
    assert len(list(Path("run").glob("*-eval-*.jsonl"))) == 1


def test_a_sweep_pools_the_headline(cli, generate):
    table = cli("train", "-m", *generate, "budget.steps=1", "task.stop=", "seed=0,1", "hydra.sweep.dir=sweep").out
    cli("report", "sweep")
    (row,) = csv.DictReader(io.StringIO(Path("sweep/report.csv").read_text()))
    scores = [RunFolder(Path("sweep", job)).result().metrics["test"].scores["chrf"] for job in "01"]
    assert float(row["chrf_mean"]) == pytest.approx(sum(scores) / 2, abs=1e-5)
    assert f"{sum(scores) / 2:.1f} ±" in table and "chrF" in Path("sweep/report.html").read_text()


def test_the_api_gives_a_generator(small):
    settings = dict(each.split("=") for each in small) | {"task": "generate", "budget.steps": 1}
    learned = promptopt.optimize([text for text, _ in SHORT_ROWS[:12]], ["yes", "no"] * 6, settings=settings)
    assert isinstance(learned, promptopt.Generator) and learned.prompts(["Hm."]) == [learned.prompt]
    with pytest.raises(promptopt.UserError, match="not a Classifier"):
        promptopt.Classifier(learned.run_dir)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["task.target=null"], "needs task.target"),
        (["task.target=formal"], "the styles in the data are 'negative', 'positive'"),
        (["task.judge={judge}", "task.judge_label=happy"], "one of: NEGATIVE, NEUTRAL, POSITIVE"),
        (["task.judge={roberta}"], "not a text classifier"),
        (["task.content_model={gpt2}"], "must be an encoder"),
        (["task.perplexity_model={roberta}"], "must be a causal model"),
        (["task_lm.name={roberta}"], "cannot generate"),
        (["task.template={{prompt}} {{text}} {{label}}"], "only slot"),
        (["task.reward=a.py:f"], "is for task=classify or custom"),
        (["task.source=positive"], "nothing to change"),
        (["task.top_k=1"], "all samples are the same"),
        (["task=generate", "experiment=paper"], "no recipe"),
        (["task=classify", "task.target=null", "prompt.mode=per_input"], "is for task=style"),
    ],
)
def test_mistakes_are_caught_before_weights_load(cli, style, tiny, more, message, monkeypatch):
    monkeypatch.delattr("promptopt.pretrained.Pretrained.load")
    models = {name: tiny(name) for name in ("judge", "roberta", "gpt2")}
    assert message in cli("train", *style, *(each.format(**models) for each in more), code=2).err


def test_a_tuned_sweep_shows_its_best_score_on_that_scores_own_scale(cli, generate):
    tuning = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=1", "prompt.length=2,3", "hydra.sweep.dir=sweep"]
    out = cli("train", "-m", *generate, "budget.steps=1", "task.stop=", *tuning).out
    score = RunFolder(Path("sweep/0")).result().metrics["dev"].scores["chrf"]
    assert score > 0 and f"with a dev score of {score:.1f}:" in out
