import random
from contextlib import closing

import numpy as np

from promptopt.config.compose import compose
from promptopt.config.overrides import from_arguments
from promptopt.data.examples import Example
from promptopt.search.candidates import Candidates
from promptopt.search.evaluator import Objective, mean_reward
from promptopt.search.propose.climbing import Climb
from promptopt.tasks import open_task
from promptopt.workflows.splits import read_splits


class Planted:
    """A point for each word in its place, counted from the end."""

    def __init__(self, words):
        self.words = words

    def __call__(self, pairs):
        return np.array([[sum(map(str.__eq__, p.text.split()[::-1], self.words[::-1]))] for p, _ in pairs], float)


def test_the_climb_finds_a_planted_prompt_within_its_queries(generate):
    settings = compose(from_arguments([*generate, "budget.queries=5000", "prompt.length=3"]))
    with closing(open_task(settings, read_splits(settings).splits)) as task:
        words = [word.strip() for word in list(task.shortlist.words)[5:50:15]]
        rows = [Example({"text": str(i)}, "") for i in range(20)]
        objective = Objective(Planted(words), mean_reward)
        climb = Climb(task.evaluator, objective, task.template, rows, task.shortlist, random.Random(0))
        climb.run(700)  # too few to try every word
        assert 500 < task.budget.queries <= 700
        climb.run(3300)
        assert climb.milestones()[0].split() == words and len(climb.milestones()) > 1 and task.budget.queries <= 4000
        assert task.shortlist.policy(climb.vocabulary(4)).sample(1, None)[0][0].split() == words


def test_a_style_run_climbs_and_races_its_milestones(cli, style, monkeypatch):
    seen, entrants = [], Candidates.entrants
    monkeypatch.setattr(Candidates, "entrants", lambda self: seen.append((self, entrants(self))) or seen[0][1])
    cli("train", *style, "prompt.length=2", "budget.queries=700", "prompt.required=so")
    ((candidates, entrants),) = seen
    task = candidates.task
    racing = [each.text for each in entrants]
    assert task.choices.seeded and set(task.choices.seeded) <= set(racing) and task.budget.queries <= 700
    assert all("so" in prompt.lower().split() for prompt in racing)
