"""`predict --output` and `predict --student`."""

import io
import json
import re
import signal
from pathlib import Path

import numpy as np
import pytest

import promptopt
from promptopt.cli.main import main
from promptopt.runs.folder import locked
from tests.e2e.signalled import exit_code, start
from tests.tiny import MARKED, write_csv

ROWS = [(index, f"{MARKED[index % len(MARKED)][0]} {index}") for index in range(800)]
OUT = Path("out.csv")


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    rows = write_csv(folder / "rows.csv", MARKED[:60])
    models = [f"task_lm.name={tiny('roberta')}", f"policy_lm.name={tiny('gpt2')}", f"task.embedder={tiny('bert')}"]
    settings = [f"data.train={rows}", "budget.steps=0", "cache.enabled=false", "device=cpu", f"run.dir={folder}/run"]
    assert main(["train", *models, *settings]) == 0
    return folder / "run"


@pytest.fixture
def command(run):
    write_csv(Path("in.csv"), ROWS, ["id", "text"])
    return ["predict", str(run), "in.csv"]


def test_a_killed_job_ends_with_the_same_file(cli, command, table):
    whole = cli(*command).out
    assert [row["id"] for row in table(whole)] == [str(index) for index in range(800)]
    command += ["--output", str(OUT)]
    assert exit_code(start(command, "promptopt.cli.outputs.OutputFile._append", 3, signal.SIGKILL)) == -signal.SIGKILL
    assert len(table(OUT.read_text())) == 16
    # The kill might as well have come in the middle of a line.
    OUT.write_bytes(whole.encode()[: OUT.stat().st_size + 1000])
    assert "already has 80 rows" in cli(*command).err
    assert OUT.read_bytes() == whole.encode()
    assert "is complete, with 800 rows" in cli(*command).err
    assert OUT.read_bytes() == whole.encode()
    assert not any(ROWS[-1][1] in file.read_text() for file in Path(".out.csv.job").iterdir())


def test_a_changed_job_and_another_file_are_refused(cli, command, run):
    write_csv(Path("in.csv"), ROWS[:5], ["id", "text"])
    assert "never overwrites" in cli(*command, "--output", "in.csv", code=2).err
    command += ["--output", OUT]
    cli(*command)
    written = OUT.read_text()
    with locked(Path(".out.csv.job")):
        assert "Another promptopt" in cli(*command, code=2).err
    assert "options has changed" in cli(*command, "--format", "jsonl", code=2).err
    export = json.loads((run / "prompt.json").read_text())
    export["head"]["bias"][0] += 1
    Path("other.json").write_text(json.dumps(export))
    assert "classifier has changed" in cli("predict", "other.json", *command[2:], code=2).err
    for edited in ("mine", written + "mine", written.replace("id", "ID")):
        OUT.write_text(edited)
        assert "not as predict left it" in cli(*command, code=2).err
        assert OUT.read_text() == edited
    write_csv(Path("in.csv"), ROWS[:6], ["id", "text"])
    assert "input has changed" in cli(*command, code=2).err
    OUT.unlink()
    assert "complete, with 6 rows" in cli(*command).err


def test_a_long_job_shows_its_progress_and_is_offered_a_student(cli, command, run, monkeypatch):
    for name in ("progress.LINE_SECONDS", *(f"cli.predict.{x}" for x in ("LINE_SECONDS", "LONG_SECONDS", "LONG_ROWS"))):
        monkeypatch.setattr(f"promptopt.{name}", 0)
    err = cli(*command).err
    assert re.search(r"Predicting +42%, \d\d:\d\d left, 336 rows done, [\d,.]+ a second", err)
    assert err.count("--student") == 1
    monkeypatch.setattr("sys.stdin", io.StringIO("text\ngreat\nbad\n"))
    assert "2 rows done" in cli("predict", run, "-").err
    monkeypatch.setattr("sys.stdin", io.StringIO("text\ngreat\nbad\n"))
    assert "save it as a file" in cli("predict", run, "-", "--output", OUT, code=2).err


def test_a_student_answers_the_rows_that_it_is_sure_of(cli, command, table, tiny, monkeypatch):
    monkeypatch.setattr("promptopt.workflows.student.TAUGHT_FRACTION", 0.75)
    # The run's own embedder stands in for both the default one and the small one.
    for name in ("DEFAULT_EMBEDDER", "SMALL_EMBEDDER"):
        monkeypatch.setattr(f"promptopt.workflows.student.{name}", tiny("bert"))
    full = table(cli(*command).out)
    taught = cli(*command, "--student")
    assert re.search(r"On 100 other rows, the student answered [\d.]+%, and [\d.]+% got the full", taught.err)
    pairs = list(zip(table(taught.out), full, strict=True))
    agrees = [own["prediction"] == other["prediction"] for own, other in pairs if own["by_student"] == "true"]
    assert len(agrees) > 50 and np.mean(agrees) > 0.9
    whole = promptopt.load(without_exits(command[1])).predict([text for _, text in ROWS])
    assert all(own["prediction"] == x for (own, _), x in zip(pairs, whole, strict=True) if own["by_student"] == "false")

    command += ["--student", "--output", OUT]
    for target in ("workflows.student.RowProgress", "cli.predict._JobProgress"):
        with monkeypatch.context() as patch:
            patch.setattr(f"promptopt.{target}.advance", stop_after(256))
            cli(*command, code=130)
    cli(*command)
    assert OUT.read_bytes() == taught.out.encode() and not Path(".out.csv.job/cache").exists()

    monkeypatch.setattr("promptopt.workflows.student.LARGEST_LOSS", -1)
    dropped = cli(*command[:-2])
    assert "which is too much" in dropped.err and {row["by_student"] for row in table(dropped.out)} == {"false"}


def without_exits(run):
    export = json.loads(Path(run, "prompt.json").read_text())
    export["head"]["exits"] = []
    Path("whole.json").write_text(json.dumps(export))
    return "whole.json"


def stop_after(limit):
    done = []

    def advance(_, rows):
        done.append(rows)
        if sum(done) > limit:
            raise KeyboardInterrupt

    return advance


def test_where_there_is_no_student(cli, command, quick):
    assert "too few texts" in cli(*command, "--student").err
    assert "--min-confidence" in cli(*command, "--student", "--min-confidence", "0.5", code=2).err
    cli("train", *quick, "budget.steps=0", "run.dir=words")
    assert "needs a head" in cli("predict", "words", "in.csv", "--student", code=2).err


def test_a_bad_row_is_refused_before_the_output_is_begun(cli, run):
    Path("in.jsonl").write_text('{"text": "great"}\n' * 1500 + '{"text": ["bad"]}\n')
    assert "line 1501" in cli("predict", run, "in.jsonl", "--output", OUT, code=2).err
    assert not OUT.exists()
    printed = cli("predict", run, "in.jsonl", code=2)
    assert len(printed.out.splitlines()) == 1500 and "only the first 1,500 rows" in printed.err
