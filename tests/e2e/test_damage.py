"""Damaged files, bad rows and awkward systems lose nothing in silence."""

import io
import json
import shutil
import signal
import sys
from pathlib import Path

import pytest

from promptopt.cli.main import main
from tests.stored import UNTIMED


@pytest.fixture(scope="module")
def trained(quick, tmp_path_factory):
    path = tmp_path_factory.mktemp("trained") / "run"
    more = ["budget.steps=3", "run.checkpoint_seconds=0", "cache.enabled=false", f"run.dir={path}"]
    assert main(["train", *quick, *more]) == 0
    return path


@pytest.fixture
def run(trained):
    return shutil.copytree(trained, Path("run"))


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def outcome(run):
    return json.loads((run / "result.json").read_text()) | UNTIMED, (run / "prompt.json").read_text()


@pytest.mark.parametrize("name", ["result.json", "prompt.json"])
@pytest.mark.parametrize("damage", [truncate, Path.unlink])
def test_resume_rebuilds_a_damaged_outcome(cli, run, name, damage):
    before = outcome(run)
    damage(run / name)
    cli("resume", run)
    assert outcome(run) == before


def test_lost_steps_are_reported(cli, run):
    truncate(run / "metrics.jsonl")
    cli("report", run)
    assert "lacks 2 of 3 steps" in (run / "report.html").read_text(encoding="utf-8")
    assert "lacks 2 of 3 steps" in cli("resume", run).err
    assert "lacks 2 of 3 steps" in cli("resume", run, "budget.steps=4").err


def test_a_resume_that_finds_no_whole_checkpoint_leaves_the_result(cli, run):
    before = {path.name: path.read_bytes() for path in run.iterdir() if path.is_file()}
    for path in (run / "checkpoints").iterdir():
        truncate(path)
    assert "untouched" in cli("resume", run, "budget.steps=4", code=1).err
    assert {path.name: path.read_bytes() for path in run.iterdir() if path.is_file()} == before


def test_predict_writes_every_row_before_a_bad_one(cli, run):
    good = json.dumps({"text": "fine"}) + "\n"
    Path("rows.jsonl").write_text(good * 1501 + '{"text": \n' + good)
    finished = cli("predict", run, "rows.jsonl", code=2)
    assert len(finished.out.splitlines()) == 1501 and "partial: it has only the first 1,501 rows" in finished.err


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_predict_writes_utf_8_whatever_the_system_prefers(run, monkeypatch, encoding):
    Path("rows.csv").write_text("text\n東京 café\n", encoding="utf-8")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding))
    assert main(["predict", str(run), "rows.csv"]) == 0
    assert "東京 café" in sys.stdout.buffer.getvalue().decode()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_is_not_lost_in_an_import_that_swallows_exceptions(cli, quick, monkeypatch, number):
    class Swallowing:
        """It does what torch does while it imports NumPy."""

        def find_spec(self, name, *_):
            if name == "promptopt.workflows.starting":
                try:  # noqa: SIM105
                    signal.raise_signal(number)
                except BaseException:
                    pass

    import promptopt.workflows.starting

    monkeypatch.delitem(sys.modules, "promptopt.workflows.starting")
    monkeypatch.delattr(promptopt.workflows, "starting")
    monkeypatch.setattr(sys, "meta_path", [Swallowing(), *sys.meta_path])
    cli("train", *quick, "run.dir=run", code=128 + number)
    assert not Path("run").exists()
