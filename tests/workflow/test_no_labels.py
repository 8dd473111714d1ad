import json
from pathlib import Path

import numpy as np
import pytest

import promptopt
from promptopt.config.compose import compose
from promptopt.data.examples import Splits
from promptopt.runs.folder import RunFolder
from promptopt.tasks.classification.fitted.ridge import View
from promptopt.tasks.classification.fitted.zero_shot import zero_shot_head
from promptopt.tasks.classification.plan import plan_classification
from tests.tiny import SHORT_ROWS, write_csv

RUN = RunFolder(Path("run"))
NAMES = "task.labels=[negative,positive]"


def test_self_training_mends_names_that_point_only_roughly_at_their_classes():
    random, truth = np.random.default_rng(0), np.arange(300) % 3
    centres = 3 * np.eye(3, 40)
    view = View(centres[truth] + random.normal(size=(300, 40)) + 5, centres + random.normal(size=(3, 40)))
    by_names = ((view.features - view.features.mean(0)) @ view.labels.T).argmax(1)
    found = zero_shot_head({"state": view}).scores({"state": view.features}).argmax(1)
    assert (found == truth).mean() > (by_names == truth).mean() + 0.15


def test_names_and_texts_are_enough_and_the_run_says_it_has_no_score(cli, models, opinions):
    finished = cli("train", *models, NAMES, f"data.unlabelled={opinions}", "run.dir=run")
    assert "no measured score" in finished.err and "No measured score" in finished.out and not RUN.result().metrics
    assert set(promptopt.load("run").predict([text for text, _ in SHORT_ROWS])) == {"negative", "positive"}
    cli("report", "run")
    assert "no measured score" in (page := Path("run/report.html").read_text()) and "interrupted" not in page
    assert "Set data.test" in cli("eval", "run", code=2).err
    assert json.loads(cli("eval", "run", f"data.test={opinions}", "--json").out)["examples"] == 60
    assert "--explain" in cli("predict", "run", opinions, "--explain", code=2).err
    cli("resume", "run", "budget.steps=3")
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


def test_a_description_stands_in_for_a_code_and_joins_a_name(models):
    described = "task.descriptions={cat_7: so terrible, Good: it was great}"
    settings = compose(dict(each.split("=", 1) for each in [*models, "task=classify", described]))
    labels = ["CAT_7", "good"]
    with plan_classification(settings, labels).models() as (_, make_fitter):
        fitter = make_fitter(Splits([], [], [], labels), False)
        assert fitter.words == {"CAT_7": [" so terrible"], "good": [" good"]}
        vectors = fitter.embedder.embed(["so terrible", "good", "it was great"])
        np.testing.assert_allclose(fitter._label_embeddings, [vectors[0], vectors[1:].mean(0)], atol=1e-5)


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
