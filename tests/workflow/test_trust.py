import json
import re
from pathlib import Path

import pytest

from promptopt.report.predictions import find_confidence, suspects
from promptopt.runs.folder import RunFolder
from promptopt.runs.records import Prediction
from tests.tiny import SHORT_ROWS, write_csv


def row(label, share, text="x"):
    shares = {"a": share, "b": 1 - share}
    return Prediction(
        split="test", fields={"text": text}, label=label, prediction=max(shares, key=shares.get), probabilities=shares
    )


def test_accuracy_against_the_share_answered():
    found = find_confidence([row("a", 0.96), row("b", 0.15), row("b", 0.65), row("a", 0.65)])
    assert found.thresholds == [(0.5, 1, 0.75), (0.7, 0.5, 1), (0.8, 0.5, 1), (0.9, 0.25, 1), (0.95, 0.25, 1)]
    assert found.calibration_error == pytest.approx((0.04 + 0.15 + 0.3) / 4)
    assert find_confidence([row("a", 1.0), row("a", 0.0)]) is None


def test_the_least_likely_label_is_suspected_first():
    rows = [row("a", 0.4, "doubtful"), row("a", 0.9, "fine"), row("b", 0.95, "slip")]
    assert [each.fields["text"] for each in suspects(rows)] == ["slip", "doubtful"]


def test_the_report_and_explain_show_the_users_own_rows_as_text(cli, models, table):
    rows = [(f"<b>{text}", label) for text, label in SHORT_ROWS]
    cli("train", *models, f"data.train={write_csv(Path('rows.csv'), rows)}", "run.dir=run")
    cli("report", "run")
    page = Path("run/report.html").read_text()
    assert "Accuracy against the share answered" in page and "&lt;b&gt;" in page.partition('id="suspects"')[2]
    for found in table(cli("predict", "run", "rows.csv", "--explain").out):
        assert found["nearest_1"].lower() == found["text"].lower() != found["nearest_2"].lower()
        assert (found["nearest_3"], found["nearest_3_label"]) in rows


def test_a_sweep_over_yaml_files_and_a_paired_comparison_of_its_runs(cli, models, opinions):
    Path("a.yaml").write_text(f"data:\n  train: {opinions}\nprompt:\n  init: It was\n")
    Path("b.yaml").write_text(f"data:\n  train: {opinions}\ntask:\n  template: '{{prompt}} {{mask}} {{text}}'\n")
    assert "config=b.yaml" in cli("train", "-m", "--config", "a.yaml,b.yaml", *models, "hydra.sweep.dir=sweep").out
    runs = [RunFolder(Path("sweep", name)) for name in "01"]
    assert [run.manifest().settings.prompt.init for run in runs] == ["It was", None]
    page = Path(cli("report", "sweep/0", "sweep/1").out.strip()).read_text()
    first, second = (run.result().metrics["test"].scores["accuracy"] for run in runs)
    lead, low, high = map(float, re.search(r"<b>(\S+)</b>, with .* from\s+(\S+) to (\S+)\.\s", page).groups())
    assert lead == pytest.approx(100 * (second - first), abs=0.06) and low <= lead <= high and "task.template" in page

    cli(
        "train",
        *models,
        f"data.train={opinions}",
        f"data.test={write_csv(Path('t.csv'), [('new', 'positive')])}",
        "run.dir=c",
    )
    assert "too few for a paired interval" in Path(cli("report", "c", "sweep/0").out.strip()).read_text()
    assert json.loads(Path("sweep/sweep.json").read_text())["jobs"][0]["overrides"] == {"config": "a.yaml"}
