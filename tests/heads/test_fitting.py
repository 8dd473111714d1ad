"""The arithmetic of heads, on made-up features."""

from dataclasses import dataclass

import numpy as np
import pytest
from scipy.special import softmax

from promptopt.data.examples import Example
from promptopt.heads import calibration, ridge
from promptopt.heads.fitting import Fitter
from promptopt.heads.names import Names
from promptopt.heads.priors import with_priors, zero_shot_head
from promptopt.heads.pseudo_labels import PseudoLabels
from promptopt.heads.readers import Reader
from promptopt.heads.scope import fit_scope, in_scope
from promptopt.heads.windows import Windows
from promptopt.tasks.classifiers import measure
from promptopt.tasks.distillation import distilled_verbalizer

RANDOM = np.random.default_rng(0)
TRUTH = np.arange(60) % 3
TARGETS = np.eye(3)[TRUTH]
CENTRES = RANDOM.normal(size=(3, 200))
FEATURES = 0.15 * CENTRES[TRUTH] + RANDOM.normal(size=(60, 200)) + 5
NO_PRIOR = np.zeros((3, 200))
NAMES = Names({label: [label] for label in "abc"}, {})


@dataclass(frozen=True, eq=False)
class Table(Reader):
    """A row's text is the number of its features."""

    kind, model = "embedding", None
    table: np.ndarray
    weights: np.ndarray

    def features(self, rows):
        return self.table[[int(row.fields["text"]) for row in rows]]

    def prior(self, names):
        return self.weights


def examples(truth):
    return [Example({"text": str(index)}, "abc"[label]) for index, label in enumerate(truth)]


def clusters(truth, distance=2.0):
    centres = distance * np.eye(3, 20)
    return Table(centres[truth] + np.random.default_rng(0).normal(size=(len(truth), 20)), centres)


def accuracy(fit, truth=TRUTH):
    return (fit.held_out.argmax(1) == truth).mean()


@pytest.mark.parametrize("width", [200, 10])
def test_held_out_scores_are_those_of_a_ridge_regression_without_the_row(width):
    features = FEATURES[:, :width]
    fit, centred = ridge.regress(features, NO_PRIOR[:, :width], TARGETS, [0.3]), features - features.mean(0)
    inputs = np.column_stack([centred / np.sqrt(np.square(centred).sum(1).mean()), np.full(60, ridge.BIAS_FEATURE)])

    def predicted(rows):
        given = inputs[rows]
        return inputs @ np.linalg.solve(given.T @ given + 0.3 * np.eye(width + 1), given.T @ TARGETS[rows])

    for row in (0, 31):
        assert fit.held_out[row] == pytest.approx(predicted(np.arange(60) != row)[row])
    assert features @ fit.weights.T + fit.bias == pytest.approx(predicted(np.arange(60)), abs=1e-6)


@pytest.mark.parametrize("truth", [TRUTH, np.array([0] * 30 + [1] * 20 + [2] * 10)])
def test_constant_features_do_no_better_than_the_commonest_label(truth):
    fit = ridge.regress(np.ones((60, 200)), NO_PRIOR, np.eye(3)[truth])
    assert accuracy(fit, truth) <= np.bincount(truth).max() / 60


@pytest.mark.parametrize(("rows", "classes"), [(2, 2), (6, 2), (10, 2), (10, 10), (60, 3)])
def test_noise_does_not_look_learnable(rows, classes):
    truth, draws = np.arange(rows) % classes, np.random.default_rng(0).normal(size=(40, rows + classes, 200))
    found = [accuracy(ridge.regress(each[:rows], each[rows:], np.eye(classes)[truth]), truth) for each in draws]
    assert np.mean(found) < 1 / classes + 0.1


def test_a_prior_helps_when_it_is_right_and_does_no_harm_when_it_is_wrong():
    none, right, wrong = (ridge.regress(FEATURES, prior, TARGETS) for prior in (NO_PRIOR, CENTRES, -CENTRES))
    assert accuracy(right) > accuracy(none) + 0.15 and wrong.held_out == pytest.approx(none.held_out)


def test_a_reader_of_noise_does_not_dilute_a_good_one():
    good, noise = Table(FEATURES + CENTRES[TRUTH], NO_PRIOR), Table(RANDOM.normal(size=(60, 200)), NO_PRIOR)
    fitter = Fitter(NAMES, examples(TRUTH), "accuracy", False)
    assert fitter.errors([noise, good]).mean() < 1.2 * fitter.errors([good]).mean()


def test_noise_earns_no_confidence_and_a_clear_signal_earns_some():
    def confidence(features):
        held_out = ridge.regress(features, NO_PRIOR, TARGETS).held_out
        return softmax(calibration.sharpness(held_out, TARGETS) * held_out, 1).max(1).mean()

    assert np.mean([confidence(np.random.default_rng(seed).normal(size=(60, 200))) for seed in range(9)]) < 0.43
    assert 0.95 < confidence(FEATURES + CENTRES[TRUTH]) < 0.999


def test_every_one_of_many_rows_is_fitted():
    truth = np.array([0, 1] * 2500 + [2] * 40)
    reader, rows = clusters(truth, 8.0), examples(truth)
    head = Fitter(NAMES, rows, "macro_f1", False).fit([reader])
    assert len(head.held_out) == len(rows) and (head.scores(rows[-40:]).argmax(1) == 2).mean() > 0.9


def test_a_rare_class_is_lifted_for_macro_f1_and_not_for_accuracy():
    truth = np.array([0] * 190 + [1] * 10)
    estimates = np.stack([np.zeros(200), np.random.default_rng(0).normal(1.2 * truth - 3.2)], 1)
    found = {}
    for name in ("accuracy", "macro_f1"):
        slopes, shift, _ = calibration.for_one_label(estimates, np.eye(2)[truth], name)
        found[name] = measure((slopes * estimates + shift).argmax(1), truth).scores
    assert found["macro_f1"]["macro_f1"] > found["accuracy"]["macro_f1"]
    assert found["accuracy"]["accuracy"] > found["macro_f1"]["accuracy"]


@pytest.mark.parametrize(("world", "source"), [([0] * 8 + [1, 2], "estimated"), ([0, 1, 2], "labelled")])
def test_the_shares_move_only_where_the_unlabelled_rows_show_others(world, source):
    truth = np.append(TRUTH, np.resize(world, 390))
    rows = examples(truth)
    fitter = Fitter(NAMES, rows[:60], "accuracy", False)
    before = fitter.fit([clusters(truth)])
    after = with_priors(before, fitter, None, rows[60:])
    assert after.priors_source == source and after.priors == pytest.approx(np.bincount(world) / len(world), abs=0.12)
    old, new = ((head.scores(rows[60:]).argmax(1) == truth[60:]).mean() for head in (before, after))
    assert new > old if source == "estimated" else new == old


def test_names_alone_do_not_force_even_classes():
    truth = np.resize([0] * 8 + [1, 2], 400)
    head = zero_shot_head([clusters(truth, 3.0)], Windows(), NAMES, rows := examples(truth), None)
    assert (head.scores(rows).argmax(1) == truth).mean() > 0.9 and head.priors[0] > 0.7


def test_the_scope_keeps_rows_like_the_labelled_ones_and_refuses_others():
    truth = np.arange(400) % 3
    reader, rows = clusters(truth, 8.0), examples(truth)
    scope = fit_scope(Fitter(NAMES, rows[:90], "accuracy", False).fit([reader]), rows[:90], True)
    assert in_scope(scope, reader.table[90:], np.ones(310)).mean() > 0.9
    assert not in_scope(scope, np.roll(reader.table[90:], 10, 1), np.ones(310)).any()


def test_distillation_combines_words_that_each_cover_part_of_a_class():
    logits = np.random.default_rng(0).normal(size=(60, 300)) / 3
    logits[np.arange(60), np.arange(60) % 6] += 6
    logits[:, 299] += 9
    found = distilled_verbalizer(logits, TARGETS, "abc", [str(i) for i in range(300)], 2)
    assert [set(words) for words in found.words.values()] == [{"0", "3"}, {"1", "4"}, {"2", "5"}]


def test_the_surer_half_is_taken_from_each_label():
    first = np.array([0.99, 0.98, 0.97, 0.96, 0.45, 0.4])
    assert PseudoLabels([], "ab", np.column_stack([first, 1 - first])).surer_places(0.5) == [0, 1, 5]


def test_a_description_stands_in_for_a_code_and_joins_a_name():
    names = Names({"CAT_7": [" CAT_7"], "good": [" good"]}, {"CAT_7": "so terrible", "good": "It was great."})
    assert names.words == {"CAT_7": [" so terrible"], "good": [" good"]}
    assert names.claims() == ["so terrible", "good: It was great"]
    assert names.question() == "Which fits best: so terrible or good (It was great)?"


def test_of_two_readers_that_the_rows_cannot_tell_apart_the_trusted_one_counts_more():
    class Trusted(Table):
        def trust(self, names):
            return 3.0

    plain = clusters(TRUTH)
    head = Fitter(NAMES, examples(TRUTH), "accuracy", False).fit([plain, Trusted(plain.table, plain.weights)])
    assert np.linalg.norm(head.weights[1]) > 2 * np.linalg.norm(head.weights[0])
