import pytest

from promptopt.app.config import compose
from promptopt.errors import UserError
from promptopt.learners.schedules import learning_rate
from promptopt.search.loop import Search
from promptopt.search.state import History


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [1, 1, 1]), ("linear", [1, 0.75, 0.5]), ("cosine", [1, 0.853553, 0.5])],
)
def test_the_optimizer_follows_the_schedule(problem, schedule, rates):
    search = Search(problem(f"learner.schedule={schedule}", "learner.lr=1e-3", "budget.steps=4", "budget.queries=null"))
    found = [(step.lr, search.learner.optimizer.param_groups[0]["lr"]) for step in search.steps()]
    assert found[:3] == [pytest.approx((1e-3 * rate,) * 2, rel=1e-5) for rate in rates]


def test_the_rate_halves_at_each_plateau_of_the_reward():
    settings, history, rates = compose({"learner.schedule": "plateau", "learner.lr": "8"}).learner, History(), []
    for reward in [*range(10), *[0] * 7, 99, 99]:
        history.record(["a"], [reward], 1, plateau_steps=3)
        rates.append(learning_rate(settings, 0.5, history.plateaus))
    assert rates == [8] * 12 + [4] * 3 + [2] * 4


def test_a_decay_needs_an_end():
    with pytest.raises(UserError, match="needs to know when the run ends"):
        compose({"learner.schedule": "cosine", "budget.queries": "null", "budget.patience": "5"})
