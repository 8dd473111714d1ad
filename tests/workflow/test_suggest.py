from pathlib import Path
from types import SimpleNamespace

import numpy as np

from promptopt.data.examples import Example
from promptopt.models.local import LocalLM
from promptopt.predictor import Predictor
from promptopt.runs.folder import RunFolder
from promptopt.workflows.suggesting import _most_helpful
from tests.tiny import SHORT_ROWS, write_csv


def test_each_group_of_like_rows_gives_its_least_certain_one():
    rows = [Example({"text": str(number)}, "") for number in range(9)]
    # The first group holds the three least certain rows.
    shares = [0.5, 0.51, 0.52, 0.9, 0.7, 0.8, 0.99, 0.98, 0.95]
    predictor = SimpleNamespace(
        batch_rows=9,
        predict=lambda batch: [{"p_a": share, "p_b": 1 - share} for share in shares],
        vectors=lambda batch: [np.eye(3).repeat(3, 0)],
        margin=lambda found: Predictor.margin(None, found),
    )
    assert _most_helpful(predictor, rows, ["a", "b"], 3) == [rows[0], rows[4], rows[8]]
    assert len({row.fields["text"] for row in _most_helpful(predictor, rows, ["a", "b"], 5)}) == 5


def test_the_filled_in_file_trains_with_the_first_and_is_not_suggested_again(cli, models, table, monkeypatch):
    write_csv(Path("first.csv"), [(7, *row) for row in SHORT_ROWS[:30]], ["id", "review", "mood"])
    new = ["=1+1 is great", "@you, it was bad", "terrible\nand late", "good"]
    write_csv(Path("pool.csv"), [[text] for text in [*new, "GOOD", SHORT_ROWS[0][0]]], ["review"])
    cli("train", *models, "budget.steps=0", "data.train=first.csv", "run.dir=one")
    assert "has only 4 different texts" in cli("suggest", "one", "pool.csv", "--count", "5", code=2).err
    rows = table(cli("suggest", "one", "pool.csv", "--count", "4").out)
    assert {row["review"] for row in rows} == {"'=1+1 is great", "'@you, it was bad", *new[2:]}
    assert {row["mood"] for row in rows} == {""}

    write_csv(Path("second.csv"), [(row["review"], "Positive") for row in rows], list(rows[0]))
    read, states = [], LocalLM.states
    monkeypatch.setattr(LocalLM, "states", lambda lm, inputs, *more: read.extend(inputs) or states(lm, inputs, *more))
    cli("train", *models, "budget.steps=0", "data.train=[first.csv,second.csv]", "run.dir=two")
    assert sum(RunFolder(Path("two")).manifest().data_rows.values()) == 34 and len(read) <= 4
    assert "has only 0 different texts" in cli("suggest", "two", "pool.csv", "--count", "1", code=2).err


def test_several_files_in_a_yaml_are_relative_to_it_and_need_the_same_columns(cli, models):
    Path("task").mkdir()
    write_csv(Path("task/a.csv"), SHORT_ROWS[:20])
    write_csv(Path("task/b, 2.csv"), [row[::-1] for row in SHORT_ROWS[20:30]], ["Label", "Text"])
    Path("task/mine.yaml").write_text("data:\n  train: [a.csv, 'b, 2.csv']\n")
    assert "Split 30 rows" in cli("train", *models, "--config", "task/mine.yaml", "--dry-run").err
    write_csv(Path("c.csv"), SHORT_ROWS, ["review", "mood"])
    assert "the same names" in cli("train", *models, "data.train=[task/a.csv,c.csv]", code=2).err
