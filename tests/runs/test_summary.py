"""The text that ends a run."""

from pathlib import Path

import pytest

from promptopt.report import show_run
from promptopt.report.tables import points
from promptopt.runs.folder import RunFolder
from promptopt.runs.records import Interval, Metrics
from tests.runs import made_up


@pytest.fixture
def ending(capsys):
    def lines(result, **parts):
        show_run(RunFolder(made_up.write_run(Path("run"), result, **parts)))
        return capsys.readouterr().out.splitlines()

    return lines


def test_a_finished_run_is_set_beside_its_baselines(ending):
    assert ending(made_up.result()) == [
        'Prompt: "This movie simply"',
        "",
        "test (1,821 rows)       accuracy  macro-F1  95% interval",
        "learned prompt              83.9      81.9  82.2 to 85.5",
        'manual prompt "It was"      82.2      80.2  80.4 to 83.9',
        "empty prompt                52.2      50.2  49.9 to 54.5",
        "majority class              49.9      47.9  47.6 to 52.2",
        "",
        "11,968 queries, 70 steps, 3 min 12 s. The search used up its queries.",
        "Saved in run",
        "Next: promptopt predict run FILE",
    ]


def test_a_classifier_ends_with_its_own_models_and_their_speed(ending):
    lines = ending(made_up.result(rows_a_second=12.5, steps=0, stop_reason="steps"), export=made_up.HEAD)
    assert lines[0] == "Classifier: an/embedder + a/judge" and lines[3].split()[:2] == ["classifier", "83.9"]
    assert lines[-4:-2] == [
        "At 12.5 rows a second, 10,000 rows take 13 min 20 s on this machine.",
        "Done in 3 min 12 s.",
    ]


def test_a_chat_run_ends_with_its_ladder_and_the_way_to_its_request(ending):
    lines = ending(made_up.result(baselines=made_up.LADDER), export=made_up.CHAT)
    rungs = ["your messages", "with examples", "with a bias", "another rung", "with the learned words (saved)"]
    assert [line.split("  ")[0] for line in lines[3:8]] == rungs
    assert lines[-1] == "Next: promptopt export run --format request"


def test_a_rung_that_was_not_kept_stays_on_the_ladder(ending):
    lines = ending(made_up.result(baselines=made_up.LADDER, duplicates=["examples"]), export=made_up.CHAT)
    assert [line.split("  ")[0] for line in lines[3:6]] == ["your messages", "with examples (saved)", "with a bias"]


def test_without_a_test_split_dev_is_reported_under_its_own_name(ending):
    dev = {"dev": made_up.metrics(0.75, 32)}
    text = "\n".join(ending(made_up.result(metrics=dev, baselines={"empty_tuned": dev, "manual": None})))
    assert "dev (32 rows)" in text and "without the learned words      75.0      73.0" in text
    assert "test" not in text and "manual" not in text


def test_an_interrupted_run_shows_its_prompt_with_control_characters_escaped(ending):
    assert ending(made_up.interrupted(prompt=" a\n\x1b[2J", steps=1)) == [
        r'Best prompt so far: " a\n\x1b[2J"',
        "",
        "No measured score.",
        "",
        "11,968 queries, 1 step, 3 min 12 s. The run was interrupted.",
        "Saved in run",
    ]


def test_a_tie_is_shown_as_zero_but_a_lead_on_a_tiny_scale_is_kept():
    assert points(Interval(mean=0.1, low=0.05, high=0.2), "accuracy") == "+10.0 (+5.0 to +20.0)"
    assert points(Interval(mean=-4e-16, low=-6.6, high=6.6), "reward") == "+0.000 (-6.600 to +6.600)"
    assert points(Interval(mean=2e-6, low=1e-6, high=3e-6), "reward") == "+0.000002000 (+0.000001000 to +0.000003000)"


def test_a_stored_interval_is_shown_within_the_range_of_its_score(ending):
    stored = {
        "metrics": {"test": Metrics.of({"chrf": 95}, 3)},
        "intervals": {"learned": Interval(mean=95, low=80, high=110)},
    }
    assert ending(made_up.result(baselines={}, **stored))[3].endswith("80.0 to 100.0")
