"""Reading and checking what a run stored."""

import json
from pathlib import Path

import pytest

import promptopt

# In a result, these differ between two runs that are otherwise the same.
UNTIMED = {"seconds": 0, "waited_seconds": 0, "rows_a_second": 0}


def read(run, name):
    text = Path(run, name).read_text(encoding="utf-8")
    return [json.loads(line) for line in text.splitlines()] if name.endswith(".jsonl") else json.loads(text)


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def check_scores(cli, run, predicts_as_reported):
    """The reported score is that of the stored predictions, and `eval` gives it again.

    Where test rows were drawn from the training file, the saved head has since learned from them too.
    """
    reported, rows = read(run, "result.json")["metrics"]["test"], read(run, "predictions.jsonl")
    if "accuracy" in reported:
        assert reported["accuracy"] == pytest.approx(sum(row["prediction"] == row["label"] for row in rows) / len(rows))
    again = json.loads(cli("eval", run, "--json").out)
    assert again["metrics"] | {"examples": again["examples"]} == pytest.approx(reported, abs=1e-6)
    if predicts_as_reported:
        answers = promptopt.load(run).answers([row["fields"] for row in rows])
        said = ["; ".join(x.prediction) if isinstance(x.prediction, list) else x.prediction or "" for x in answers]
        assert said == [row["prediction"] for row in rows]
