"""Early exits, on made-up features and in a run on tiny models."""

import json
import runpy
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax

import promptopt
from promptopt.heads.cascade import best_plan, expected_losses, with_exits
from promptopt.heads.fitting import Fitter
from promptopt.runs.folder import RunFolder
from tests.heads.test_fitting import NAMES, Table, examples
from tests.tiny import MARKED, ROOT, write_csv

TRUTH = np.arange(1300) % 3
ROWS = examples(TRUTH)
NEW = ROWS[300:]


@dataclass(frozen=True, eq=False)
class Counting(Table):
    seen: list = field(default_factory=list)

    def time(self, characters):
        return characters

    def features(self, rows):
        self.seen.extend(rows)
        return super().features(rows)


def made_up_head(labelled=90, unlabelled=210, distances=(2.0, 1.5, 2.5)):
    random = np.random.default_rng(0)
    centres = [distance * np.eye(3, 8) for distance in distances]
    readers = [Counting(each[TRUTH] + random.normal(size=(len(TRUTH), 8)), each) for each in centres]
    head = Fitter(NAMES, ROWS[:labelled], "accuracy", several=False).fit(readers)
    rows = ROWS[: labelled + unlabelled]
    head = with_exits(head, [each.features(rows) for each in readers], head.honest_scores(rows, "train"), 50, 0.005)
    for reader in readers:
        reader.seen.clear()
    return head


def test_later_readers_see_fewer_rows_at_little_cost():
    head = made_up_head()
    done = []
    found = softmax(head.honest_scores(NEW, "test", done.append), 1)
    first, second, third = (len(reader.seen) for reader in head.readers)
    assert sum(done) == len(NEW) == first > second > third and third < 0.6 * first
    accuracy = np.mean(found.argmax(1) == TRUTH[300:])
    assert accuracy > np.mean(replace(head, exits=()).scores(NEW).argmax(1) == TRUTH[300:]) - 0.01
    assert found.max(1).mean() == pytest.approx(accuracy, abs=0.04)


def test_a_row_gets_the_same_scores_in_any_batch():
    head = made_up_head()
    assert np.vstack([head.scores([row]) for row in NEW[:200]]) == pytest.approx(head.scores(NEW)[:200])


def test_a_few_rows_give_no_exits():
    assert not made_up_head(30, 30).exits


def test_the_reader_that_settles_most_rows_comes_first():
    head = made_up_head(distances=(1.0, 1.5, 3.5))
    assert head.readers[0].prior(NAMES).max() == 3.5


def test_the_plan_is_the_fastest_within_the_allowed_loss():
    confidence = np.array([0.6, 0.9, 0.7, 0.8])
    losses = np.array([0.3, 0.01, 0.2, 0.03])
    plans = [best_plan([confidence], [losses], np.array([1.0, 3.0]), allowed) for allowed in (0.001, 0.02, 1.0)]
    assert [plan.thresholds for plan in plans] == [[np.inf], [0.8], [0.6]]
    assert [plan.time for plan in plans] == pytest.approx([1, 0.625, 0.25])


def test_losing_a_rare_label_counts_for_more():
    probabilities = np.array([[0.9, 0.1, 0.0]] * 9 + [[0.1, 0.9, 0.0]] * 9 + [[0.1, 0.0, 0.9]])
    losses = expected_losses(probabilities, np.array([1] + [0] * 8 + [1] * 9 + [0]))
    assert losses[0] == pytest.approx(0.8) and losses[-1] > 3 * losses[0] and not losses[1:-1].any()


@pytest.fixture
def with_pool(fitted):
    write_csv(Path("pool.csv"), [(text,) for text, _ in MARKED[100:200]], ["text"])
    return [*fitted, "data.test=test.csv", "data.unlabelled=pool.csv", "budget.steps=0"]


def test_every_way_of_predicting_takes_the_exits(cli, train, with_pool, tiny, monkeypatch):
    monkeypatch.setattr("promptopt.heads.building.ALLOWED_LOSS", 0.03)
    finished, result, export = train(*with_pool, f"task_lm.name={tiny('nli', 1)}")
    assert "skips the later models" in finished.out
    # One exit lies between the entailment model's two claims.
    assert 1 in [len(each.weights[-1][0]) for each in export.head.exits]
    stored = RunFolder(Path("run")).predictions()
    texts = [row.fields["text"] for row in stored]
    wanted = [pytest.approx(row.probabilities, abs=1e-3) for row in stored]
    assert promptopt.load("run").predict_proba(texts) == wanted
    assert json.loads(cli("eval", "run", "--json").out.splitlines()[0])["metrics"] == result.metrics["test"].scores
    content = json.loads(Path("run/prompt.json").read_text())
    Path("prompt.json").write_text(json.dumps(content))
    assert list(map(runpy.run_path(f"{ROOT}/docs/examples/without_promptopt.py")["classify"], texts)) == wanted
    cli("export", "run", "--format", "onnx", "--output", "onnx")
    assert runpy.run_path(ROOT / "docs/examples/with_onnx.py")["classify"](texts) == wanted

    content["head"]["exits"][0]["weights"][0][0].pop()
    Path("prompt.json").write_text(json.dumps(content))
    assert "do not fit its readers" in cli("predict", "prompt.json", "test.csv", code=2).err
    del content["head"]["exits"]
    Path("prompt.json").write_text(json.dumps(content))
    assert promptopt.load("prompt.json").predict_proba(texts) != wanted


def test_an_accurate_run_asks_every_reader(train, with_pool):
    _, _, export = train(*with_pool, "task.effort=accurate", "task.readers=[]")
    assert len(export.head.readers) == 2 and not export.head.exits


def test_a_run_ends_with_its_speed_unless_the_cache_had_the_rows(train, with_pool):
    finished, result, _ = train(*with_pool, name="my run")
    assert f"{result.rows_a_second:,.1f} rows a second" in finished.out
    assert finished.out.endswith("Next: promptopt predict 'my run' FILE\n")
    finished, result, _ = train(*with_pool)
    assert result.rows_a_second is None and "rows a second" not in finished.out
