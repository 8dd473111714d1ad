import json
import math

import pytest
import torch

from promptopt.learners import learner_class, soft_q, z_scores
from promptopt.learners.policy_gradient import reinforce_loss
from promptopt.policy.policy import taken
from promptopt.prompts.words import Vocabulary
from promptopt.search.sampling import generator
from tests.tiny import SHARED


def test_soft_q_matches_the_papers_implementation():
    if not (SHARED / "soft_q_case.json").exists():
        pytest.skip("../shared/data/soft_q_case.json is absent")
    case = json.loads((SHARED / "soft_q_case.json").read_text())
    logits, target, actions, rewards = (
        torch.tensor(case[k]) for k in ("logits", "target_logits", "actions", "rewards")
    )
    parts = (taken(logits.log_softmax(-1), actions), target.logsumexp(-1), rewards)
    found = {
        "one_step": soft_q.one_step_residuals(*parts).square().sum(-1).mean().item(),
        "multi_step": soft_q.multi_step_residuals(*parts).square().sum(-1).mean().item(),
        "both": soft_q.soft_q_loss(logits, target, actions, rewards).item(),
    }
    assert found == pytest.approx(case["loss"], rel=1e-5)


def test_soft_q_worked_example():
    # Two even choices twice: A = -ln 2 and W = ln 2. With R = 1 the residuals are (-ln 2, -1) and (-ln 2 - 1, -1).
    logits, ln2 = torch.zeros(1, 2, 2), math.log(2)
    loss = soft_q.soft_q_loss(logits, logits, torch.zeros(1, 2, dtype=torch.long), torch.ones(1))
    assert loss.item() == pytest.approx((ln2**2 + 1 + (ln2 + 1) ** 2 + 1) / 2)


def test_soft_q_is_content_with_prior_times_exp_reward():
    prior, rewards = torch.tensor([0.9, 0.1]).log().expand(2, 1, 2), torch.tensor([0.0, 3.0])
    actions, best = torch.tensor([[0], [1]]), prior + rewards
    assert soft_q.soft_q_loss(best, best, actions, rewards, prior) == pytest.approx(0, abs=1e-9)
    assert soft_q.soft_q_loss(best, best, actions, rewards + 7, prior) == pytest.approx(49)
    assert soft_q.soft_q_loss(best, best, actions, rewards + 7, prior, centre=True) == pytest.approx(0, abs=1e-9)


def test_reinforce_has_a_baseline_and_an_entropy_bonus():
    logits, actions = torch.tensor([0.8, 0.2]).log().expand(2, 1, 2), torch.tensor([[0], [1]])
    entropy = -(0.8 * math.log(0.8) + 0.2 * math.log(0.2))
    loss = reinforce_loss(logits, actions, torch.tensor([101.0, 99.0]), entropy_bonus=0.5)
    assert loss.item() == pytest.approx(-(math.log(0.8) - math.log(0.2)) / 2 - 0.5 * entropy)


def test_z_scores_use_the_population_deviation_and_survive_ties():
    found = z_scores(torch.tensor([[1.0, 3.0], [5.0, 5.0]]))
    assert found.flatten().tolist() == pytest.approx([-1 / 1.0001, 1 / 1.0001, 0, 0])


def train_on_a_planted_prompt(problem, *overrides):
    """The greedy prompt after training, and the planted one, which is one of 20**4."""
    built = problem("policy_lm.hidden=128", *overrides)
    settings, words = built.settings, list(built.backbone.words)[:20]
    policy = built.shortlist.policy(Vocabulary(words))
    learner = learner_class(settings.learner.name)(policy, settings.learner)
    planted = [words[i].strip() for i in (11, 3, 17, 6)]
    for step in range(200):
        texts, rollout = policy.sample(16, generator(0, step))
        rewards = [sum(a == b for a, b in zip(text.split(), planted, strict=True)) for text in texts]
        learner.update(rollout, torch.tensor(rewards, dtype=torch.float32), step / 200, generator(1, step))
    return policy.sample(1, None)[0][0].split(), planted


@pytest.mark.parametrize(
    "learner",
    [
        ["learner=sql"],
        ["learner=fitted_q"],
        ["learner=reinforce", "learner.lr=5e-4"],
        ["learner=ppo", "learner.lr=2e-4"],
        ["learner=sql", "learner.lr=2e-4", "learner.replay=0", "learner.updates=3", "learner.max_boost=1"],
    ],
)
def test_each_learner_finds_a_planted_prompt(problem, learner):
    # The tiny backbone is 48 times narrower than GPT-2, so it needs larger steps.
    found, planted = train_on_a_planted_prompt(problem, "learner.lr=2e-3", *learner)
    assert found == planted


def test_the_random_control_does_not(problem):
    found, planted = train_on_a_planted_prompt(problem, "learner=random")
    # A policy that is still flat picks its first word at every position.
    assert found == [next(iter(problem().backbone.words)).strip()] * 4 != planted


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_fitted_q_beats_random_sampling_on_a_noisy_reward(problem, seed):
    def last_reward(*overrides):
        """The mean number of planted words in the last steps' prompts. The learner sees that number plus noise."""
        built = problem("policy_lm.hidden=128", f"seed={seed}", *overrides)
        policy = built.shortlist.policy(Vocabulary(list(built.backbone.words)[:20]))
        learner = learner_class(built.settings.learner.name)(policy, built.settings.learner)
        means = []
        for step in range(60):
            random = generator(seed, step)
            _, rollout = policy.sample(24, random)
            hits = (rollout.actions == torch.tensor([11, 3, 17, 6])).sum(1).float()
            learner.update(rollout, hits + torch.randn(24, generator=random), step / 60, random)
            means.append(hits.mean().item())
        return sum(means[-5:]) / 5

    # Chance is 4 / 20.
    assert last_reward("learner=random") < 0.4
    assert last_reward("learner=fitted_q") > 2


def test_the_target_follows_the_adaptor_slowly(problem):
    search = problem("learner.updates=1", "learner.target_rate=0.25").search()
    next(search.steps())
    trained = search.learner.policy.adaptor.last.weight
    assert trained.abs().max() > 0
    torch.testing.assert_close(search.learner.target.last.weight, 0.25 * trained, atol=0, rtol=1e-5)


@pytest.mark.parametrize("boost", [1, 1.2])
def test_a_wide_policy_raises_the_reward_scale_up_to_its_limit(problem, boost):
    search = problem(f"learner.max_boost={boost}", "learner.min_entropy=0", "budget.steps=6").search()
    assert len(list(search.steps())) == 6
    assert search.learner._scale_factor.item() == pytest.approx(boost)


def test_the_entropy_floor_keeps_soft_q_from_collapsing(problem):
    def last_entropy(floor):
        sharp = ["learner.lr=1e-2", "learner.reward_scale=30", "learner.final_reward_scale=30", "search.words=12"]
        search = problem(*sharp, f"learner.min_entropy={floor}", "budget.queries=null", "budget.steps=40").search()
        return sum(step.entropy for step in list(search.steps())[-10:]) / 10

    assert last_entropy(0) < 1.0 < last_entropy(2)
