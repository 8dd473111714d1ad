import pytest
import torch

from promptopt.learners import policy_gradient
from promptopt.learners.policy_gradient import clipped_loss, generalized_advantages
from promptopt.search.sampling import generator


def warmed_up(problem, *overrides):
    """A search whose adaptor and value head have left their start."""
    search = problem("learner=ppo", "learner.lr=3e-3", "budget.steps=3", *overrides).search()
    list(search.steps())
    return search


def test_gae_worked_example():
    rewards, values = torch.tensor([[0.0, 1.0, 4.0]]), torch.tensor([[1.0, 2.0, 3.0]])
    # The one-step errors are 1, 2 and 1.
    assert generalized_advantages(rewards, values, 0).tolist() == [[1, 2, 1]]
    assert generalized_advantages(rewards, values, 0.5).tolist() == [[2.25, 2.5, 1]]
    assert (generalized_advantages(rewards, values, 1) + values).tolist() == [[5, 5, 4]]


def test_the_clipped_objective_stops_pushing_past_the_range():
    ratios = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.1], requires_grad=True)
    loss = clipped_loss(ratios, torch.tensor([1.0, -1.0, 1.0, -1.0, 1.0]), 0.2)
    loss.backward()
    assert loss.item() == pytest.approx(-(1.2 - 1.5 + 0.5 - 0.8 + 1.1) / 5)
    assert ratios.grad.tolist() == pytest.approx([0, 0.2, -0.2, 0, -0.2])


def test_a_value_belongs_to_the_state_before_its_token(problem):
    _, rollout = warmed_up(problem, "search.words=3").learner.policy.sample(200, generator(0))
    for position in range(4):
        # The value is fixed by the tokens before it, though the token at its own position varies.
        starts = [tuple(row[:position]) for row in rollout.actions.tolist()]
        same = torch.tensor([start == max(starts, key=starts.count) for start in starts])
        assert len(rollout.actions[same, position].unique()) > 1
        assert rollout.values[same, position].std() < 1e-5
        assert position == 0 or rollout.values[:, position].std() > 1e-3


@pytest.mark.parametrize("context", ["null", "It was so good"])
@pytest.mark.parametrize(("size", "sizes"), [(1, [1] * 16), (5, [5, 5, 5, 1]), (99, [16])])
def test_the_ratio_starts_at_one_and_the_loss_covers_the_prompt_alone(problem, monkeypatch, context, size, sizes):
    search = warmed_up(problem, f"learner.minibatch={size}", "learner.epochs=2", f"policy_lm.context={context}")
    seen = []
    monkeypatch.setattr(policy_gradient, "clipped_loss", lambda *given: seen.append(given) or clipped_loss(*given))
    _, rollout = search.learner.policy.sample(16, generator(0))
    search.learner.update(rollout, torch.arange(16.0), 0.5, generator(1))
    assert [tuple(ratios.shape) for ratios, *_ in seen] == [(count, 4) for count in sizes] * 2
    assert (seen[0][0] - 1).abs().max() < 1e-4 < (seen[-1][0] - 1).abs().max()
    advantages = torch.cat([advantages for _, advantages, _ in seen[: len(sizes)]])
    assert [advantages.mean().item(), advantages.std(correction=0).item()] == pytest.approx([0, 1], abs=1e-3)


@pytest.mark.parametrize(("target", "direction"), [("null", 0), (1e-9, 1), (1e3, -1)])
def test_the_kl_weight_adapts_only_when_it_has_a_target(problem, target, direction):
    learner = warmed_up(problem, f"learner.kl_target={target}", "learner.kl_weight=0.5", "budget.steps=6").learner
    assert (learner.kl_weight - 0.5).sign() == direction


def test_the_kl_weight_has_a_floor(problem):
    search = warmed_up(problem, "learner.kl_target=1e3", "learner.kl_weight=0.5", "learner.epochs=1", "budget.steps=1")
    _, rollout = search.learner.policy.sample(4, generator(0))
    for step in range(30):
        search.learner.update(rollout, torch.arange(4.0), 0.5, generator(step))
    assert search.learner.kl_weight.item() == pytest.approx(0.05)


def test_the_kl_penalty_holds_the_policy_near_its_start(problem):
    def entropy(weight):
        search = warmed_up(problem, "learner.kl_target=null", f"learner.kl_weight={weight}", "budget.steps=1")
        for step in range(40):
            _, rollout = search.learner.policy.sample(16, generator(step))
            search.learner.update(rollout, rollout.actions.sum(1).float(), 0.5, generator(step))
        return rollout.entropies.mean()

    assert entropy(5) > entropy(0) + 0.5
