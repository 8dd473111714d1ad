import pytest

from promptopt.config.compose import compose
from promptopt.errors import UserError
from promptopt.learners import learning_rate
from promptopt.search.budget import Budget
from promptopt.search.state import History


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [1, 1, 1]), ("linear", [1, 0.75, 0.5]), ("cosine", [1, 0.853553, 0.5])],
)
def test_the_optimizer_follows_the_schedule(problem, schedule, rates):
    search = problem(
        f"learner.schedule={schedule}", "learner.lr=1e-3", "budget.steps=4", "budget.queries=null"
    ).search()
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


def test_a_decay_starts_in_full_after_a_costly_proposal(problem, tiny):
    search = problem(f"task_lm.name={tiny('gpt2')}", "learner.schedule=linear", "learner.lr=1e-3").search()
    assert search.task.budget.queries > 200
    rates = [step.lr for step in search.steps()]
    assert rates[0] > 0.8e-3 and rates[-1] < 0.2e-3


def test_a_run_with_patience_alone_still_makes_progress():
    budget = Budget(compose({"budget.queries": "null", "budget.patience": "5"}).budget, 2, race=0.2)
    budget.spend(4800)
    assert budget.progress(30) == pytest.approx(0.5)
