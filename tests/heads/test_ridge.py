import numpy as np
import pytest
from promptopt.tasks.classification.fitted.fitting import at_most, surer_half
from scipy.special import softmax

from promptopt.data.examples import Example
from promptopt.search.sampling import GroupedMinibatches
from promptopt.tasks.classification.fitted import ridge
from promptopt.tasks.classification.fitted.distillation import distilled_verbalizer

RANDOM = np.random.default_rng(0)
TRUTH = np.arange(60) % 3
CENTRES = RANDOM.normal(size=(3, 200))
FEATURES = 0.15 * CENTRES[TRUTH] + RANDOM.normal(size=(60, 200)) + 5
NO_WORDS = np.zeros((3, 200))


def accuracy(fit):
    return (fit.held_out.argmax(1) == TRUTH).mean()


def test_held_out_scores_are_those_of_a_ridge_regression_without_the_row():
    fit = ridge.fit({"a": ridge.View(FEATURES, NO_WORDS)}, TRUTH, [0.3])
    centred = FEATURES - FEATURES.mean(0)
    inputs = np.column_stack([centred / np.sqrt(np.square(centred).sum(1).mean()), np.full(60, ridge.BIAS_WEIGHT**0.5)])

    def predicted(rows):
        given, wanted = inputs[rows], np.eye(3)[TRUTH[rows]] - 1 / 3
        return inputs @ np.linalg.solve(given.T @ given + 0.3 * np.eye(201), given.T @ wanted)

    for row in (0, 31):
        without = predicted(np.arange(60) != row)[row]
        assert fit.errors[row] == pytest.approx(np.square(without - np.eye(3)[TRUTH[row]] + 1 / 3).sum())
        assert fit.held_out[row] == pytest.approx(without, abs=1 / 59)
    assert fit.head.scores({"a": FEATURES}) == pytest.approx(predicted(np.arange(60)), abs=1e-6)


def test_on_noise_the_held_out_accuracy_is_chance():
    draws = (np.random.default_rng(seed).normal(size=(63, 200)) for seed in range(20))
    found = [accuracy(ridge.fit({"a": ridge.View(each[:60], each[60:])}, TRUTH)) for each in draws]
    assert np.mean(found) == pytest.approx(1 / 3, abs=0.06) and min(found) > 0.1


@pytest.mark.parametrize(("rows", "classes"), [(2, 2), (6, 2), (10, 2), (10, 10)])
def test_a_few_rows_of_noise_do_not_look_learnable(rows, classes):
    truth, draws = np.arange(rows) % classes, np.random.default_rng(0).normal(size=(40, rows + classes, 200))
    fits = [ridge.fit({"a": ridge.View(each[:rows], each[rows:])}, truth) for each in draws]
    assert np.mean([fit.held_out.argmax(1) == truth for fit in fits]) < 1 / classes + 0.1


def test_label_words_help_when_they_are_right_and_do_no_harm_when_they_are_wrong():
    none, right, wrong = (ridge.fit({"a": ridge.View(FEATURES, w)}, TRUTH) for w in (NO_WORDS, CENTRES, -CENTRES))
    assert accuracy(right) > accuracy(none) + 0.15
    assert wrong.held_out == pytest.approx(none.held_out)


def test_noise_earns_no_confidence_and_a_clear_signal_earns_some():
    def confidence(features):
        fit = ridge.fit({"a": ridge.View(features, NO_WORDS)}, TRUTH)
        return softmax(fit.sharpness(TRUTH) * fit.held_out, 1).max(1).mean()

    assert np.mean([confidence(np.random.default_rng(seed).normal(size=(60, 200))) for seed in range(9)]) < 0.43
    assert 0.95 < confidence(FEATURES + CENTRES[TRUTH]) < 0.999


def test_distillation_combines_words_that_each_cover_part_of_a_class():
    logits = np.random.default_rng(0).normal(size=(60, 300)) / 3
    logits[np.arange(60), np.arange(60) % 6] += 6
    logits[:, 299] += 9
    found = distilled_verbalizer(logits, np.eye(3)[TRUTH], "abc", [str(i) for i in range(300)], 2)
    assert [set(words) for words in found.words.values()] == [{"0", "3"}, {"1", "4"}, {"2", "5"}]


def test_the_surer_half_is_taken_from_each_label():
    first = np.array([0.99, 0.98, 0.97, 0.96, 0.45, 0.4])
    assert surer_half(np.column_stack([first, 1 - first])) == [0, 1, 5]


def test_a_capped_fit_keeps_every_class():
    rows = [Example({"text": str(i)}, "rare" if i == 7 else "common") for i in range(500)]
    assert len(kept := at_most(10, rows)) <= 11 and rows[7] in kept


def test_with_many_classes_a_minibatch_has_several_rows_of_each_and_they_take_turns():
    batches = GroupedMinibatches([Example({"text": str(i)}, str(i % 77)) for i in range(385)], 24, 0)
    labels = [[row.label for row in batches[step]] for step in range(10)]
    assert {each.count(label) for each in labels for label in each} == {3}
    assert len({label for each in labels for label in each}) == 77
    assert len({row.fields["text"] for row in batches[0]}) == 24
