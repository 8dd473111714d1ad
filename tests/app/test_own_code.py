"""A learner or a classification reward of the user's own."""

import json
from pathlib import Path

import pytest

from promptopt.pretrained import Pretrained
from promptopt.runs.folder import RunFolder

CODE = """
import promptopt

class Greedy(promptopt.Learner):
    def update(self, rollout, rewards, progress, generator):
        log_probs = self.policy.logits(rollout).log_softmax(-1).gather(-1, rollout.actions[..., None])
        self.descend(-log_probs[rewards.argmax()].sum())
        return 7.0

class Unrelated: ...

def accuracy(scores, labels):
    return 1000 + (scores.argmax(1) == labels).mean()

def several(scores, labels):
    return scores[:, 0]

def broken(scores, labels):
    return 1 / 0

def nan(scores, labels):
    return float("nan")
"""


@pytest.fixture(autouse=True)
def mine(own_folders):
    Path("mine.py").write_text(CODE)


def test_a_learner_trains_the_adaptor_and_resumes_from_another_folder(cli, quick, monkeypatch):
    finished = cli("train", *quick, "learner=mine.py:Greedy", "budget.steps=3", "run.dir=run")
    monkeypatch.chdir("run")
    cli("resume", ".", "budget.steps=4")
    steps = RunFolder(Path()).steps()
    assert [step.loss for step in steps] == [7] * 4 and steps[0].lr and "never changed" not in finished.err


def test_a_reward_ranks_the_prompts_and_is_not_needed_afterwards(cli, quick):
    cli("train", *quick, "task.reward=mine.py:accuracy", "budget.steps=2", "run.dir=run")
    run = RunFolder(Path("run"))
    assert all(1000 <= each.reward <= 1001 for each in [*run.steps(), *run.result().candidates])
    Path("mine.py").unlink()
    scores = json.loads(cli("eval", "run", "--json").out)["metrics"]
    assert scores == run.result().metrics["test"].scores


@pytest.mark.parametrize(
    ("name", "message", "code"),
    [("several", "one number", 2), ("broken", "line 19: return 1 / 0", 2), ("nan", "gave nan", 1)],
)
def test_a_reward_that_misbehaves_is_explained(cli, quick, name, message, code):
    assert message in cli("train", *quick, f"task.reward=mine.py:{name}", code=code).err


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("learner=mine.py:Unrelated", "subclass of promptopt.Learner"),
        ("learner.name=mine.py:Absent", "It has: Greedy, Unrelated"),
        ("learner=other.py:Greedy", "there is no file"),
        ("learner=greedy", "file.py:Class"),
        ("task.reward=mine.py:absent", "has no function absent"),
    ],
)
def test_a_wrong_name_is_refused_before_weights_load(cli, quick, monkeypatch, setting, message):
    monkeypatch.delattr(Pretrained, "load")
    assert message in cli("train", *quick, setting, code=2).err
