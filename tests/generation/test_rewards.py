from types import SimpleNamespace

import numpy as np
import pytest
import torch

from promptopt.data.examples import Example
from promptopt.learners import standardised
from promptopt.models.text_model import TextModel
from promptopt.pretrained import find
from promptopt.prompts.prompt import Prompt, Template
from promptopt.runs.export import StyleExport
from promptopt.runs.intervals import score_interval
from promptopt.search.evaluator import mean_reward
from promptopt.tasks import overlap
from promptopt.tasks.bertscore import BertScore
from promptopt.tasks.generator import Generation, PickingJudge
from promptopt.tasks.style import StyleJudge
from tests.tiny import ROOT, SHORT_ROWS

CPU = torch.device("cpu")
TEXTS = [text for text, _ in SHORT_ROWS]


@pytest.fixture
def reward(tiny):
    return StyleJudge.from_export(saved(tiny, judge=tiny("judge"), target=2), CPU)


def saved(tiny, **fields):
    return StyleExport(content_model=tiny("roberta"), content_revision=None, judge_revision=None, **fields)


def example(text):
    return Example({"text": text}, "")


@pytest.mark.parametrize(
    ("metric", "output", "reference", "score"),
    [
        ("exact_match", "The Eiffel Tower!", "eiffel tower", 100),
        ("exact_match", "35", "-3.5", 0),
        ("exact_match", "-€5", "€-5", 100),
        ("exact_match", "-€5", "€5", 0),
        ("exact_match", "(-.5)", ".5", 0),
        ("exact_match", "COVID-19", "covid19", 100),
        ("exact_match", "", "A", 0),
        ("exact_match", "a.", "A", 100),
        ("token_f1", "red red fox", "red dog", 40),
        ("token_f1", "東京", "東京都", 80),
        ("rouge_l", "b c x d", "d b c y", 50),
        ("chrf", "same text", "same text", 100),
        # Over 1-grams and 2-grams, precision is 1 and recall 7/12. Recall counts for more: 5PR / (4P + R).
        ("chrf", "ab", "abc", 100 * 7 / 11),
        *((metric, "", "word", 0) for metric in overlap.METRICS),
    ],
)
def test_overlap(metric, output, reference, score):
    assert overlap.METRICS[metric](output, reference) == pytest.approx(score)


@pytest.mark.parametrize(
    "form", ["**{}2**", "({}2)", '"{}2".', "`{}2`", "[{}2]", "{}$2", "${}2$", r"\boxed{{{}2}}", "«{}2»", "{}**2**"]
)
@pytest.mark.parametrize("minus", ["-", "\u2212", "\u2013"])
def test_a_wrapped_number_keeps_its_sign(form, minus):
    assert [overlap.exact_match(form.format(minus), each) for each in ("-2", "2")] == [100, 0]
    assert [overlap.exact_match(form.format(""), each) for each in ("-2", "2")] == [0, 100]


def test_content_is_bertscore():
    # These figures are from bert-score 0.3.13 on transformers 5.27.1, with the tokenizer's model_max_length at 96:
    #     _, _, f1 = BERTScorer(model_type=folder, num_layers=2).score(outputs, inputs, batch_size=1)
    # The baseline is its mean F1 between the first 64 texts of the bundled sample and the next 64.
    baseline = 0.8577944
    cases = [
        ("The soup was cold.", "The soup was cold.", 1.0),
        ("The soup was cold.", "The soup was very hot.", 0.9620483),
        ("The soup was cold.", "Cold", 0.9390154),
        ("we waited, and waited.", "  we waited for an hour, and then we left. ", 0.9095496),
        ("Service was terrible", "Great service", 0.9548765),
        ("The soup was cold.", "Trains leave at noon", 0.8426718),  # below the baseline
    ]
    inputs, outputs, f1 = zip(*cases, strict=True)
    content = BertScore(find(str(ROOT / "tests" / "formats" / "models" / "roberta"), None, ""), CPU)
    expected = [max(0, 100 * (each - baseline) / (1 - baseline)) for each in f1]
    assert content.scores(inputs, outputs, content.embed(outputs)) == pytest.approx(expected, abs=0.01)


@pytest.mark.real_models
def test_content_uses_bertscores_own_layer_and_baseline_for_a_model_that_it_knows():
    # As above, with the layer (5) and the baseline that bert-score ships for this model. On transformers 4 it gives
    # these figures only with use_fast_tokenizer=True: otherwise it puts a space before each text.
    inputs, outputs = ["The soup was cold."] * 3, ["The soup was very hot.", "Cold", "Trains leave at noon"]
    content = BertScore(find("distilbert/distilroberta-base", None, ""), CPU)
    assert content.scores(inputs, outputs, content.embed(outputs)) == pytest.approx([83.689, 34.975, 18.052], abs=0.01)


def test_the_best_of_a_group_is_found_without_judging_all_of_it(reward, monkeypatch):
    groups = [[TEXTS[i] + end for end in ("", " so", "!", " bad")] + TEXTS[10:20] + [""] for i in range(6)]
    examples = [example(text) for text in TEXTS[:6]]
    full = [reward([("", each)] * len(group), group) for each, group in zip(examples, groups, strict=True)]
    best = reward.best([("", each) for each in examples], groups)
    assert [text for text, _ in best] == [group[each.argmax()] for group, each in zip(groups, full, strict=True)]
    assert [score for _, score in best] == pytest.approx([each.max() for each in full], abs=1e-3)
    assert {each[-1] for each in full} == {0}
    judged = []
    monkeypatch.setattr(reward, "_classify", lambda _, texts: judged.extend(texts) or np.ones((len(texts), 3)))
    reward.best([("", each) for each in examples], groups)
    assert judged == TEXTS[:6]


def test_duplicates_are_judged_once_and_an_input_is_embedded_once(reward, monkeypatch):
    reward.load()
    read, tokenize = [], TextModel.tokenize
    monkeypatch.setattr(
        TextModel, "tokenize", lambda self, texts: read.extend((self, t) for t in texts) or tokenize(self, texts)
    )
    reward.best([("", example("so bad"))] * 3, [["so good", "so good", "great"]] * 3)
    reward.best([("", example("so bad"))], [["fine"]])
    assert len(read) == len(set(read)) and [text for _, text in read].count("so bad") == 1


def test_a_reward_is_the_mean_of_its_groups_best():
    class Numbers(PickingJudge):
        __call__ = load = None

        def generate(self, requests, decoding):
            return [list("153920")[: request.samples] for request in requests]

        def best(self, pairs, groups):
            return [(max(group), float(max(group))) for group in groups]

    spec = SimpleNamespace(task="style", samples=3, top_k=10, stop="", max_new_tokens=1, lowercase=False, seed=0)
    prompt = Prompt("", Template.parse("{text} {prompt} {mask}"))
    scores = Generation(Numbers(), spec, Numbers(), groups=2)([(prompt, example(""))])
    assert scores.tolist() == [[5, 9]] and mean_reward(scores, []) == 7


@pytest.mark.parametrize("styles", [["great", "terrible"], ["bad", "great", "terrible"]])
def test_a_fitted_judge_is_tested_on_rows_that_it_has_not_seen(reward, tiny, styles):
    def fitted(dev):
        return StyleJudge(
            reward.models, saved(tiny, judge=None, target=0), CPU, {"train": rows[:60], "dev": dev}
        ).load()

    rows = [Example({"text": f"{text} {word}"}, word) for text in TEXTS[:40] for word in styles]
    swapped = [Example(each.fields, other.label) for each, other in zip(rows[60:], rows[59:], strict=False)]
    spec = fitted(rows[60:])
    assert spec.held_out_accuracy > 1.2 / len(styles)
    assert fitted(swapped).held_out_accuracy <= 1 - spec.held_out_accuracy + 1e-9
    # A saved judge gives the fitted one's answers. A copy keeps all the content, so the rest of its reward is style.
    pairs = [("", row) for row in rows[60:]]
    judges = [StyleJudge.from_export(spec.model_copy(update={"target": i}), CPU) for i in range(len(styles))]
    probs = np.array([judge(pairs, [row.fields["text"] for row in rows[60:]]) for judge in judges]) / 50 - 1
    right = [styles[i] == row.label for i, row in zip(probs.argmax(0), rows[60:], strict=True)]
    assert np.mean(right) == pytest.approx(spec.held_out_accuracy) and probs.sum(0) == pytest.approx(1, abs=1e-3)


def test_z_scores_are_for_each_input_over_all_its_groups():
    rewards = torch.tensor([[[0.0, 2.0], [500, 500]], [[4, 6], [100, 100]]])  # [prompts, inputs, groups]
    assert standardised(rewards, 4).tolist() == pytest.approx([-2 / 5**0.5, 1, 2 / 5**0.5, -1], abs=1e-3)
    rewards[:, 1] = torch.tensor([[100.0, 100], [500, 500]])
    assert standardised(rewards, 2).tolist() == pytest.approx([-1, 1], abs=1e-3)


@pytest.mark.parametrize(("count", "quantile"), [(4, 3.182), (10, 2.262), (200, 1.972)])
def test_the_interval_is_students(count, quantile):
    values = np.arange(count, dtype=float)
    found = score_interval(values, "reward")
    assert (found.high - found.mean) / (values.std(ddof=1) / count**0.5) == pytest.approx(quantile, abs=0.001)
