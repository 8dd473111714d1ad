import random

import numpy as np

from promptopt.data.examples import Example
from promptopt.search.candidates import Candidates
from promptopt.search.evaluator import Evaluator, Objective, mean_reward
from promptopt.tasks.generation.climbing import Climb


class Planted:
    """A point for each word in its place, counted from the end."""

    def __init__(self, words):
        self.words = words

    def __call__(self, pairs):
        return np.array([[sum(map(str.__eq__, p.text.split()[::-1], self.words[::-1]))] for p, _ in pairs], float)


def test_the_climb_finds_a_planted_prompt_within_its_queries(problem):
    built = problem("budget.queries=5000", "prompt.length=3")
    words, budget = [word.strip() for word in list(built.backbone.words)[5:50:15]], built.context().budget
    rows, objective = [Example({"text": str(i)}, "") for i in range(20)], Objective(Planted(words), mean_reward)
    climb = Climb(Evaluator(budget), objective, built.plan.task.template, rows, built.proposer, random.Random(0))
    climb.run(700)  # too few to try every word
    assert 500 < budget.queries <= 700
    climb.run(3300)
    assert climb.milestones()[0].split() == words and len(climb.milestones()) > 1 and budget.queries <= 4000
    assert built.proposer.policy(climb.vocabulary(4)).sample(1, None)[0][0].split() == words


def test_a_style_run_climbs_and_races_its_milestones(cli, style, monkeypatch):
    seen, entrants = [], Candidates.entrants
    monkeypatch.setattr(Candidates, "entrants", lambda self: seen.append((self, entrants(self))) or seen[0][1])
    cli("train", *style, "prompt.length=2", "budget.queries=700", "prompt.required=so")
    ((candidates, entrants),) = seen
    problem, racing = candidates.problem, [each.text for each in entrants]
    assert problem.setup.seeded and set(problem.setup.seeded) <= set(racing) and problem.context.budget.queries <= 700
    assert all("so" in prompt.lower().split() for prompt in racing)
