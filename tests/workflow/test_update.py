import json
from pathlib import Path

import pytest

import promptopt
from promptopt.models.embedder import Embedder
from promptopt.runs.folder import RunFolder
from promptopt.workflows.stored_rows import stored_splits
from tests.tiny import MARKED, write_csv

OLD, NEW = RunFolder(Path("old")), RunFolder(Path("new"))


def files(folder):
    return {path: path.read_bytes() for path in folder.path.rglob("*") if path.is_file()}


@pytest.fixture
def data():
    return [
        f"data.{name}={write_csv(Path(f'{name}.csv'), rows)}"
        for name, rows in (("train", MARKED[:40]), ("test", MARKED[40:70]))
    ]


def test_an_update_adds_and_corrects_labels_and_reads_only_the_new_rows(cli, models, data, monkeypatch):
    cli("train", *models, *data, "run.dir=old")
    before, (text, label), read, embed = files(OLD), MARKED[0], [], Embedder.embed
    other = "negative" if label == "positive" else "positive"
    write_csv(Path("more.csv"), [(7, text, other), *((8, *row) for row in MARKED[100:105])], ["id", "text", "label"])
    monkeypatch.setattr(Embedder, "embed", lambda model, texts: read.extend(texts) or embed(model, texts))
    finished = cli("update", "old", "more.csv", "run.dir=new")
    assert (
        "Added 5 rows, and corrected 1 label" in finished.err and "the update changed the prediction of" in finished.out
    )
    assert set(read) & {text for text, _ in MARKED} == {text for text, _ in MARKED[100:105]}
    splits = stored_splits(NEW)
    assert [row.label for row in [*splits.train, *splits.dev] if row.fields["text"] == text] == [other]
    assert NEW.export().prompt == OLD.export().prompt and files(OLD) == before
    assert NEW.export().head.labelled_rows == OLD.export().head.labelled_rows + 5
    old, new = (promptopt.load(name).predict_proba([text])[0][other] for name in ("old", "new"))
    assert new > old and json.loads(cli("eval", "new", "--json").out)["metrics"] == NEW.result().metrics["test"].scores


def test_a_run_from_names_alone_takes_its_first_labels(cli, models):
    pool = write_csv(Path("pool.csv"), [(index, text) for index, (text, _) in enumerate(MARKED[:60])], ["id", "text"])
    cli("train", *models, "budget.steps=0", "task.labels=[negative,positive]", f"data.unlabelled={pool}", "run.dir=old")
    header, *lines = cli("suggest", "old", pool, "--count", 12).out.splitlines()
    assert header == "text,label,id"
    write_csv(Path("more.csv"), [MARKED[int(line.rpartition(",")[2])] for line in lines])
    cli("update", "old", "more.csv", "run.dir=new")
    assert NEW.export().head.labelled_rows == 12


def test_label_words_and_several_labels_are_updated_too(cli, models, data):
    cli("train", *models, *data, "task.calibrate=true", "run.dir=old")
    cli("update", "old", write_csv(Path("more.csv"), MARKED[100:110]), "run.dir=new")
    assert NEW.export().prompt == OLD.export().prompt and NEW.export().offsets
    rows = [(text, f"{label}; short" if len(text) < 20 else label) for text, label in MARKED]
    cli("train", *models, "task=multilabel", f"data.train={write_csv(Path('a.csv'), rows[:40])}", "run.dir=tags")
    cli("update", "tags", write_csv(Path("b.csv"), rows[100:110]), "run.dir=more")
    assert RunFolder(Path("more")).export().head.labelled_rows == 50


def test_an_unknown_label_is_refused_and_nothing_is_made(cli, models, data):
    cli("train", *models, *data, "task.effort=fast", "budget.steps=0", "run.dir=old")
    finished = cli("update", "old", write_csv(Path("more.csv"), [("so so", "neutral")]), "run.dir=new", code=2)
    assert "neutral" in finished.err and not NEW.path.exists()
