from dataclasses import replace

import numpy as np
import pytest

from promptopt.models.local import LocalLM
from promptopt.search.loop import Search


class Consistent:
    """A masked model that obeys Bayes' rule. Only `helpful` tells the label, and it is too rare to be proposed."""

    kind = "masked"

    def __init__(self, built):
        self.words = list(built.backbone.words)
        self.helpful = self.words[-1]
        self.labels = {e.fields["text"]: e.label for e in [*built.splits.train, *built.splits.dev]}

    def whole_words(self):
        return self.words

    def recall(self, question, answer):
        return answer()

    def lean(self, text, label_word):
        return 1.0 if (self.labels[text] == "positive") == (label_word.strip() == "great") else -1.0

    def score(self, inputs, words, precision):
        helped = [(text.text, self.helpful.strip() in prompt.text.split()) for text, _, prompt, *_ in inputs]
        return np.array([[self.lean(text, word) * helps for word in words] for text, helps in helped], np.float32)

    def fill(self, inputs, words):
        found = np.zeros((len(inputs), sum(role == "answer" for role, _ in inputs[0]), len(words)), np.float32)
        for row, segments in zip(found, inputs, strict=True):
            row[:, words.index(self.helpful)] = self.lean(segments[0].text, segments[-2].text) - 9
        return found


@pytest.mark.parametrize("growth", [0.2, 0])
def test_growth_finds_a_rare_word_that_tells_the_label(problem, growth):
    built = problem(f"search.growth={growth}", "search.words=4", "budget.queries=2000")
    lm = Consistent(built)
    search = Search(replace(built, task=replace(built.task, lm=lm)))
    assert lm.helpful not in search.policy.vocabulary.pieces
    list(search.steps())
    list(search.select())
    assert (lm.helpful.strip() in search.standings(1)[0].prompt.split()) == bool(growth)
    assert search.budget.queries <= 2000


def test_growth_survives_a_checkpoint(problem):
    built = problem("search.words=4", "budget.queries=2000")
    whole, first = Search(built), Search(built)
    expected = [(step.reward, step.loss, step.queries) for step in whole.steps()]
    found = [(step.reward, step.loss, step.queries) for _, step in zip(range(4), first.steps(), strict=False)]
    second = Search(built, first.checkpoint())
    assert 0 < len(first.history.grown) < len(whole.history.grown)
    assert found + [(step.reward, step.loss, step.queries) for step in second.steps()] == expected


def test_a_repeated_run_finds_its_growth_in_the_cache(cli, quick, monkeypatch):
    fills, fill = [], LocalLM.fill
    monkeypatch.setattr(LocalLM, "fill", lambda *arguments: fills.append(1) or fill(*arguments))
    cli("train", *quick, "budget.queries=1600", "run.dir=first")
    assert len(fills) > 5
    fills.clear()
    cli("train", *quick, "budget.queries=1600", "run.dir=second")
    assert len(fills) == 1  # the proposal
    assert cli("export", "first", "--top", 20).out == cli("export", "second", "--top", 20).out


@pytest.mark.parametrize("override", ["task.words=[[terrible,bad],great]", "prompt.fluent=true", "budget.queries=900"])
def test_where_growth_does_not_apply(problem, override):
    search = Search(problem("budget.queries=2000", "budget.steps=2", override))
    assert len(list(search.steps())) == 2 and not search.history.growth_steps
