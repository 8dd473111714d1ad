"""A whole kind of task, in this one file: a prompt should be as long as its row."""

import json
from pathlib import Path

import numpy as np

from promptopt.predictor import Answer, Evaluation, Predictor
from promptopt.prompts.prompt import Template, paired
from promptopt.runs.records import Metrics
from promptopt.search.evaluator import Objective, mean_reward
from promptopt.tasks.generation import GENERATION_TASKS
from promptopt.tasks.task import Task, Workload
from tests.tiny import ROWS, write_csv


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


class Toy(Task):
    template = Template.unchecked("{text} {prompt}")
    objective = exact_objective = Objective(closeness, mean_reward)

    def open_lm(self):
        return None

    def workload(self):
        return Workload(0)

    def predictor(self, prompt):
        return Ruler(prompt)


def test_a_task_is_one_small_class(cli, tiny, monkeypatch):
    monkeypatch.setitem(GENERATION_TASKS, "generate", Toy)
    rows = write_csv(Path("rows.csv"), [(f"{text[:20]:x<20}", "-") for text, _ in ROWS[:30]], ["text", "reference"])
    small = [f"policy_lm.name={tiny('gpt2')}", "policy_lm.hidden=8", "budget.queries=900", "prompt.length=4"]
    trained = cli("train", "task=generate", f"data.train={rows}", "prompt.style=words", *small, "run.dir=run")
    result = json.loads(Path("run/result.json").read_text())
    assert len(result["prompt"]) == 20 and result["queries"] <= 900 and "closeness" in trained.out
    assert result["metrics"]["test"]["closeness"] == 0 and result["gains"]["empty"]["mean"] == 20
    assert json.loads(Path("run/prompt.json").read_text())["unit"] == "characters"


def test_an_unknown_kind_is_refused(cli):
    assert "'classify', 'multilabel', 'generate'" in cli("train", "task.kind=toy", code=2).err
