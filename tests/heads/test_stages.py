"""A run with a head has a classifier at every moment, and loads only what it uses."""

import json
from pathlib import Path

import numpy as np
import pytest

from promptopt.heads import stages
from promptopt.heads.readers import EncoderDecoderReader
from promptopt.heads.stages import HeadStages
from promptopt.pretrained import Pretrained
from promptopt.runs.folder import RunFolder
from tests.tiny import MARKED, write_csv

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
    read = [[row["text"]] for row in json.loads(Path("run/pool.json").read_text())["rows"]]
    write_csv(Path("pool.csv"), read, ["text"])
    assert len(cli("suggest", "run", "pool.csv", "--count", 5).out.splitlines()) == 6


def test_the_shortest_time_limit_still_gives_a_scored_classifier(train, fitted, tiny):
    _, result, export = train(*fitted, f"task.readers=[{tiny('t5')}]", "budget.minutes=0.0001")
    assert f"; the reader {tiny('t5')}" in result.warnings[-1] and export.head and result.metrics["test"]


def test_a_slow_reader_that_does_not_help_on_a_sample_reads_no_other_rows(train, fitted, tiny, monkeypatch):
    read = set()

    def noise(reader, rows):
        read.update(row.fields["text"] for row in rows)
        return np.stack([np.random.default_rng(list(row.fields["text"].encode())).normal(size=32) for row in rows])

    monkeypatch.setattr(EncoderDecoderReader, "features", noise)
    monkeypatch.setattr(stages, "SLOW", 0)
    monkeypatch.setattr(stages, "SAMPLED_ROWS", 20)
    finished, result, _ = train(*fitted, f"task.readers=[{tiny('t5')}]", "data.test=test.csv", "budget.steps=0")
    assert "did not help on a sample" in finished.err and 0 < len(read) <= 20
    assert result.speeds["embedder_alone"] > result.rows_a_second > 0 and result.baselines["embedder_alone"]["test"]


def test_a_resume_that_is_stopped_early_keeps_the_better_classifier(cli, train, fitted, monkeypatch):
    _, _, export = train(*fitted, "budget.steps=1")
    monkeypatch.setattr(HeadStages, "_task_lm", interrupt)
    cli("resume", "run", "budget.steps=2", code=130)
    assert RunFolder(Path("run")).export().head == export.head
