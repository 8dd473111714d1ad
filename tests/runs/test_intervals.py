import numpy as np
import pytest

from promptopt.runs.intervals import lead_interval, score_interval


@pytest.mark.parametrize(
    ("values", "score", "ends"),
    [
        ([1] * 20, "accuracy", (0.8389, 1)),
        ([0] * 20, "accuracy", (0, 0.1611)),
        ([1] * 9 + [0], "accuracy", (0.5958, 0.9821)),
        ([100] * 9 + [0], "exact_match", (59.58, 98.21)),
        ([100, 100, 70], "chrf", (46.97, 100)),
        ([0, 0, 30], "chrf", (0, 53.03)),
        ([50] * 20, "chrf", (41.94, 58.06)),
        ([100, 100, 130], "reward", (66.97, 153.03)),
    ],
)
def test_the_interval_of_a_score_has_width_and_stays_in_range(values, score, ends):
    found = score_interval(np.array(values, float), score)
    assert (found.mean, found.low, found.high) == pytest.approx((np.mean(values), *ends), rel=1e-3)


@pytest.mark.parametrize(
    ("gains", "ends"),
    [([1] * 8, (0.4281, 1)), ([0] * 8, (-0.2772, 0.2772)), ([-1, -1, 0], (-1, 0.3012)), ([0.1, 0.6], (-1, 1))],
)
def test_so_does_that_of_a_lead(gains, ends):
    found = lead_interval(np.array(gains, float), "accuracy")
    assert (found.mean, found.low, found.high) == pytest.approx((np.mean(gains), *ends), rel=1e-3)
