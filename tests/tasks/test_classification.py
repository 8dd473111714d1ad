import numpy as np
import pytest

from promptopt.config.compose import compose
from promptopt.data.examples import Example
from promptopt.errors import UserError
from promptopt.prompts.prompt import Prompt, Template
from promptopt.tasks import rewards as metrics
from promptopt.tasks.classifiers import measure
from promptopt.tasks.distillation import distilled_verbalizer
from promptopt.tasks.verbalizers import LabelScores, check_distinct, given_words


def test_the_gap_reward():
    scores = np.log([[0.7, 0.2, 0.1], [0.7, 0.2, 0.1]])
    assert metrics.gap_rewards(scores, np.array([0, 2])) == pytest.approx([200 * 0.5, 180 * -0.6])


def test_the_brier_reward():
    scores = np.log([[0.7, 0.2, 0.1], [0.7, 0.2, 0.1]]) / metrics.SHARPNESS
    assert metrics.brier_rewards(scores, np.array([0, 2])) == pytest.approx([100 - 9 - 4 - 1, 100 - 49 - 4 - 81])


def test_the_likelihood_reward():
    truth = np.array([0, 0, 2])
    assert metrics.likelihood_rewards(np.ones((3, 3)), truth) == pytest.approx([0, 0, 0])
    assert metrics.likelihood_rewards(99 * np.eye(3)[truth], truth) == pytest.approx([100] * 3)
    # Leads of 0 and 4 are drawn to 1 and 3, and a deficit of a million counts as 20.
    found = metrics.likelihood_rewards(np.array([[0, 0], [4, 0], [1e6, 0]]), np.array([0, 0, 1]))
    assert found == pytest.approx(100 * (1 - np.log2(1 + np.exp([-1, -3, 20]))))


def test_macro_f1_counts_each_class_alike():
    predicted, truth = np.array([0, 0, 0, 0]), np.array([0, 0, 0, 1])
    found = measure(predicted, truth).scores
    assert found == pytest.approx({"accuracy": 0.75, "macro_f1": (6 / 7 + 0) / 2})


def test_calibration_removes_a_bias_whatever_the_class_sizes():
    truth = np.array([0] * 9 + [1])
    scores = np.eye(2)[truth] + [0, 6]
    assert metrics.calibration_offsets(scores, truth) == pytest.approx([3, -3])


class Fixed:
    def score(self, inputs, words, precision):
        return np.log([[{"a": 0.1, "b": 0.3, "c": 0.6}[word] for word in words]] * len(inputs))


def test_synonyms_add_up_and_rare_classes_weigh_as_much():
    question, prompt = (
        LabelScores(Fixed(), {"x": ["a", "b"], "y": ["c"]}),
        Prompt("", Template.parse("{text}{prompt}{mask}")),
    )
    examples = [Example({"text": ""}, label) for label in "xxxy"]
    scores = question([(prompt, example) for example in examples])
    assert np.exp(scores[0]) == pytest.approx([0.4, 0.6])
    reward = metrics.LabelReward(metrics.balanced_reward("gap"), "xy")
    assert reward(scores, examples) == pytest.approx((180 * -0.2 + 200 * 0.2) / 2)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, {"no": [" no"], "yes": [" yes"]}),
        ({"task.words": "[[bad, not good],fine]"}, {"no": [" bad", " not good"], "yes": [" fine"]}),
        ({"task.words": "{yes:A,no:B}", "task.word_space": "false"}, {"no": ["B"], "yes": ["A"]}),
    ],
)
def test_words_are_typed_plainly(overrides, expected):
    assert given_words(compose({"task": "classify", **overrides}).task, ["no", "yes"]) == expected


@pytest.mark.parametrize("words", ["[a]", "{no:a,maybe:b}", "[a,'']", "[Ġa,b]"])
def test_bad_words_are_refused(words):
    with pytest.raises(UserError, match=r"task\.words"):
        given_words(compose({"task.words": words}).task, ["no", "yes"])


def test_labels_may_not_share_a_word():
    with pytest.raises(UserError, match="'x' and 'y' have the same label word"):
        check_distinct({"x": [" Good"], "y": [" bad", " good"]}, str.lower)


def test_automatic_words_find_the_telling_ones():
    truth = np.arange(30) % 3
    log_probs = np.random.default_rng(0).normal(size=(30, 200))
    log_probs[:, [7, 8, 9]] += 4 * np.eye(3)[truth]
    log_probs[:, 0] += 20  # likely, but the same for every class
    words = distilled_verbalizer(log_probs, np.eye(3)[truth], "abc", [str(i) for i in range(200)]).words
    assert [each[0] for each in words.values()] == ["7", "8", "9"]
    check_distinct(words, str)
