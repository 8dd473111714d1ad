"""Readers against their models' own forward passes, and which of them join a head."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import promptopt
from promptopt.heads.building import HeadBuilder
from promptopt.heads.readers import EncoderDecoderReader, EntailmentReader
from promptopt.models.model import Model
from promptopt.models.text_model import EntailmentLM, shorten_deberta
from tests.tiny import MARKED, ROWS, save_model, write_csv

TEXTS = [text for text, _ in MARKED[200:210]]


def telling(reader, rows):
    are_great = np.array([[row.fields["text"].endswith("great")] for row in rows])
    return np.where(are_great == [claim == "positive" for claim in reader.claims], 1.0, -1.0)


def test_an_entailment_model_scores_the_prompt_as_a_hypothesis(train, fitted, tiny):
    words = ["task.verbalizer=words", "task.words=names", "task.calibrate=false", "prompt.init=It was"]
    train(*fitted, f"task_lm.name={tiny('nli')}", *words, "budget.steps=0")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny("nli"))
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tiny("nli"))
    given = tokenizer(
        [TEXTS[0]] * 2, ["It was negative.", "It was positive."], padding=True, return_token_type_ids=True
    )
    logits = model(**{key: torch.tensor(value) for key, value in given.items()}).logits
    wanted = (logits[:, 2] - logits[:, :2].logsumexp(1)).softmax(0).tolist()
    assert list(promptopt.load("run").predict_proba(TEXTS[:1])[0].values()) == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize("tokens", [1, 9, 31, 32, 70])
def test_deberta_gives_the_same_with_less_work(tiny, tokens):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tiny("deberta"))
    ids, seen = torch.randint(5, 90, (3, tokens), generator=torch.Generator().manual_seed(0)), []
    wanted = model(ids).logits
    shorten_deberta(model)
    last = model.deberta.encoder.layer[-1]
    for layer in (last.attention.self.key_proj, last.intermediate):
        layer.register_forward_pre_hook(lambda _, given: seen.append(given[0].shape[1]))
    torch.testing.assert_close(model(ids).logits, wanted)
    assert seen == [tokens, 1]


def test_with_many_labels_only_a_shortlist_is_judged(train, fitted, tiny, monkeypatch):
    write_csv(
        Path("rows.csv"), [(text, f"topic {'abcdefgh'[index % 8]}") for index, (text, _) in enumerate(MARKED[:48])]
    )
    train(*fitted, f"task_lm.name={tiny('nli')}", "budget.steps=0")
    classifier, judged, judge = promptopt.load("run", eager=True), [], EntailmentLM.entailment
    monkeypatch.setattr(EntailmentLM, "entailment", lambda lm, x, words: judged.extend(words) or judge(lm, x, words))
    classifier.predict(["something new"])
    assert len(set(judged)) == 4


def test_a_reader_joins_only_if_it_helps(train, fitted, tiny, monkeypatch):
    monkeypatch.setattr(EntailmentReader, "features", telling)
    monkeypatch.setattr(EncoderDecoderReader, "features", lambda reader, rows: np.ones((len(rows), 32)))
    monkeypatch.setattr("promptopt.heads.building.EMBEDDER_SIZE", 1e3)
    finished, result, export = train(*fitted, f"task.readers=[{tiny('t5')},{tiny('nli')}]", "budget.steps=0")
    assert sorted(export.head.kinds) == ["embedding", "entailment", "state"] and "Left out" in finished.out
    assert result.metrics["test"].scores["accuracy"] == 1
    assert promptopt.load("run").predict(TEXTS) == [label for _, label in MARKED[200:210]]


def test_large_readers_take_turns_in_memory_without_a_load_for_each_window(train, fitted, tiny, monkeypatch):
    large = [str(tiny("t5")), str(tiny("nli"))]
    models, most, load = set(), [], Model.load

    def counted(model):
        is_new = model._loaded is None
        load(model)
        if is_new and model.name in large:
            models.add(model)
            most.append(sum(each._loaded is not None for each in models))

    monkeypatch.setattr(Model, "load", counted)
    monkeypatch.setattr(HeadBuilder, "_costs_more_than_it_gains", lambda *_: False)
    monkeypatch.setattr("promptopt.heads.head.BATCH_ROWS", 2)
    test = write_csv(Path("test.csv"), MARKED[200:240])
    _, _, export = train(*fitted, f"task.readers=[{','.join(large)}]", f"data.test={test}", "budget.steps=0")
    assert len(export.head.kinds) == 4 and max(most) == 1 and len(most) < 10


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("task.readers=[{judge}]", "no entailment label"),
        ("task_lm.name={judge}", "no entailment label"),
        ("task.readers=[{chat}]|task.question=" + "Is it so? " * 100, "room"),
        ("task.shares=[1,2,3]", "one number for each"),
    ],
)
def test_a_mistake_is_refused_before_any_weights_load(cli, fitted, tiny, more, message):
    finished = cli("train", *fitted, *more.format(judge=tiny("judge"), chat=tiny("chat")).split("|"), code=2)
    assert message in finished.err and "Loading" not in finished.err


def test_given_shares_move_the_bias_and_are_named(train, fitted):
    _, _, even = train(*fitted, "budget.steps=0", name="even")
    finished, _, skewed = train(*fitted, "budget.steps=0", "task.shares={positive:1,negative:99}")
    assert "those of task.shares: negative 99.0%" in finished.out
    assert np.diff(skewed.head.bias) < np.diff(even.head.bias) - 4


def test_threads_may_share_a_classifier(train, fitted):
    train(*fitted, "budget.steps=0")
    texts, classifier = (
        [f"{text} " * (1 + index % 40) for index, (text, _) in enumerate(ROWS[:80])],
        promptopt.load("run"),
    )
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda text: classifier.predict_proba([text])[0], texts))
    assert found == [pytest.approx(each, abs=1e-3) for each in promptopt.load("run").predict_proba(texts)]


@pytest.mark.parametrize(("key", "family"), [("task.embedder", "bert"), ("task_lm.name", "roberta")])
def test_a_swapped_model_is_noticed(cli, train, fitted, tiny, key, family):
    shutil.copytree(tiny(family), "model")
    train(*fitted, f"{key}=model", "budget.steps=0")
    cli("predict", "run", "test.csv")
    save_model(family, Path("model"), layers=1)
    finished = cli("predict", "run", "test.csv", code=2)
    assert "model" in finished.err and finished.out.count("\n") <= 1


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda export: export["head"]["kinds"].append("state"), "fitted with the readers"),
        (lambda export: export.update(haed=export.pop("head")), "`head`"),
        (lambda export: export["head"]["bias"].pop(), "for each of the `labels`"),
    ],
)
def test_an_edit_that_ruins_an_export_is_refused(cli, train, fitted, edit, message):
    train(*fitted, "task.effort=fast")
    edit(export := json.loads(Path("run/prompt.json").read_text()))
    Path("edited.json").write_text(json.dumps(export))
    assert message in cli("predict", "edited.json", "test.csv", code=2).err
