"""A run with a head has a classifier at every moment, and loads only what it uses."""

import pytest

from promptopt.pretrained import Pretrained
from tests.tiny import MARKED

TEXTS = [text for text, _ in MARKED[200:210]]


def interrupt(*arguments):
    raise KeyboardInterrupt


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
    monkeypatch.setattr(Pretrained, "loading", interrupt)
    assert len(cli("suggest", "run", "pool.csv", "--count", 5).out.splitlines()) == 6


def test_a_time_limit_still_gives_a_scored_classifier(train, fitted, tiny):
    finished, result, export = train(*fitted, f"task.readers=[{tiny('t5')}]", "budget.minutes=0.0001")
    assert "left no time for the reader" in finished.err and export.head and result.metrics["test"]
