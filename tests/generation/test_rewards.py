import numpy as np
import pytest
import torch
from transformers import AutoModel

from promptopt.data.examples import Example
from promptopt.learners.losses import standardised
from promptopt.pretrained import find
from promptopt.tasks.generation import overlap
from promptopt.tasks.generation.evaluation import interval
from promptopt.tasks.generation.question import Generation
from promptopt.tasks.style.content import Content
from promptopt.tasks.style.judges import PretrainedJudge, fit_judge
from promptopt.tasks.style.reading import TextModel
from promptopt.tasks.style.reward import StyleReward
from tests.tiny import SHORT_ROWS

CPU = torch.device("cpu")
TEXTS = [text for text, _ in SHORT_ROWS]


@pytest.fixture
def reward(tiny):
    return StyleReward(
        Content(find(tiny("roberta"), None, ""), CPU), PretrainedJudge(find(tiny("judge"), None, ""), CPU), 2
    )


def example(text):
    return Example({"text": text}, "")


@pytest.mark.parametrize(
    ("metric", "output", "reference", "score"),
    [
        ("exact_match", "The Eiffel Tower!", "eiffel tower", 100),
        ("exact_match", "35", "-3.5", 0),
        ("exact_match", "", "A", 0),
        ("exact_match", "a.", "A", 100),
        ("token_f1", "red red fox", "red dog", 40),
        ("token_f1", "東京", "東京都", 80),
        ("rouge_l", "b c x d", "d b c y", 50),
        ("chrf", "same text", "same text", 100),
        *((metric, "", "word", 0) for metric in overlap.METRICS),
    ],
)
def test_overlap(metric, output, reference, score):
    assert overlap.METRICS[metric](output, reference) == pytest.approx(score)


@torch.no_grad()
def test_content_is_bertscore(reward, tiny):
    source, model = find(tiny("roberta"), None, ""), AutoModel.from_pretrained(tiny("roberta"))
    output = TEXTS[0] + " so"
    a, b = (
        torch.nn.functional.normalize(model(**source.tokenizer(text, return_tensors="pt")).last_hidden_state[0])
        for text in (TEXTS[0], output)
    )
    recall, precision = (a @ b.T).amax(1)[1:-1].mean(), (a @ b.T).amax(0)[1:-1].mean()
    baseline, f1 = reward.content._baseline, float(2 * recall * precision / (recall + precision))
    (found,) = reward.content.scores([TEXTS[0]], [output], reward.content.embed([output, TEXTS[1] * 3]))
    assert 0 < found == pytest.approx(100 * (f1 - baseline) / (1 - baseline), abs=0.05)


def test_the_best_of_a_group_is_found_without_judging_all_of_it(reward, monkeypatch):
    groups = [[TEXTS[i] + end for end in ("", " so", "!", " bad")] + TEXTS[10:20] + [""] for i in range(6)]
    examples = [example(text) for text in TEXTS[:6]]
    full = [reward([("", each)] * len(group), group) for each, group in zip(examples, groups, strict=True)]
    best = reward.best(examples, groups)
    assert [text for text, _ in best] == [group[each.argmax()] for group, each in zip(groups, full, strict=True)]
    assert [score for _, score in best] == pytest.approx([each.max() for each in full], abs=1e-3)
    assert {each[-1] for each in full} == {0}
    judged = []
    monkeypatch.setattr(reward.judge, "probabilities", lambda texts: judged.extend(texts) or np.ones((len(texts), 3)))
    reward.best(examples, groups)
    assert judged == TEXTS[:6]


def test_duplicates_are_judged_once_and_an_input_is_embedded_once(reward, monkeypatch):
    read, tokenize = [], TextModel.tokenize
    monkeypatch.setattr(
        TextModel, "tokenize", lambda self, texts: read.extend((self, t) for t in texts) or tokenize(self, texts)
    )
    reward.best([example("so bad")] * 3, [["so good", "so good", "great"]] * 3)
    reward.best([example("so bad")], [["fine"]])
    assert len(read) == len(set(read)) and [text for _, text in read].count("so bad") == 1


def test_a_reward_is_the_mean_of_its_groups_best():
    class Numbers:
        decoding = type("Decoding", (), {"top_k": 10})

        def write(self, pairs, count, draw):
            return [list("153920")]

        def best(self, examples, groups):
            return [(max(group), float(max(group))) for group in groups]

    task = Generation(Numbers(), Numbers(), samples=3, groups=2)
    scores = task.score([("", example(""))])
    assert scores.tolist() == [[5, 9]] and task.reward(scores, []) == 7


def test_a_fitted_judge_is_tested_on_rows_that_it_has_not_seen(reward):
    rows = [Example({"text": f"{text} {word}"}, word) for text in TEXTS[:40] for word in ("great", "terrible")]
    swapped = [Example(each.fields, other.label) for each, other in zip(rows[60:], rows[59:], strict=False)]
    right, wrong = (fit_judge(reward.content, rows[:60], held, ["great", "terrible"]) for held in (rows[60:], swapped))
    assert right.held_out_accuracy == pytest.approx(1 - wrong.held_out_accuracy) and right.held_out_accuracy > 0.6


def test_z_scores_are_for_each_input_over_all_its_groups():
    rewards = torch.tensor([[[0.0, 2.0], [500, 500]], [[4, 6], [100, 100]]])  # [prompts, inputs, groups]
    assert standardised(rewards, 4).tolist() == pytest.approx([-2 / 5**0.5, 1, 2 / 5**0.5, -1], abs=1e-3)
    rewards[:, 1] = torch.tensor([[100.0, 100], [500, 500]])
    assert standardised(rewards, 2).tolist() == pytest.approx([-1, 1], abs=1e-3)


@pytest.mark.parametrize(("count", "quantile"), [(4, 3.182), (10, 2.262), (200, 1.972)])
def test_the_interval_is_students(count, quantile):
    values = np.arange(count, dtype=float)
    found = interval(values)
    assert (found.high - found.mean) / (values.std(ddof=1) / count**0.5) == pytest.approx(quantile, rel=0.01)
