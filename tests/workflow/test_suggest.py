from pathlib import Path
from types import SimpleNamespace

import numpy as np

from promptopt.config.compose import compose
from promptopt.data.examples import Example
from promptopt.models.runner import Runner
from promptopt.predictor import Answer, Predictor
from promptopt.runs.folder import RunFolder
from promptopt.workflows.inference import SavedPredictor
from promptopt.workflows.splits import read_splits
from tests.tiny import SHORT_ROWS, write_csv


def test_each_group_of_like_rows_gives_its_least_certain_one():
    rows = [Example({"text": str(number)}, "") for number in range(9)]
    # The first group holds the three least certain rows.
    shares = [0.5, 0.51, 0.52, 0.9, 0.7, 0.8, 0.99, 0.98, 0.95]
    predictor = SimpleNamespace(
        batch_rows=9,
        vectors=lambda batch: np.eye(3).repeat(3, 0),
        margin=lambda found: Predictor.margin(None, found),
    )
    answers = [Answer("a", {"a": share, "b": 1 - share}) for share in shares]
    saved = SimpleNamespace(predictor=predictor, answer=lambda batch: answers)
    assert SavedPredictor.most_helpful(saved, rows, 3) == [0, 4, 8]
    assert len(set(SavedPredictor.most_helpful(saved, rows, 5))) == 5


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
    read, states = [], Runner.states
    monkeypatch.setattr(Runner, "states", lambda lm, inputs, *more: read.extend(inputs) or states(lm, inputs, *more))
    cli("train", *models, "budget.steps=0", "data.train=[first.csv,second.csv]", "run.dir=two")
    assert sum(RunFolder(Path("two")).manifest().data_rows.values()) == 34 and len(read) <= 4
    assert "has only 0 different texts" in cli("suggest", "two", "pool.csv", "--count", "1", code=2).err


def test_several_files_in_a_yaml_are_relative_to_it_and_may_differ_in_layout(cli, models):
    Path("task").mkdir()
    write_csv(Path("task/a.csv"), SHORT_ROWS[:20])
    write_csv(Path("task/b, 2.csv"), [row[::-1] for row in SHORT_ROWS[20:30]], ["Label", "Text"])
    Path("task/mine.yaml").write_text("data:\n  train: [a.csv, 'b, 2.csv']\n")
    assert "Split 30 rows" in cli("train", *models, "--config", "task/mine.yaml", "--dry-run").err
    numbered = [(text, int(label == "positive"), label) for text, label in SHORT_ROWS[30:]]
    write_csv(Path("c.csv"), numbered, ["review", "label", "label_text"])
    splits = read_splits(compose({"data.train": "[c.csv,task/a.csv]"})).splits
    found = [(row.fields["text"], row.label) for row in [*splits.train, *splits.dev, *splits.test]]
    assert sorted(found) == sorted(SHORT_ROWS[:20] + SHORT_ROWS[30:])


def test_the_suggested_file_follows_the_runs_separator_and_header(cli, models):
    Path("a.csv").write_text("".join(f"{text.replace(';', '')};{label}\n" for text, label in SHORT_ROWS[:20]))
    Path("pool.txt").write_text("good, really\n")
    given = [*models, "budget.steps=0", "data.separator=;", "data.header=false"]
    cli("train", *given, "data.train=a.csv", "run.dir=run")
    assert cli("suggest", "run", "pool.txt", "--count", "1").out == "good, really;\n"


def test_a_labelled_text_leaves_the_pool_and_loses_its_apostrophe():
    rows = [(f"@shop {text}", label) for text, label in dict(SHORT_ROWS).items()]
    write_csv(Path("pool.csv"), rows)
    write_csv(Path("first.csv"), [(f"'{text}", label) for text, label in rows[:30]])
    splits = read_splits(compose({"data.train": "first.csv", "data.unlabelled": "pool.csv"})).splits
    assert {row.fields["text"] for row in [*splits.train, *splits.dev, *splits.test]} == set(dict(rows[:30]))
    assert {row.fields["text"] for row in splits.unlabelled} == set(dict(rows[30:]))
