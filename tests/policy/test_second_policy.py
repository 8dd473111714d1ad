"""The search and every learner work with a policy that shares no code with ours."""

import pytest
import torch

from promptopt.policy.policy import Rollout
from tests.loaded import best, finish

PHRASES = ["It was", "All in all", "I found it", "So"]


class Table:
    """One logit and one value for each of a few whole phrases, with no language model."""

    def __init__(self):
        self.adaptor = torch.nn.ParameterDict({"logits": torch.zeros(len(PHRASES)), "value": torch.zeros(())})

    @torch.no_grad()
    def sample(self, count, generator, inputs=()):
        log_probs = self.adaptor["logits"].log_softmax(-1)
        actions = (
            log_probs.exp().multinomial(count, True, generator=generator) if generator else log_probs.argmax()[None]
        )
        actions, ones = actions[:, None], torch.ones(count, 1)
        entropy = -(log_probs.exp() * log_probs).sum()
        rollout = Rollout(actions, log_probs[actions], ones * entropy, ones * self.adaptor["value"], {})
        return [PHRASES[action] for action in actions], rollout

    def logits(self, rollout, adaptor=None):
        return (adaptor or self.adaptor)["logits"].expand(*rollout.actions.shape, -1)

    def prior(self, rollout):
        return None

    def values(self, rollout):
        return self.adaptor["value"].expand(rollout.actions.shape)

    def constants(self):
        return {}


@pytest.mark.parametrize("name", ["sql", "reinforce", "ppo"])
def test_a_learner_moves_another_policy_to_the_best_phrase(problem, name):
    built = problem(f"learner={name}", "learner.lr=0.02", "search.examples=all", "search.propose=false")
    policy = Table()
    built.shortlist.policy = lambda *_: policy
    search = built.search()
    task = search.task
    rows = built.splits.train
    rewards = search.task.evaluator.rewards(task.objective, [task.prompt(text) for text in PHRASES], rows)
    task.rewards = lambda replies, rows, progress, real=task.rewards: real(replies, rows, 1.0)
    finish(search)
    assert policy.adaptor["logits"].argmax() == rewards.argmax() and policy.adaptor["logits"].max() > 0
    assert best(search).prompt.text in PHRASES and "adaptor.logits" in search.checkpoint().tensors
