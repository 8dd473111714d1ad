import json
import shlex
from pathlib import Path

import pytest

import promptopt
from promptopt.models.embedder import EmbedderModule
from promptopt.runs.folder import RunFolder
from promptopt.workflows.splits import stored_splits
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
    before, (text, label), read, embed = files(OLD), MARKED[0], [], EmbedderModule.embed
    other = "negative" if label == "positive" else "positive"
    write_csv(Path("more.csv"), [(7, text, other), *((8, *row) for row in MARKED[100:105])], ["id", "text", "label"])
    monkeypatch.setattr(EmbedderModule, "embed", lambda model, texts: read.extend(texts) or embed(model, texts))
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
    cli("train", *models, *data, "task.verbalizer=words", "task.calibrate=true", "run.dir=old")
    cli("update", "old", write_csv(Path("more.csv"), MARKED[100:110]), "run.dir=new")
    assert NEW.export().prompt == OLD.export().prompt and NEW.export().offsets
    rows = [(text, f"{label}; short" if len(text) < 20 else label) for text, label in MARKED]
    cli("train", *models, "task=multilabel", f"data.train={write_csv(Path('a.csv'), rows[:40])}", "run.dir=tags")
    cli("update", "tags", write_csv(Path("b.csv"), rows[100:110]), "run.dir=more")
    assert RunFolder(Path("more")).export().head.labelled_rows == 50


@pytest.fixture
def fast(models):
    return [*models, "task.effort=fast", "budget.steps=0", "run.dir=old"]


def labels_of(folder):
    splits = stored_splits(folder)
    return {row.fields["text"]: row.labels for row in [*splits.train, *splits.dev, *splits.test]}


@pytest.mark.parametrize("kind", ["task=classify", "task=multilabel", "task.verbalizer=words"])
def test_a_class_is_added_as_advised_and_a_slip_is_not(cli, models, fast, data, kind):
    cli("train", *(fast if "words" not in kind else [*models, "run.dir=old"]), *data, kind)
    slip = cli("update", "old", write_csv(Path("slip.csv"), [("so so", "postive")]), "run.dir=new", code=2)
    assert "a slip for 'positive'" in slip.err
    write_csv(Path("more.csv"), [(f"{word} so so", "so so") for word in ("it is", "all", "quite", "only")])
    refused = cli("update", "old", "more.csv", "run.dir=new", code=2)
    assert not NEW.path.exists()
    cli("update", "old", "more.csv", "run.dir=new", *shlex.split(refused.err.split("the command with ")[1]))
    assert NEW.export().labels == ["negative", "positive", "so so"] and NEW.export().prompt == OLD.export().prompt
    assert json.loads(cli("eval", "new", "--json").out)["metrics"] == NEW.result().metrics["test"].scores
    cli("update", "new", write_csv(Path("last.csv"), [("rather so so", "so so")]), "run.dir=last")


@pytest.mark.parametrize("form", ["csv", "jsonl"])
def test_predictions_never_become_test_labels(cli, fast, data, form):
    flipped = [(text, "negative" if label == "positive" else "positive") for text, label in MARKED[40:55]]
    write_csv(Path("test.csv"), [*flipped, *MARKED[55:70]])
    cli("train", *fast, *data)
    texts = write_csv(Path("texts.csv"), [row[:1] for row in MARKED[40:70]], ["text"])
    Path(f"out.{form}").write_text(cli("predict", "old", texts, "--format", form, "--explain").out)
    assert "model's own predictions" in cli("update", "old", f"out.{form}", "run.dir=new", code=2).err
    assert "Kept the labels of" in cli("update", "old", f"out.{form}", "run.dir=new", "data.label=prediction").err
    assert labels_of(NEW) == labels_of(OLD) and NEW.result().metrics["test"] == OLD.result().metrics["test"]


def test_rows_that_nobody_labelled_are_skipped_and_none_is_lost(cli, fast):
    rows = [(text, f"{label}; short" if len(text) < 20 else label) for text, label in MARKED]
    cli("train", *fast, "task=multilabel", f"data.train={write_csv(Path('a.csv'), rows[:60])}", "data.max_test=5")
    assert OLD.export().head.labelled_rows == 60 and len(stored_splits(OLD).test) == 5
    half = [*rows[100:104], (rows[104][0], "[]"), *((text, "") for text, _ in [*rows[105:110], rows[0]])]
    assert "left out 6 rows" in cli("update", "old", write_csv(Path("b.csv"), half), "run.dir=new").err
    added = {text: label.split("; ") for text, label in rows[100:104]} | {rows[104][0]: []}
    assert labels_of(NEW) == labels_of(OLD) | added and NEW.export().head.labelled_rows == 65


def test_settings_for_the_first_file_do_not_misread_the_next(cli, fast):
    Path("old.txt").write_bytes("".join(f"{label}^{text} é\n" for text, label in MARKED[:40]).encode("cp1252"))
    layout = ["data.encoding=cp1252", "data.separator=^", "data.header=false", "data.text=2", "data.label=1"]
    cli("train", *fast, "data.train=old.txt", *layout)
    cli("update", "old", write_csv(Path("more.csv"), [("très bien", "positive")]), "run.dir=new")
    Path("same.txt").write_bytes("negative^gâché\npositive^ça va\n".encode("cp1252"))
    Path("out.csv").write_text(cli("predict", "new", "more.csv").out.replace("label", "note"), encoding="utf-8")
    assert "model's own predictions" in cli("update", "new", "out.csv", "run.dir=last", code=2).err
    cli("update", "new", "same.txt", "run.dir=last")
    added = {"très bien": ["positive"], "gâché": ["negative"], "ça va": ["positive"]}
    assert labels_of(RunFolder(Path("last"))) == labels_of(OLD) | added


def test_a_new_copy_of_a_test_row_takes_it_out_of_the_score(cli, fast):
    cli("train", *fast, f"data.train={write_csv(Path('rows.csv'), MARKED[:60])}")
    first, *rest = stored_splits(OLD).test
    cli("update", "old", write_csv(Path("more.csv"), [(first.fields["text"] + " Thanks.", first.label)]), "run.dir=new")
    assert stored_splits(NEW).test == rest and len(labels_of(NEW)) == 61


@pytest.mark.parametrize("written", ["run-data.json", "parent-predictions.jsonl", "parent-prompt.json", "run.json"])
def test_a_kill_among_the_first_files_loses_nothing(cli, fast, data, monkeypatch, written):
    class Killed(BaseException):
        pass

    def replace_and_die(source, target):
        move(source, target)
        if target.name == written:
            raise Killed

    cli("train", *fast, *data, "prompt.init=All in all")
    command = ["update", "old", write_csv(Path("more.csv"), MARKED[100:105]), "run.dir=new"]
    move = Path.replace
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Path, "replace", replace_and_die)
        cli(*command)
    finished = cli("resume", "new") if written == "run.json" else cli(*command)
    assert NEW.export().prompt == OLD.export().prompt and "the update changed" in finished.out
    assert NEW.parent_export_file.is_file()
