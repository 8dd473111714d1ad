import pytest

from promptopt.report.charts import MAX_POINTS, axis_over, curves, score_axis
from promptopt.runs.intervals import proportion_interval


@pytest.mark.parametrize(
    ("right", "examples", "interval"),
    [(81, 263, (0.2553, 0.3662)), (0, 20, (0, 0.1611)), (20, 20, (0.8389, 1))],
)
def test_wilson_intervals(right, examples, interval):
    found = proportion_interval(right / examples, examples)
    assert (found.low, found.high) == pytest.approx(interval, abs=1e-4)


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        ([-13, 71], "-20 0 20 40 60 80"),
        ([0.1, 0.6], "0.1 0.2 0.3 0.4 0.5 0.6"),
        ([0, 0], "0 0.2 0.4 0.6 0.8 1"),
        ([0, 9000], "0 2k 4k 6k 8k 10k"),
        ([0, 6_100_000], "0 2M 4M 6M 8M"),
    ],
)
def test_axes_have_round_ticks(values, labels):
    axis = axis_over(values)
    assert " ".join(map(axis.label, axis.ticks)) == labels


def test_an_accuracy_axis_stays_between_0_and_1():
    assert score_axis("accuracy", [0.01, 1]).ticks == score_axis("accuracy", []).ticks == (0, 0.2, 0.4, 0.6, 0.8, 1)


def test_a_long_run_is_averaged_down():
    chart = curves({"mean": [range(12_000), [0, 10] * 6000]})
    assert (len(chart.lines["mean"][0]), chart.steps_a_point) == (MAX_POINTS, 40)
    assert {y for _, y in chart.lines["mean"][0]} == {100 - chart.y.at(5)}
