import json
import statistics
from pathlib import Path

import pytest

from promptopt.errors import UserError
from promptopt.runs.records import Job, Metrics, Result
from promptopt.sweeps.tuning import Tuning, best_trial
from tests.tiny import SHORT_ROWS, write_csv

OPTUNA = ["train", "-m", "hydra/sweeper=optuna"]


def read(path):
    return json.loads(Path(path).read_text())


def test_a_tuned_sweep_names_its_best_trial_and_can_be_extended(cli, quick):
    space = ["learner.lr=tag(log,interval(1e-5,1e-3))", "prompt.length=range(2,5)", "task.manual=It's ${x},???"]
    small = ["budget.queries=150", "hydra.sweeper.n_trials=2", "hydra.sweep.dir=s"]
    cli(*OPTUNA, *quick, *space, *small)
    before = Path("s/0/result.json").read_text()
    out = cli("resume", "s", "hydra.sweeper.n_trials=3").out
    jobs = [job["overrides"] for job in read("s/sweep.json")["jobs"]]
    assert len(jobs) == 3 and Path("s/0/result.json").read_text() == before
    for index, job in enumerate(jobs):
        settings = read(f"s/{index}/run.json")["settings"]
        assert 1e-5 <= settings["learner"]["lr"] == float(job["learner.lr"]) <= 1e-3
        assert settings["prompt"]["length"] in (2, 3, 4) and settings["task"]["manual"] in ("It's ${x}", "???")
    scores = [read(f"s/{index}/result.json")["metrics"]["dev"]["macro_f1"] for index in range(3)]
    assert f"Best trial: {scores.index(max(scores))} learner.lr=" in out
    assert len(cli("export", "s").out.splitlines()) == 3
    cli("report", "s")
    assert "cannot change" in cli("resume", "s", "hydra/sweeper=basic", code=2).err


def test_tuning_follows_dev_and_not_test():
    space, jobs = {"x": "interval(0,1)"}, []
    while trials := Tuning(n_trials=30).next_trials(space, jobs, 2):
        for job in trials:
            x = float(job.overrides["x"])
            metrics = {s: Metrics(accuracy=v, macro_f1=v, examples=1) for s, v in [("dev", x), ("test", 1 - x)]}
            blank = {"queries": 1, "steps": 1, "seconds": 1, "baselines": {}, "candidates": []}
            result = Result(prompt="p", stop_reason="queries", metrics=metrics, **blank)
            jobs.append(job.model_copy(update={"error": "failed"} if job.folder == "3" else {"result": result}))
    tried = [float(job.overrides["x"]) for job in jobs]
    assert len(set(tried)) == 30 and statistics.median(tried[10:]) > 0.75
    assert f"x={max(tried[:3] + tried[4:])}," in best_trial(jobs)


def test_a_run_with_no_dev_score_cannot_be_tuned(cli, quick):
    texts = write_csv(Path("texts.csv"), [(text,) for text, _ in SHORT_ROWS[:30]], ["text"])
    data = [f"data.unlabelled={texts}", f"data.test={write_csv(Path('test.csv'), SHORT_ROWS[30:])}"]
    command = [*OPTUNA, *quick[1:3], *data, "task.labels=[negative,positive]", "prompt.length=2,3"]
    assert "Optuna tunes the dev score" in cli(*command, code=2).err and not Path("runs").exists()

    blank = {"queries": 1, "steps": 1, "seconds": 1, "baselines": {}, "candidates": []}
    result = Result(prompt="p", stop_reason="queries", metrics={"test": Metrics(accuracy=1, examples=1)}, **blank)
    with pytest.raises(UserError, match="Optuna tunes the dev score"):
        Tuning().next_trials({"x": "interval(0,1)"}, [Job(folder=".", overrides={"x": "0.5"}, result=result)], 1)


def test_no_trial_is_repeated():
    space = {"learner": "choice(sql,ppo)", "seed": "int(interval(0,2))"}
    trials = Tuning().next_trials(space, [], 20)
    assert sorted(tuple(job.overrides.values()) for job in trials) == [(a, b) for a in ("ppo", "sql") for b in "012"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["train", "-m", "learner.lr=interval(0.1,1)"], "Add hydra/sweeper=optuna"),
        (OPTUNA, "nothing to tune"),
        ([*OPTUNA, "learner.lr=tag(log,interval(0,1))"], "above 0"),
        ([*OPTUNA, "learner.lr=interval(1"], "Could not read learner.lr"),
        ([*OPTUNA, "prompt.length=range(0,4)"], "prompt.length is 0"),
        ([*OPTUNA, "seed=0,1", "hydra.sweeper.direction=minimize"], "Its keys are: n_trials"),
        (["train", "hydra/sweeper=optuna"], "need `train -m`"),
    ],
)
def test_a_mistake_stops_tuning_before_it_starts(cli, command, message):
    assert message in cli(*command, code=2).err
    assert not Path("runs").exists()
