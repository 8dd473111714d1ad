import json
from pathlib import Path

import pytest

import promptopt
from promptopt.runs.folder import RunFolder
from tests.tiny import SHORT_ROWS, write_csv

RUN = RunFolder(Path("run"))
NAMES = "task.labels=[negative,positive]"


def test_names_and_texts_are_enough_and_the_run_says_it_has_no_score(cli, models, opinions):
    finished = cli("train", *models, NAMES, f"data.unlabelled={opinions}", "run.dir=run")
    assert "no measured score" in finished.err and "No measured score" in finished.out and not RUN.result().metrics
    assert set(promptopt.load("run").predict([text for text, _ in SHORT_ROWS])) == {"negative", "positive"}
    cli("report", "run")
    assert "no measured score" in (page := Path("run/report.html").read_text()) and "interrupted" not in page
    assert "Set data.test" in cli("eval", "run", code=2).err
    assert "Every test row is a copy" in cli("eval", "run", f"data.test={opinions}", code=2).err
    test = write_csv(Path("test.csv"), [*SHORT_ROWS[:5], ("so great", "positive"), ("so bad", "negative")])
    assert json.loads(cli("eval", "run", f"data.test={test}", "--json").out)["examples"] == 2
    assert "--explain" in cli("predict", "run", opinions, "--explain", code=2).err
    cli("resume", "run", "budget.steps=3", "budget.queries=2000")
    assert RUN.result().steps == 3


def test_a_test_file_gives_a_score_and_stays_out_of_the_fit(cli, models, opinions):
    test = write_csv(Path("test.csv"), SHORT_ROWS[:10])
    cli("train", *models, NAMES, f"data.unlabelled={opinions}", f"data.test={test}", "run.dir=run")
    head = RUN.export().head
    assert list(RUN.result().metrics) == ["test"] and head.labelled_rows == 0
    again = cli("eval", "run", "--prompt", RUN.result().prompt, "--prompt", "so", "--json").out.splitlines()
    assert all("fitted head" in line for line in again)
    assert json.loads(again[0])["metrics"] == RUN.result().metrics["test"].scores
    assert head.unlabelled_rows == sum(row not in SHORT_ROWS[:10] for row in SHORT_ROWS)


def test_unlabelled_rows_stand_in_for_a_label_without_examples(cli, models, opinions):
    train = write_csv(Path("train.csv"), [row for row in SHORT_ROWS if row[1] == "negative"][:8])
    assert "no example of 'positive'" in cli("train", *models, NAMES, f"data.train={train}", code=2).err
    finished = cli("train", *models, NAMES, f"data.train={train}", f"data.unlabelled={opinions}", "run.dir=run")
    assert "no example of 'positive'" in finished.err
    assert "positive" in promptopt.load("run").predict([text for text, _ in SHORT_ROWS])


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ([], "task.labels="),
        ([NAMES, "task.descriptions={neutral: Neither}"], "task.descriptions has 'neutral'"),
        ([NAMES, "task.verbalizer=words"], "task.verbalizer=fitted"),
        (["task.labels=[" + ",".join(f"c{number}" for number in range(40)) + "]"], "has only 60 rows"),
    ],
)
def test_mistakes_are_refused_before_any_weights_load(cli, models, opinions, more, message):
    finished = cli("train", *models, f"data.unlabelled={opinions}", *more, code=2)
    assert message in finished.err and "Loading" not in finished.err


def test_a_sweep_without_scores_counts_as_finished(cli, models, opinions):
    cli("train", "-m", *models, NAMES, f"data.unlabelled={opinions}", "budget.steps=0", "seed=0,1", "hydra.sweep.dir=s")
    page = Path(cli("report", "s").out.strip()).read_text()
    assert "<b>2</b> finished" in page and "interrupted" not in page
