import itertools
import time
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from promptopt.config.compose import compose
from promptopt.data.examples import Example, Splits
from promptopt.prompts.prompt import Prompt, Template
from promptopt.search.budget import Budget
from promptopt.search.evaluator import Evaluator, Objective, grid
from promptopt.search.propose.cloze import Cloze
from promptopt.search.sampling import Minibatches, balanced
from promptopt.search.selection import last_round_rows, successive_halving
from promptopt.settings import BudgetSettings
from promptopt.tasks.rewards import LabelReward, balanced_reward, truth_of
from promptopt.tasks.verbalizers import LabelScores
from promptopt.tasks.word_setup import first_faithful
from tests.loaded import best, finish

TEMPLATE = Template.parse("{text} {prompt} {mask}")
WORDS = {"0": [" no"], "1": [" yes"]}


def examples(count, start=0):
    return [Example({"text": str(i)}, str(i % 2)) for i in range(start, start + count)]


class Planted:
    """The prompt "q" favours the right class by q / 100, under noise that is fixed for each pair."""

    def __init__(self, noise=0.05, bias=0.0, rough=None):
        self.noise, self.bias, self.rough = noise, bias, rough or {}

    def score(self, inputs, words, precision):
        rows = []
        for segments in inputs:
            text, prompt = int(segments[0].text), int(segments[2].text)
            noise = np.random.default_rng([text, prompt]).normal(size=2) @ [self.noise, self.rough.get(precision, 0)]
            lean = prompt / 100 * (1 if text % 2 else -1) + noise + self.bias
            rows.append([lean if word == " yes" else 0.0 for word in words])
        return np.array(rows)

    estimate = score


@pytest.mark.parametrize("family", ["roberta", "gpt2"])
@pytest.mark.parametrize("mode", [[], ["experiment=paper"], ["prompt.length=1", "search.words=3"]])
@pytest.mark.parametrize("queries", [1, 150, 2000])
def test_no_pair_is_scored_twice_and_every_query_is_counted(problem, tiny, monkeypatch, family, mode, queries):
    built = problem(*mode, f"task_lm.name={tiny(family)}", f"budget.queries={queries}")
    lm, asked = built.lm, []
    for name in ("score", "fill"):
        method = getattr(lm, name)
        monkeypatch.setattr(lm, name, lambda inputs, *a, m=method, **k: asked.extend(inputs) or m(inputs, *a, **k))
    search = built.search()
    finish(search)
    assert len(asked) == len(set(asked)) == search.task.budget.queries <= queries
    assert best(search).prompt.text
    if not mode and queries == 2000:
        assert search.task.budget.queries > 0.95 * queries


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (["budget.steps=2"], "steps"),
        ([], "queries"),
        (["budget.patience=2", "budget.queries=null", "learner=random"], "patience"),
        (["prompt.length=1", "search.words=2"], "exhausted"),
    ],
)
def test_the_first_limit_ends_the_search(problem, overrides, reason):
    search = problem(*overrides).search()
    steps = finish(search)
    assert search.stop_reason == reason
    assert reason != "steps" or len(steps) == 2
    assert best(search).examples > 8


def test_selection_fits_inside_a_budget_of_minutes(problem, monkeypatch):
    built, clock = problem("budget.minutes=1", "budget.queries=null"), [0.0]
    score = built.lm.score

    def slowly(inputs, *rest):
        clock[0] += len(inputs) / 30
        return score(inputs, *rest)

    monkeypatch.setattr(built.lm, "score", slowly)
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    search = built.search()
    steps = finish(search)
    assert search.stop_reason == "minutes"
    assert 27 <= steps[-1].seconds < 34 < search.task.deadline.seconds <= 38


def test_cheap_queries_before_the_steps_do_not_set_the_pace_of_selection():
    budget = Budget(BudgetSettings(queries=None, minutes=2, steps=None, patience=None), 2)
    budget.spend(5050)
    budget.deadline.started -= 60
    budget.paced_from = (5000, 10)
    assert budget.left() == pytest.approx(14, rel=0.2)


def test_the_same_seed_gives_the_same_run(problem):
    def trace(seed):
        search = problem(f"seed={seed}").search()
        return [(step.reward, step.loss) for step in finish(search)], search.selection.standings(20)

    assert trace(3) == trace(3) != trace(4)


def test_the_papers_recipe(problem):
    search = problem("experiment=paper", "budget.steps=21", "budget.queries=null").search()
    assert search.settings.objective == "gap" and not search.settings.lenient_start
    assert search.task.budget.queries == 0 and search.learner.policy.vocabulary.prior is None
    steps = finish(search)
    assert steps[0].queries == steps[0].distinct * len(search.task.splits.train)
    assert 1 <= len(search.history.validated) <= 3
    assert best(search).prompt.text == max(search.history.validated, key=search.history.validated.get)


@pytest.mark.parametrize(
    ("overrides", "progress", "winner"), [([], 0, 0), ([], 1, 1), (["search.lenient_start=false"], 0, 1)]
)
def test_a_lenient_start_prefers_separation_to_a_lack_of_bias(problem, overrides, progress, winner):
    search = problem(*overrides).search()
    rows = search.task.minibatches[0]
    right = np.eye(2)[truth_of(rows, ["negative", "positive"])]
    scores = np.stack([2 * right + [3, 0], 0.5 * right])
    rewards, shaped = search.task.rewards(scores, rows, progress)
    assert shaped.argmax() == winner and rewards.argmax() == 1


@pytest.mark.parametrize(("words", "contrasted"), [("[terrible,great]", True), ("[[terrible,bad],great]", False)])
def test_wrong_labels_are_tried_only_with_one_word_a_label(problem, monkeypatch, words, contrasted):
    built, asked = problem(f"task.words={words}"), []
    fill = Cloze._input
    monkeypatch.setattr(Cloze, "_input", lambda *a: asked.append(a[1].label == a[2]) or fill(*a))
    built.search()
    assert set(asked) == {True, not contrasted}


def test_the_default_budget_grows_with_the_classes():
    settings = compose({"task": "classify", "task.verbalizer": "words"}).budget
    assert [Budget(settings, classes).max_queries for classes in (2, 6)] == [12_000, 14_000]


GAP = LabelReward(balanced_reward("gap"), list(WORDS))


def evaluator(rows=()):
    return Evaluator(Budget(compose({"task": "sst2"}).budget, 2), rows)


def prompts(numbers):
    return [Prompt(str(number), TEMPLATE) for number in numbers]


def test_the_evaluator_takes_rows_without_labels_and_charges_each_query_once():
    asking, question = evaluator(examples(4)), LabelScores(Planted(), WORDS)
    unlabelled = [replace(row, label="") for row in examples(6, 2)]
    labelled = asking.ask(question, grid(prompts([50]), examples(4)))
    found = asking.ask(question, grid(prompts([50]), unlabelled))
    assert found.argmax(1).tolist() == [0, 1] * 3 and (found[:2] == labelled[2:]).all()
    assert asking.budget.queries == 8 and asking.cost(question, grid(prompts([50, 60]), unlabelled)) == 6
    assert asking.cost(LabelScores(Planted(), WORDS), grid(prompts([50]), unlabelled)) == 6


def test_successive_halving_finds_the_best_and_reaches_dev():
    train, dev = examples(32), examples(32, 32)
    asking, objective = evaluator(train + dev), Objective(LabelScores(Planted(), WORDS), GAP)
    *_, standings = successive_halving(prompts(range(1, 200, 3)), train + dev, asking, objective, 3000, 16)
    assert (standings[0].prompt.text, standings[0].examples) == ("199", 64)
    assert len(asking.known(objective.question, *prompts([1]))[0]) == 16


@given(st.integers(0, 900), st.integers(1, 150), st.integers(1, 150), st.integers(1, 40))
def test_successive_halving_never_overspends(queries, train_size, dev_size, entrants):
    train, dev = examples(train_size), examples(dev_size, 300)
    asking, objective = evaluator(train + dev), Objective(LabelScores(Planted(), WORDS), GAP)
    rows = last_round_rows(train, dev, queries, 16, 12)
    list(successive_halving(prompts(range(entrants)), rows, asking, objective, queries, 16))
    assert asking.budget.queries <= queries


def test_minibatches_are_balanced_and_reach_every_example():
    rows = [Example({"text": str(i)}, label) for i, label in enumerate("a" * 30 + "b" * 9 + "c")]
    batches = Minibatches(rows, "auto", seed=0)
    assert all(Counter(e.label for e in batches[step]) == {"a": 2, "b": 2, "c": 2} for step in range(15))
    assert len({e.fields["text"] for step in range(15) for e in batches[step]}) == 40
    assert {example.label for example in balanced(rows, 0)[:3]} == set("abc")


@pytest.mark.parametrize(
    ("rough", "expected"), [({"bf16": 1e-4}, "bf16"), ({"bf16": 1}, "tf32"), ({"bf16": 1, "tf32": 1}, "fp32")]
)
def test_lower_precision_must_keep_the_ranking(rough, expected):
    assert faithful(rough, ["bf16", "tf32"], estimate=False) == expected


@pytest.mark.parametrize(("estimate", "rough", "expected"), [(0, 0.12, "fp32"), (1, 0.12, "int8"), (1, 1, "fp32")])
def test_estimates_need_a_less_faithful_precision(estimate, rough, expected):
    assert faithful({"int8": rough}, ["int8"], estimate) == expected


def faithful(rough, lower, estimate):
    def objective(precision):
        return Objective(LabelScores(Planted(rough=rough), WORDS, precision, estimate), GAP, estimate)

    return first_faithful(evaluator(), objective, lower, prompts(range(32)), examples(8))


@pytest.mark.parametrize("bias", [0.0, 5.0])
def test_dev_macro_f1_chooses_the_words_and_calibration(problem, bias):
    built = problem("task.calibrate=auto", "task.words=[this,that]")
    built.splits = Splits(examples(16), examples(16, 16), [], list(WORDS))
    built.lm.score = Planted(bias=bias).score
    task = built.task()
    chosen, score = task.best_verbalizer(*prompts([90]), also=[WORDS])
    assert (chosen.words, chosen.offsets is not None, score) == (WORDS, bias > 0, 1.0)
    assert task.budget.queries == task.choice_cost > 16


def test_the_offsets_of_the_runners_up_are_fitted_on_train_alone(problem):
    built = problem("task.calibrate=true", "budget.steps=1")
    search = built.search()
    built.lm.score = lambda inputs, *_: np.array([[0.0, len(each[0].text)] for each in inputs])
    offsets = []
    for text, rows in (("a", built.splits.train), ("b", [*built.splits.train, *built.splits.dev])):
        prompt = search.task.prompt(text)
        search.task.evaluator.rewards(search.task.objective, [prompt], rows)
        offsets.append(search.task.predictor(prompt).verbalizer.offsets)
    assert offsets[0] and offsets[0] == pytest.approx(offsets[1])


def test_test_rows_have_no_say_in_the_search(problem):
    built = problem()
    searches = [built.search()]
    built.splits = replace(built.splits, test=list(itertools.repeat(built.splits.train[0], 5)))
    searches.append(built.search())
    for search in searches:
        finish(search)
    assert searches[0].selection.standings(20) == searches[1].selection.standings(20)
