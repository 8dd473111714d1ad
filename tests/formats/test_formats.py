"""Whatever a release stored still opens. make.py wrote the folders here."""

import json
import shutil
from pathlib import Path

import pytest

import promptopt
from promptopt.models.endpoint.journal import Journal
from promptopt.pretrained import find
from promptopt.runs.folder import RunFolder
from tests.formats.make import cached_score


@pytest.fixture(params=sorted(Path(__file__).parent.glob("v*")), ids=lambda path: path.name)
def stored(request):
    """A copy in the working folder, beside the tiny models that it was made with."""
    for folder in (request.param, Path(__file__).parents[1] / "release" / "models"):
        shutil.copytree(folder, ".", dirs_exist_ok=True)
    models = {"task_lm": "roberta", "policy_lm": "gpt2"}
    revisions = {key: find(name, None, key).revision for key, name in models.items()}
    revisions |= {"task.content_model": revisions["task_lm"], "task.perplexity_model": revisions["policy_lm"]}
    for path in Path().rglob("run.json"):
        own = revisions | ({"task_lm": revisions["policy_lm"]} if path.parent.name == "style" else {})
        path.write_text(json.dumps(json.loads(path.read_text()) | {"revisions": own}))


@pytest.mark.parametrize("run", ["sweep/0", "sweep/1"])
def test_a_stored_run_exports_predicts_and_goes_on(stored, cli, run):
    result, steps = json.loads(Path(run, "result.json").read_text()), Path(run, "metrics.jsonl").read_text()
    classifier = promptopt.load(f"{run}/prompt.json")
    rows = [json.loads(line) for line in Path(run, "predictions.jsonl").read_text().splitlines()]
    texts = [row["fields"]["text"] for row in rows]
    assert classifier.prompt == result["prompt"] and len(rows) == result["metrics"]["test"]["examples"]
    assert classifier.predict(texts) == [row["prediction"] for row in rows]
    assert classifier.predict_proba(texts) == [pytest.approx(row["probabilities"], abs=1e-4) for row in rows]
    assert cli("export", run, "--top", 20).out.splitlines() == [each["prompt"] for each in result["candidates"]]
    line = json.loads(cli("eval", run, "--json").out)
    assert line["metrics"] | {"examples": line["examples"]} == pytest.approx(result["metrics"]["test"])
    assert "damaged" not in cli("resume", run, "budget.steps=4").err
    now = [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
    assert len(now) == 4 and [each["seconds"] for each in now[:2]] == [
        json.loads(s)["seconds"] for s in steps.splitlines()
    ]


def test_a_stored_sweep_reports(stored, cli):
    cli("report", "sweep")
    cli("report", "sweep/0")
    assert "learner=ppo" in Path("sweep/report.html").read_text(encoding="utf-8")
    assert Path("sweep/0/prompt.txt").read_text().strip() in Path("sweep/0/report.html").read_text(encoding="utf-8")


def test_a_stored_style_run_predicts_reports_and_goes_on(stored, cli):
    outputs, generator = RunFolder(Path("style")).outputs(), promptopt.load("style/prompt.json")
    texts = [each.fields["text"] for each in outputs]
    assert texts and generator.prompts(texts) == [each.prompt for each in outputs]
    assert generator.predict(texts) == [each.prediction for each in outputs]
    cli("report", "style")
    assert "held-out accuracy" in Path("style/report.html").read_text(encoding="utf-8")
    steps = RunFolder(Path("style")).steps()
    assert "damaged" not in cli("resume", "style", "budget.steps=3").err
    assert len(steps) == 2 and RunFolder(Path("style")).steps()[:-1] == steps


def test_a_stored_journal_answers(stored):
    assert Journal(Path("replies.jsonl")).entries == {"key": ([-1, -2], 9)}


def test_a_stored_cache_answers(stored):
    assert cached_score(Path("cache"), otherwise=9) == 0.25
