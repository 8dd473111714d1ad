import json
from itertools import combinations, product
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import f1_score

import promptopt
from promptopt.config.compose import compose
from promptopt.runs.folder import RunFolder
from promptopt.workflows.splits import read_splits
from tests.tiny import write_csv

TOPICS = ["billing", "login", "shipping"]
OPENINGS = ["about", "help with", "bad", "so good", "it was", "what of", "not", "the", "great", "why", "my", "so bad"]
ROWS = [
    (f"{opening} {' and '.join(own)}".strip(), list(own))
    for opening, size in product(OPENINGS, range(4))
    for own in combinations(TOPICS, size)
]


def joined(mark, rows=ROWS):
    return write_csv(Path("rows.csv"), [(text, mark.join(own)) for text, own in rows], ["text", "labels"])


def listed():
    Path("rows.jsonl").write_text("\n".join(json.dumps({"text": text, "tags": own}) for text, own in ROWS))
    return "rows.jsonl"


def printed():
    return write_csv(Path("rows.csv"), [(text, str([each.title() for each in own])) for text, own in ROWS])


def flags():
    return write_csv(
        Path("rows.csv"), [(text, *(int(each in own) for each in TOPICS)) for text, own in ROWS], ["text", *TOPICS]
    )


@pytest.mark.parametrize(
    "write", [*(lambda mark=mark: joined(mark) for mark in ("; ", "#", ", ")), listed, printed, flags]
)
def test_every_layout_gives_the_same_rows_without_being_named(write):
    loaded = read_splits(compose({"data.train": str(write())}))
    rows = [*loaded.splits.train, *loaded.splits.dev, *loaded.splits.test]
    assert loaded.kind == "multilabel"
    assert {row.fields["text"]: row.reference.lower() for row in rows} == {text: "; ".join(own) for text, own in ROWS}


def test_a_stray_row_or_a_slash_leaves_a_doubt(cli):
    rows = [(text, own[:1]) for text, own in ROWS[:-1]] + ROWS[-1:]
    for data in (lambda: joined(";", rows), lambda: joined("/")):
        assert "set task=multilabel" in cli("train", f"data.train={data()}", code=2).err
    assert read_splits(compose({"task": "multilabel", "data.train": "rows.csv"})).splits.labels == TOPICS


def test_train_eval_predict_export_suggest_and_report(cli, models, table):
    finished = cli("train", *models, f"data.train={joined(';')}", "run.dir=run")
    folder = RunFolder(Path("run"))
    scores, outputs = folder.result().metrics["test"].scores, folder.predictions()
    truth, given = (
        np.array([[each in getattr(row, key) for each in TOPICS] for row in outputs])
        for key in ("reference", "prediction")
    )
    assert scores["micro_f1"] == pytest.approx(f1_score(truth, given, average="micro")) and scores["micro_f1"] > 0.9
    assert "micro-F1" in finished.out and "macro-F1" in finished.out
    assert json.loads(cli("eval", "run", "--json").out)["metrics"] == scores

    Path("prompt.json").write_text(cli("export", "run", "--format", "json").out)
    Path("new.txt").write_text("so bad login and billing\nit was so good\n")
    assert [row["prediction"] for row in table(cli("predict", "prompt.json", "new.txt").out)] == ["billing; login", ""]
    explained = json.loads(cli("predict", "run", "new.txt", "--format", "jsonl", "--explain").out.splitlines()[0])
    assert explained["prediction"] == ["billing", "login"] and (
        explained["nearest_1"],
        explained["nearest_1_label"],
    ) in [(text, "; ".join(own)) for text, own in ROWS]
    assert promptopt.load("prompt.json").predict(["bad shipping"]) == [["shipping"]]
    assert table(cli("suggest", "run", "new.txt", "--count", "1").out)[0]["labels"] == ""
    cli("report", "run")
    assert "Each label" in Path("run/report.html").read_text()


@pytest.mark.parametrize("typed", ["search.prompts=4", "learner=ppo"])
def test_a_setting_of_the_search_is_refused(cli, typed):
    refused = cli("train", "task=multilabel", f"data.train={joined(';')}", typed, code=2).err
    assert "searches for no prompt" in refused and refused.endswith("train task=multilabel data.train=rows.csv\n")


def test_marks_may_differ_between_files_and_belong_to_a_name():
    cells = ["C#", "C++", "Java", "C#, Java", "Java, C++"]
    write_csv(Path("a.csv"), [(f"row {cell}", cell) for cell in cells])
    write_csv(Path("b.csv"), [("last", "Java; C#")])
    for files in ("a.csv", "[a.csv,b.csv]"):
        assert read_splits(compose({"task": "multilabel", "data.train": files})).splits.labels == ["C#", "C++", "Java"]
    loaded = read_splits(
        compose({"data.train": f"[{flags()},{write_csv(Path('c.csv'), [('new', 'login; billing')])}]"})
    )
    assert loaded.splits.labels == TOPICS
