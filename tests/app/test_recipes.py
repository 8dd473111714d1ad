"""A recipe and a learner are picked by name. A setting that does not fit is refused, with a command that works."""

import shlex
from pathlib import Path

import pytest

from promptopt.config.compose import compose
from promptopt.config.overrides import from_arguments
from promptopt.errors import UserError
from promptopt.runs.folder import RunFolder

OWN = "data.train=rows.csv"
FLAN = f"{OWN} task_lm=flan-t5-base"


def settings(command):
    return compose(from_arguments(command.split()))


@pytest.mark.parametrize(
    ("command", "recipe", "learner"),
    [
        ("", "words", "sql"),
        ("task=messages", "taught", "fitted_q"),
        ("task=messages learner=sql", "taught", "sql"),
        ("task=messages task_lm=flan-t5-base", "taught", "fitted_q"),
        ("task=messages task_lm=flan-t5-base prompt.style=instruction", "instruction", "sql"),
        (OWN, "head", "fitted_q"),
        (f"{OWN} search.examples=4", "head", "fitted_q"),
        (f"{OWN} search.lenient_start=false", "head", "fitted_q"),
        (f"{OWN} task.verbalizer=fitted task.calibrate=true", "head", "fitted_q"),
        (f"{OWN} task_lm=multilingual", "head", "fitted_q"),
        (f"{OWN} learner.name=ppo learner.epochs=2", "head", "ppo"),
        (f"{FLAN} prompt.length=60", "instruction", "sql"),
        (f"{FLAN} prompt.style=words", "head", "fitted_q"),
        ("experiment=student data.teacher=run", "head", "fitted_q"),
        ("task=generate prompt.length=4", "instruction", "sql"),
    ],
)
def test_the_recipe_and_its_learner(command, recipe, learner):
    found = settings(command)
    assert (found.recipe.name, found.learner.name) == (recipe, learner)


@pytest.mark.parametrize(
    ("command", "fixed", "recipe"),
    [
        (f"{OWN} task.calibrate=true", f"{OWN} task.calibrate=true task.verbalizer=words", "words"),
        (f"{OWN} search.layouts=true", f"{OWN} search.layouts=true task.verbalizer=words", "words"),
        ("task=messages task.reward=a.py:f", "task=messages task.reward=a.py:f data.unlabelled=null", "words"),
        (f"{FLAN} task.calibrate=true", f"{FLAN} task.calibrate=true task.verbalizer=words", "words"),
        (f"{FLAN} prompt.tokens=all", f"{FLAN} prompt.tokens=all prompt.style=words", "head"),
        (f"{FLAN} prompt.style=instruction search.words=9", f"{FLAN} prompt.style=instruction", "instruction"),
        ("task_lm=gpt2 prompt.shots=2", "task_lm=gpt2 prompt.shots=2 prompt.style=instruction", "instruction"),
        ("prompt.shots=2", "prompt.shots=2 prompt.style=instruction task_lm=smollm2-instruct", "instruction"),
        ("task=multilabel search.objective=gap", "task=multilabel", "multilabel"),
        ("task=messages prompt.fluent=true", "task=messages prompt.fluent=true learner=sql", "taught"),
        ("learner=sql learner.critic=true", "learner=fitted_q", "words"),
        ("task=messages learner.critic=false", "task=messages learner=sql", "taught"),
        ("learner=ppo learner.critic=true", "learner=ppo", "words"),
        ("task=messages learner.replay=2", "task=messages learner.replay=2 learner=sql", "taught"),
        ("learner.kl_weight=1", "learner.kl_weight=1 learner=ppo", "words"),
        ("learner=random learner.lr=0.1", "learner=random", "words"),
        ("learner.plateau_steps=3", "learner.plateau_steps=3 learner.schedule=plateau", "words"),
        ("learner.reward_shift=1", "learner.reward_shift=1 learner.replay=0", "words"),
    ],
)
def test_a_refusal_gives_a_command_that_is_accepted(cli, command, fixed, recipe):
    last_line = cli("train", *command.split(), code=2).err.splitlines()[-1]
    assert shlex.split(last_line) == ["promptopt", "train", *fixed.split()]
    assert settings(fixed).recipe.name == recipe


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("task.target=formal", "task.target is for task=style, and this run has task=classify."),
        ("task=generate task.metric=accuracy", "task.metric=accuracy does not work with task=generate."),
        ("experiment=paper policy_lm.adaptor=lora", "policy_lm.init=paper is for policy_lm.adaptor=mlp, and this run"),
        ("task=multilabel task.shares=labelled", "task.shares=labelled does not work with task=multilabel."),
    ],
)
def test_a_refusal_without_one_obvious_fix_names_both_settings(cli, command, message):
    err = cli("train", *command.split(), code=2).err
    assert message in err and "promptopt train" not in err


def test_no_command_is_given_for_a_key_that_must_leave_a_file(cli):
    Path("mine.yaml").write_text("learner: {critic: true}")
    err = cli("train", "--config", "mine.yaml", code=2).err
    assert "leave out learner.critic and set learner=fitted_q" in err and "promptopt train" not in err


@pytest.mark.parametrize(
    "key", ["reward_scale", "final_reward_scale", "reward_shift", "min_entropy", "max_boost", "target_rate", "replay"]
)
def test_fitted_q_refuses_the_keys_of_soft_q_learning(key):
    with pytest.raises(UserError, match=f"learner.{key} is for learner=sql.*fitted_q would ignore it"):
        settings(f"task=messages learner.{key}=1")


def test_a_users_learner_takes_any_key_and_has_the_defaults_of_sql_in_every_recipe():
    own = settings("task=messages learner=mine.py:Mine learner.epochs=9").learner
    assert own == settings("learner=sql").learner.model_copy(update={"name": "mine.py:Mine", "epochs": 9})


def test_a_sweep_takes_a_key_that_any_of_its_learners_reads(cli, quick):
    sweep = ["train", "-m", *quick, "learner=random,sql", "budget.steps=1", "hydra.sweep.dir=sweep"]
    assert "learner=random or sql would ignore it" in cli(*sweep, "learner.epochs=2", code=2).err
    assert not Path("sweep").exists()
    cli(*sweep, "learner.lr=0.01")
    assert [RunFolder(Path("sweep", job)).steps()[0].lr for job in "01"] == [None, 0.01]
