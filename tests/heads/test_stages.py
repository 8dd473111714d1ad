"""A run with a head has a classifier at every moment, and loads only what it uses."""

from pathlib import Path

import pytest

import promptopt
from promptopt.heads.stages import HeadStages
from promptopt.models.embedder import Embedder
from promptopt.models.local.lm import LocalLM
from promptopt.pretrained import Pretrained
from promptopt.runs.folder import RunFolder
from promptopt.search import training
from promptopt.search.pool import Pool
from promptopt.search.selection import Selection
from promptopt.tasks.classification.problem import WordProblem
from tests.tiny import MARKED, write_csv

TEXTS = [text for text, _ in MARKED[200:210]]
STAGES = [
    (HeadStages, "_task_lm"),
    (HeadStages, "_other"),
    (HeadStages, "_unlabelled"),
    (WordProblem, "propose"),
    (LocalLM, "estimate"),
    (Selection, "_halve"),
    (training, "final_evaluation"),
]


def interrupt(*arguments):
    raise KeyboardInterrupt


def test_a_run_that_is_stopped_in_any_stage_predicts_and_resumes_to_the_same_end(cli, train, fitted, tiny, monkeypatch):
    given = [
        *fitted,
        "data.unlabelled=pool.csv",
        f"task.readers=[{tiny('t5')}]",
        "budget.steps=3",
        "task_lm.precision=fp32",
    ]
    finished, whole, _ = train(*given, name="whole")
    wanted = promptopt.load("whole").predict_proba(TEXTS)
    assert "The first classifier is ready" in finished.err and whole.waited_seconds > whole.seconds
    for owner, name in STAGES:
        with monkeypatch.context() as patched:
            patched.setattr(owner, name, interrupt)
            cli("train", *given, f"run.dir={name}", code=130)
        stopped = promptopt.load(name)
        assert RunFolder(Path(name)).export().head and "unfinished" in stopped.warnings[-1], name
        assert set(stopped.predict(TEXTS)) <= {"negative", "positive"}
        for command in (["export", name], ["suggest", name, "pool.csv", "--count", 2], ["predict", name, "test.csv"]):
            assert "unfinished" in cli(*command).err
        cli("report", name)
        cli("resume", name)
        result, resumed = RunFolder(Path(name)).result(), promptopt.load(name)
        assert (result.prompt, result.metrics, result.steps) == (whole.prompt, whole.metrics, 3), name
        assert resumed.predict_proba(TEXTS) == [pytest.approx(each, abs=1e-4) for each in wanted]
        assert not any("unfinished" in each for each in resumed.warnings)


def test_a_resume_that_is_stopped_early_keeps_the_better_classifier(cli, train, fitted, monkeypatch):
    _, _, export = train(*fitted, "budget.steps=1")
    monkeypatch.setattr(HeadStages, "_task_lm", interrupt)
    cli("resume", "run", "budget.steps=2", code=130)
    assert RunFolder(Path("run")).export().head == export.head


@pytest.mark.parametrize(("setting", "used"), [("budget.steps=0", ["bert", "roberta"]), ("task.effort=fast", ["bert"])])
def test_only_the_models_that_are_used_load(train, fitted, tiny, monkeypatch, setting, used):
    loaded, load = [], Pretrained.loading
    monkeypatch.setattr(
        Pretrained, "loading", lambda source, *x, **y: loaded.append(source.name) or load(source, *x, **y)
    )
    finished, _, _ = train(*fitted, setting)
    assert sorted(loaded) == sorted(map(tiny, used)) and "the empty prompt when it is read" not in finished.err


def test_suggest_calls_no_model_for_rows_that_the_run_has_read(cli, train, fitted, monkeypatch):
    train(*fitted, "data.unlabelled=pool.csv", "budget.steps=0")
    # The task LM has not read the rows that were left out as off topic.
    write_csv(Path("read.csv"), [[row.fields["text"]] for row in Pool.load(Path("run/pool.json")).rows], ["text"])
    monkeypatch.setattr(Embedder, "embed", interrupt)
    monkeypatch.setattr(LocalLM, "states", interrupt)
    assert len(cli("suggest", "run", "read.csv", "--count", 5).out.splitlines()) == 6


def test_a_time_limit_still_gives_a_scored_classifier(train, fitted, tiny):
    finished, result, export = train(*fitted, f"task.readers=[{tiny('t5')}]", "budget.minutes=0.0001")
    assert "left no time for the reader" in finished.err and export.head and result.metrics["test"]
