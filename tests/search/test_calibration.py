"""Calibration allows for the labels' shares where the pool shows uneven ones."""

from pathlib import Path

import numpy as np
import pytest

from promptopt.config.compose import compose
from promptopt.data.examples import Example
from promptopt.heads.building import HeadBuilder
from promptopt.heads.pseudo_labels import PseudoLabels, priors_in_use
from promptopt.runs.folder import RunFolder
from promptopt.tasks import verbalizers
from tests.tiny import MARKED, write_csv

WORDS = {"a": [" no"], "b": [" yes"]}


@pytest.mark.parametrize("scale", [0.5, 1.0, 3.0])
def test_the_boundary_is_that_of_bayes_rule_whatever_the_scale_of_the_scores(scale):
    """The classes lie at -1 and 1 with a deviation of 1, so the log-odds are twice the position."""
    truth = np.arange(4000) % 2
    positions = 2 * truth - 1 + np.random.default_rng(0).normal(size=len(truth))
    scores, rows = np.stack([0 * positions, scale * positions + 7], 1), [Example({}, "ab"[each]) for each in truth]
    for shares, wanted in ((None, 0), ({"b": 0.1, "a": 0.9}, np.log(9) / 2)):
        offsets = verbalizers.calibrated(WORDS, scores, rows, shares).offsets
        assert (offsets["a"] - offsets["b"] - 7) / scale == pytest.approx(wanted, abs=0.1)


@pytest.mark.parametrize(
    ("rows", "share", "setting", "found"),
    [(200, 0.8, "auto", True), (200, 0.55, "auto", False), (10, 0.8, "auto", False), (200, 0.8, "labelled", False)],
)
def test_only_clearly_uneven_shares_count(rows, share, setting, found):
    pool = PseudoLabels([], ["a", "b"], np.tile([share, 1 - share], (rows, 1)))
    shares = priors_in_use(pool, compose({"task": "sst2"}).task.model_copy(update={"shares": setting}), pool.labels)
    assert shares == (pytest.approx({"a": share, "b": 1 - share}, abs=0.01) if found else None)


def test_stated_shares_come_before_the_pools():
    task = compose({"task": "sst2"}).task.model_copy(update={"shares": {"B": 3, "a": 1}})
    for pool in (None, PseudoLabels([], ["a", "b"], np.tile([0.8, 0.2], (200, 1)))):
        assert priors_in_use(pool, task, ["a", "b"]) == {"a": 0.25, "b": 0.75}


def test_a_run_and_its_eval_read_every_prompt_with_the_pools_shares(cli, quick, tiny, monkeypatch):
    def lopsided(builder, head):
        return PseudoLabels(
            builder.unlabelled, builder.models.names.labels, np.tile([0.95, 0.05], (len(builder.unlabelled), 1))
        )

    monkeypatch.setattr(HeadBuilder, "pseudo_labels", lopsided)
    write_csv(Path("pool.csv"), [(text,) for text, _ in MARKED[:100]], ["text"])
    given = [each for each in quick if "calibrate" not in each]
    cli("train", *given, "task.calibrate=true", "data.unlabelled=pool.csv", "budget.steps=2", "run.dir=run")
    assert {each.prediction for each in RunFolder(Path("run")).predictions()} == {"negative"}

    seen, offsets = [], verbalizers.prior_offsets
    monkeypatch.setattr(verbalizers, "prior_offsets", lambda *given: seen.append(given[-1]) or offsets(*given))
    cli("eval", "run", "--prompt", "so")
    cli("eval", "run", "--prompt", "so", "task.shares=labelled")
    assert len(seen) == 1 and seen[0][0] > 0.9


@pytest.mark.parametrize("common", ["negative", "positive"])
def test_label_words_without_a_pool_are_read_with_stated_shares(cli, quick, common):
    given = [each for each in quick if "calibrate" not in each]
    shares = ",".join(f"{label}:{999 if label == common else 1}" for label in ("negative", "positive"))
    cli("train", *given, "task.calibrate=true", f"task.shares={{{shares}}}", "budget.steps=2", "run.dir=run")
    assert {each.prediction for each in RunFolder(Path("run")).predictions()} == {common}


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("task.calibrate=true task.shares=[1,2,3]", "one number for each"),
        ("task.calibrate=false task.shares=[1,2]", "this run has neither"),
    ],
)
def test_shares_that_label_words_cannot_use_are_refused_before_any_weights_load(cli, quick, more, message):
    finished = cli("train", *(each for each in quick if "calibrate" not in each), *more.split(), code=2)
    assert message in finished.err and "Loading" not in finished.err
