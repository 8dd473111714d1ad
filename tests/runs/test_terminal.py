"""What reaches the terminal, and what happens when nothing can be written."""

import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest

from promptopt.cli.main import main
from tests.tiny import SHORT_ROWS, write_csv

ESCAPES = "\x1b]0;x\x07\x9b2J"
RUN = f"run{ESCAPES}"


def is_harmless(text):
    return not set(text) & set("\x1b\x07\x9b")


@pytest.fixture
def run(cli, quick):
    write_csv(Path("rows.csv"), [(text + ESCAPES, label + ESCAPES) for text, label in SHORT_ROWS])
    trained = cli("train", *quick, "data.train=rows.csv", "budget.steps=1", "run.dir=run")
    export = json.loads(Path("run/prompt.json").read_text())
    export |= {"prompt": ESCAPES, "template": export["source_template"].replace("{prompt}", ESCAPES)}
    Path("run/prompt.json").write_text(json.dumps(export))
    Path("run").rename(RUN)
    return trained


def test_control_characters_reach_a_file_of_rows_but_never_the_terminal(run, cli, capsys, monkeypatch):
    printed = [run, cli("export", RUN), cli("report", RUN), cli("eval", RUN), cli("predict", RUN, ESCAPES, code=2)]
    printed.append(as_json := cli("export", RUN, "--format", "json"))
    assert all(is_harmless(each.out + each.err) for each in printed)
    assert json.loads(as_json.out)["prompt"] == ESCAPES
    with pytest.raises(SystemExit):
        main(["list", ESCAPES])
    assert is_harmless(capsys.readouterr().err)

    assert next(csv.DictReader(io.StringIO(cli("predict", RUN, "rows.csv").out)))["text"].endswith(ESCAPES)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert is_harmless(shown := cli("predict", RUN, "rows.csv").out) and "]0;x" in shown


def test_nor_do_they_through_the_warnings_and_errors_of_the_library():
    code = "import logging, sys, promptopt; logging.getLogger('promptopt.data').warning('odd %s', sys.argv[1]); "
    code += "raise promptopt.UserError(sys.argv[1])"
    shown = subprocess.run([sys.executable, "-c", code, ESCAPES], capture_output=True, text=True).stderr
    assert is_harmless(shown) and shown.startswith("odd \\u001b") and "UserError: \\u001b" in shown


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="This system has no device that is always full.")
def test_every_command_names_a_full_disk(run, cli, quick, monkeypatch):
    commands = [[], ["--help"], ["--version"], ["list"], ["export", RUN], ["report", RUN], ["eval", RUN]]
    commands += [["predict", RUN, "rows.csv"], ["train", *quick, "--dry-run"], ["train", *quick, "budget.steps=0"]]
    for command in commands:
        with Path("/dev/full").open("w") as full, monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", full)
            assert "error: Could not write the output: No space left on device." in cli(*command, code=1).err
