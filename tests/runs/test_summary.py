from promptopt.report.tables import eval_table, points, result_rows, run_summary
from promptopt.runs.records import Interval, Metrics
from tests.runs import made_up


def test_a_finished_run_is_set_beside_its_baselines():
    assert run_summary(made_up.result()).splitlines() == [
        'Prompt: "This movie simply"',
        "",
        "                           test (1,821 rows)         dev (32 rows)",
        "per cent                  accuracy  macro-F1    accuracy  macro-F1",
        "learned prompt                83.9      81.9        87.5      85.5",
        'manual prompt "It was"        82.2      80.2        75.0      73.0',
        "empty prompt                  52.2      50.2        50.0      48.0",
        "majority class                49.9      47.9        50.0      48.0",
        "",
        "11,968 queries, 70 steps, 3 min 12 s. Stopped: query budget reached.",
    ]


def test_without_a_test_split_dev_is_reported_under_its_own_name():
    dev = {"dev": made_up.metrics(0.75, 32)}
    text = run_summary(made_up.result(metrics=dev, baselines={"empty_tuned": dev, "manual": None}))
    assert "dev (32 rows)" in text
    assert "without the learned words        75.0      73.0" in text
    assert "test" not in text and "manual" not in text


def test_a_baseline_may_lack_a_split():
    text = run_summary(made_up.result(baselines={"empty": {"test": made_up.metrics(0.5)}}))
    assert text.splitlines()[5].split() == ["empty", "prompt", "50.0", "48.0", "-", "-"]


def test_an_interrupted_run_shows_its_prompt_with_control_characters_escaped():
    assert run_summary(made_up.interrupted(prompt=" a\n\x1b[2J", steps=1)).splitlines() == [
        r'Best prompt so far: " a\n\x1b[2J"',
        "",
        "Not evaluated.",
        "11,968 queries, 1 step, 3 min 12 s. Stopped: interrupted.",
    ]


def test_a_tie_is_shown_as_zero_but_a_lead_on_a_tiny_scale_is_kept():
    assert points(Interval(mean=0.1, low=0.05, high=0.2), "accuracy") == "+10.0 (+5.0 to +20.0)"
    assert points(Interval(mean=-4e-16, low=-6.6, high=6.6), "reward") == "+0.000 (-6.600 to +6.600)"
    assert points(Interval(mean=2e-6, low=1e-6, high=3e-6), "reward") == "+0.000002000 (+0.000001000 to +0.000003000)"


def test_a_run_of_no_steps_is_simply_done():
    assert run_summary(made_up.result(steps=0, stop_reason="steps")).endswith("0 steps, 3 min 12 s. Done.")


def test_a_stored_interval_is_shown_within_the_range_of_its_score():
    stored = {
        "metrics": {"test": Metrics.of({"chrf": 95}, 3)},
        "intervals": {"learned": Interval(mean=95, low=80, high=110)},
    }
    assert "80.0 to 100.0" in eval_table(result_rows(made_up.result(baselines={}, **stored)))
