from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from promptopt.config.compose import compose
from promptopt.data.examples import Example
from promptopt.prompts.prompt import Template
from promptopt.search.budget import Budget
from promptopt.search.evaluator import Evaluator
from promptopt.search.propose import cloze

WORDS = [" likely", " telling", " misleading", " partial", *(f" filler{i}" for i in range(40))]


class Planted:
    """Each text is its own label. `telling` fits before the true label word, and `partial` before "a" always."""

    def __init__(self):
        self.asked = []

    def whole_words(self):
        return WORDS

    def fill(self, inputs, words):
        self.asked += inputs
        found = np.full((len(inputs), 1, len(words)), -5.0, np.float32)
        for row, segments in zip(found, inputs, strict=True):
            text, answer = segments[0].text, segments[-1].text
            right = text[0] == answer
            row[0, :4] = [-3.0, -5.0 - 0.1 * (not right), -5.0 + 0.1 * (not right), -9.0 + 4 * (answer == "a")]
        return found


def propose(labels, queries=1000):
    rows = [Example({"text": f"{label}{i}"}, label) for i, label in enumerate(labels)]
    lm, template = Planted(), Template.parse("{text} {prompt} {mask}")
    budget = Budget(compose({"task": "sst2"}).budget, 2)
    proposal = cloze.Cloze(Evaluator(budget), lm, template, {label: [label] for label in labels}, WORDS, 1)
    found = proposal.telling(cloze.groups(rows, 0, queries), len(WORDS))
    return dict(zip(found.pieces, found.prior[0].tolist(), strict=True)), lm.asked, budget


@pytest.mark.parametrize("labels", ["ab" * 4, "abc" * 4, "a" * 9 + "bbc"])
def test_a_word_that_tells_the_labels_apart_beats_one_that_is_only_likely(labels):
    prior, _, _ = propose(labels)
    assert prior[" telling"] > prior[" likely"] > prior[" filler0"] > prior[" misleading"]
    # A liking for one label word is no contrast: only its mean likelihood counts.
    assert prior[" partial"] - prior[" filler0"] == pytest.approx(-2 * (1 - 1 / len(set(labels))), abs=0.01)


@given(st.text("abcde", min_size=1, max_size=40), st.integers(1, 100))
def test_every_query_is_new_counted_and_affordable(labels, queries):
    prior, asked, budget = propose(labels, queries)
    assert len(asked) == len(set(asked)) == budget.queries <= queries
    assert np.isfinite(list(prior.values())).all()


def test_each_wrong_label_takes_its_turn():
    _, asked, _ = propose("abc" * 4)
    assert Counter(each[0].text[0] + each[-1].text for each in asked) == {
        a + b: 4 if a == b else 2 for a in "abc" for b in "abc"
    }
