"""A whole kind of task, in this one file: a prompt should be as long as its row."""

import json
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import promptopt
from promptopt.data.examples import Example, Splits
from promptopt.data.loading import Loaded
from promptopt.predictor import Answer, Evaluation, Predictor
from promptopt.prompts.prompt import Prompt, Template, paired
from promptopt.runs.records import Metrics
from promptopt.search.evaluator import Objective, mean_reward
from promptopt.search.problem import Problem
from promptopt.search.reading import Reading
from promptopt.search.reporting import Reporting
from promptopt.search.stages import Course
from promptopt.search.state import Setup
from promptopt.tasks import TASKS
from promptopt.tasks.base import Plan, Task, ToScore

TEMPLATE = Template.unchecked("{text} {prompt}")


def closeness(pairs):
    return np.array([[-abs(len(prompt.text) - len(row.fields["text"]))] for prompt, row in pairs], float)


class Ruler(Predictor):
    def predict(self, rows):
        return [Answer(str(score)) for (score,) in closeness(paired(self.prompt, rows))]

    def evaluate(self, rows, split, advance=int):
        scores = closeness(paired(self.prompt, rows))[:, 0]
        return Evaluation(self.prompt.text, split, Metrics.of({"closeness": scores.mean()}, len(rows)), [], scores)

    def exported(self):
        return {"unit": "characters"}


class ToyReading(Reading):
    def predictor(self, prompt):
        return Ruler(prompt)


class ToyPlan(Plan):
    @contextmanager
    def load(self, context, journal=None):
        def search(setup):
            problem = Problem(context, setup or Setup(), TEMPLATE, Objective(closeness, mean_reward))
            return problem, ToyReading(
                context, TEMPLATE, problem.init, Reporting(context.splits, context.settings.data)
            )

        yield Course(search)


class Toy(Task):
    def read(self, data, task, tables, test_is_enough):
        rows = [Example({"text": f"{number:020}"}, "") for number in range(12)]
        return Loaded(Splits(rows[:4], rows[4:8], rows[8:], []), {}, [], [])

    def plan(self, settings, splits, revisions):
        return ToyPlan(None, TEMPLATE, 0)

    def open(self, export, prompt, lm, device):
        assert export.unit == "characters"
        return Ruler(prompt)

    def predictors(self, request):
        return (
            ToScore(Ruler(Prompt(text, TEMPLATE)))
            for text in request.prompts or [each.prompt for each in request.exports]
        )


@pytest.fixture
def trained(cli, tiny, monkeypatch):
    monkeypatch.setitem(TASKS, "toy", Toy())
    small = [f"policy_lm.name={tiny('gpt2')}", "policy_lm.hidden=8", "budget.queries=600", "device=cpu"]
    return cli("train", "task=classify", "task.kind=toy", *small, "run.dir=run")


def test_a_new_kind_of_task_trains_resumes_evaluates_predicts_and_reports(trained, cli):
    cli("resume", "run", "budget.queries=900")
    result = json.loads(Path("run/result.json").read_text())
    assert len(result["prompt"]) == 20 and 600 < result["queries"] <= 900 and "closeness" in trained.out
    assert result["metrics"]["test"]["closeness"] == 0 and result["gains"]["empty"]["mean"] == 20
    assert json.loads(cli("eval", "run", "--prompt", "four", "--json").out)["metrics"] == {"closeness": -16}
    Path("export.json").write_text(cli("export", "run", "--format", "json").out)
    assert promptopt.load("export.json").predict(["short"]) == ["-15.0"]
    Path("texts.csv").write_text("text\nshort\n")
    assert cli("predict", "export.json", "texts.csv").out == "text,prediction,cut\nshort,-15.0,false\n"
    cli("report", "run")
    assert result["prompt"] in Path("run/report.html").read_text(encoding="utf-8")


def test_an_unknown_kind_is_refused(cli):
    assert "Expected one of: classify, multilabel, generate" in cli("train", "task.kind=toy", code=2).err
