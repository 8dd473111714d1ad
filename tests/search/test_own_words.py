"""The starting prompt, and banned and required words."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from promptopt.pretrained import Pretrained
from promptopt.prompts.prompt import Verbalizer
from promptopt.prompts.words import Wording
from promptopt.search.sampling import generator
from promptopt.settings import PromptSettings
from promptopt.tasks.words import WordTask
from tests.loaded import best


def wording(**rules):
    return Wording(PromptSettings(length=4, tokens="words", fluent=False, strip=True, **rules))


@pytest.mark.parametrize("more", [[], ["search.propose=false"], ["prompt.length=1"]])
def test_the_policy_starts_at_the_starting_prompt(problem, more):
    search = problem("prompt.init=It was, so good:", *more).search()
    assert search.learner.policy.sample(1, None)[0] == ["It was, so good:"]
    texts, _ = search.learner.policy.sample(400, generator(0))
    assert 160 < sum(text.endswith(":") for text in texts) < 240
    assert not any(":" in text[:-1] for text in texts)


def test_replay_does_not_store_the_prior_again_at_every_step(problem):
    search = problem("prompt.init=It was", "search.propose=false", "budget.steps=2").search()
    list(search.steps())
    width = len(search.learner.policy.vocabulary.pieces)
    assert [name for name, tensor in search.checkpoint().tensors.items() if width in tensor.shape] == ["prior"]


def test_a_short_starting_prompt_takes_the_last_positions(problem):
    words = problem("prompt.init=It was").search().learner.policy.sample(1, None)[0][0].split()
    assert len(words) == 4 and words[2:] == ["It", "was"]


class Overfitting:
    """Any prompt but "It was" is sure and right on every row but one of dev. "It was" is barely right on all."""

    def __init__(self, splits, flaw):
        self.labels = {example.fields["text"]: example.label for example in [*splits.train, *splits.dev]}
        self.flawed = splits.dev[0].fields["text"] if flaw else None

    def score(self, inputs, words, precision):
        rows = []
        for text, _, prompt, *_ in inputs:
            lean = 0.1 if prompt.text == "It was" else -5 if text.text == self.flawed else 5
            rows.append([0, lean if self.labels[text.text] == "positive" else -lean])
        return np.array(rows, dtype=np.float32)


@pytest.mark.parametrize("race", [0.25, 0])
@pytest.mark.parametrize("flaw", [True, False])
def test_the_result_is_never_worse_on_dev_than_the_starting_prompt(problem, race, flaw):
    more = ["search.propose=false", f"search.race={race}", "budget.queries=600"]
    built = problem("prompt.init=It was", *more)
    built.lm.score = Overfitting(built.splits, flaw).score
    search = built.search()
    list(search.steps())
    list(search.selection.rounds(search.stop_reason))
    assert (search.task.choose(best(search).prompt).text == "It was") == flaw
    assert search.task.budget.queries <= 600


def test_offsets_that_harm_the_starting_prompt_on_dev_are_dropped(problem, monkeypatch):
    built = problem(
        "prompt.init=It was",
        "search.propose=false",
        "task.calibrate=auto",
        "task.verbalizer=words",
        "budget.queries=600",
    )
    harmful = Verbalizer(built.task().given, {"negative": 50.0, "positive": 0.0})
    monkeypatch.setattr(WordTask, "best_verbalizer", lambda *given, **named: (harmful, 1.0))
    monkeypatch.setattr(built.lm, "score", Overfitting(built.splits, flaw=False).score)
    search = built.search()
    for winner in ("It was", "Another"):
        chosen = search.task.choose(search.task.prompt(winner))
        assert chosen.text == "It was" and search.task.chosen[chosen].verbalizer.offsets is None


def test_the_starting_prompt_is_a_baseline(cli, quick):
    out = cli("train", *quick, "prompt.init=It's ${x}", "task.words=null", "task.calibrate=auto", "run.dir=run").out
    result = json.loads(Path("run/result.json").read_text())
    assert 'starting prompt "It\'s ${x}"' in out and result["queries"] <= 1500
    assert all(result["metrics"]["dev"][key] >= score for key, score in result["baselines"]["init"]["dev"].items())


@pytest.mark.parametrize("family", ["roberta", "gpt2"])
def test_banned_and_required_words_hold_for_every_candidate(cli, quick, tiny, family):
    common = [*quick, f"task_lm.name={tiny(family)}", "budget.queries=700"]
    cli("train", *common, "run.dir=free")
    banned = {word.upper() for word in cli("export", "free", "--top", 3).out.split()} - {"GREAT"}
    rules = [f"prompt.banned=[{','.join(banned)}]", "prompt.required=[great,zebra crossing]"]
    cli("train", *common, *rules, "run.dir=ruled")
    prompts = cli("export", "ruled", "--top", 20).out.splitlines()
    assert len(prompts) > 3
    for prompt in prompts:
        assert not banned & set(prompt.upper().split()) and len(prompt.split()) >= 6
        assert "great" in prompt.lower().split() and "zebra crossing" in prompt


PHRASES = st.lists(st.sampled_from(["a", "b", "ab", "C"]), min_size=1, max_size=2).map(" ".join)


@given(st.text("abc ,", max_size=14), st.lists(PHRASES, max_size=2), st.lists(PHRASES, max_size=2))
def test_enforced_text_always_keeps_the_rules(text, banned, required):
    rules = wording(banned=banned, required=required)
    if not rules.bans(" ".join(required)):
        result = rules.enforce(text)
        assert not rules.bans(result) and rules.enforce(result) == result
        assert all(wording(banned=[phrase]).bans(result) for phrase in required)


def test_words_match_whole_and_in_any_case():
    rules = wording(banned=["bad", "so so"], required=["film"])
    assert rules.enforce("badly BAD so bad so made") == "film badly made"
    assert rules.enforce(" this Film") == " this Film"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["prompt.banned=film", "prompt.required=[Film]"], "'Film' is in prompt.required"),
        (["prompt.banned=bad", "prompt.init=so bad"], "'so' would do"),
        (["prompt.banned=['']"], "prompt.banned"),
        (["prompt.init=a\nb"], "line breaks"),
        (["prompt.init=Read {text}"], "holds {text}"),
        (["-m", "seed=0,1", "prompt.banned=a", "prompt.required=a"], "'a' is in prompt.required"),
        (["prompt.init=" + "a " * 65], "limit is 64"),
        (["prompt.init=a", "budget.queries=20"], "Comparing with prompt.init on 12 dev rows needs budget.queries=48"),
        (["prompt.init=a", "search.layouts=true"], "prompt.init does not work with search.layouts"),
        (["policy_lm.context=" + "a " * 99], "policy_lm.context has 99 tokens"),
    ],
)
def test_mistakes_are_caught_before_weights_load(cli, quick, monkeypatch, overrides, message):
    monkeypatch.delattr(Pretrained, "load")
    assert message in cli("train", *quick, *overrides, code=2).err


@pytest.mark.parametrize("setting", ["search.propose=false", "prompt.fluent=true"])
def test_a_checkpoint_keeps_its_vocabulary_when_the_word_lists_change(problem, monkeypatch, setting):
    search = problem(setting, "budget.steps=2").search()
    list(search.steps())
    later = problem(setting, "budget.steps=2")
    monkeypatch.setattr(later.backbone, "words", dict(list(later.backbone.words.items())[5:]))
    assert later.search().learner.policy.vocabulary.pieces != search.learner.policy.vocabulary.pieces
    assert later.search(search.checkpoint()).learner.policy.vocabulary.pieces == search.learner.policy.vocabulary.pieces
