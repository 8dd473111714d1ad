"""The scorer against the model's own forward, written out here the slow and obvious way."""

import logging
import platform
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from promptopt.data.examples import Example
from promptopt.errors import RunError, UserError
from promptopt.models import backends, fast, network
from promptopt.models.backends import PlainBackend
from promptopt.models.fast import FastBackend
from promptopt.prompts.prompt import Prompt, Template
from tests.models.opened import opened
from tests.tiny import CAUSAL, MASKED, OTHERS, POSITIONS, ROWS

TEXTS = [text for text, _ in ROWS[:6]] + ["Hm.", ROWS[0][0] + " Truly."]
PROMPTS = ["", "It was", "It was so", "It is", " spaced", "!?"]
TEMPLATE = "{text} {prompt} {mask} ."


def load(folder, batch_tokens=200):
    lm = opened(folder, max_length=90, batch_tokens=batch_tokens)
    lm.load()
    return lm, lm.source.tokenizer


loaded = cache(load)


def inputs(template, prompts=PROMPTS, texts=TEXTS):
    return [Prompt(p, Template.parse(template)).render(Example({"text": text}, "")) for p in prompts for text in texts]


@torch.no_grad()
def own_score(lm, tokenizer, segments, word, normalize):
    wanted = tokenizer(word, add_special_tokens=False).input_ids
    if lm.kind == "masked":
        masks = tokenizer.mask_token * len(wanted)
        ids = tokenizer("".join(masks if role == "answer" else text for role, text in segments)).input_ids
        at = ids.index(tokenizer.mask_token_id)
    else:
        before = segments[: [role for role, _ in segments].index("answer")]
        ids = tokenizer("".join(text for _, text in before).removesuffix(" ")).input_ids
        at, ids = len(ids) - 1, ids + wanted[:-1]
    logits = lm.loaded.model(torch.tensor([ids])).logits[0, at : at + len(wanted)]
    return (logits.log_softmax(-1) if normalize else logits)[range(len(wanted)), wanted].mean().item()


@pytest.mark.parametrize("family", MASKED + CAUSAL + OTHERS)
@pytest.mark.parametrize("template", [TEMPLATE, "{prompt} Review: {text} {mask}"])
@pytest.mark.parametrize("words", [[" terrible", " great"], [" great", " so bad", " so good", " not quite it"]])
def test_scores_match_the_models_own_forward(tiny, family, template, words):
    lm, tokenizer = loaded(tiny(family))
    assert isinstance(lm.loaded.backend, PlainBackend if family in OTHERS else FastBackend)
    batch = inputs(template, texts=TEXTS[::2])
    expected = [[own_score(lm, tokenizer, each, word, len(words) > 2) for word in words] for each in batch]
    assert np.std(expected, axis=0).min() > 0.01
    np.testing.assert_allclose(lm.score(batch, words), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["roberta", "llama"])
def test_a_model_of_one_layer_has_the_fast_path(tiny, family):
    assert isinstance(load(tiny(family, layers=1))[0].loaded.backend, FastBackend)


@pytest.mark.parametrize("family", ["roberta", "gpt2", "llama"])
@pytest.mark.parametrize("prepack", [False, True])
def test_the_fast_path_works_with_and_without_prepacked_weights(tiny, family, prepack, monkeypatch):
    if prepack and platform.machine().lower() not in ("x86_64", "amd64"):
        pytest.skip("prepacking is for x86")
    expected = loaded(tiny(family))[0].score(inputs(TEMPLATE), [" bad", " good"])
    monkeypatch.setattr(network, "can_prepack", lambda model: prepack)
    lm, _ = load(tiny(family))
    assert isinstance(lm.loaded.backend, FastBackend)
    np.testing.assert_allclose(lm.score(inputs(TEMPLATE), [" bad", " good"]), expected, atol=1e-4)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    family=st.sampled_from(["roberta", "bert", "gpt2", "llama"]),
    texts=st.lists(st.text("ab c.\n'é😀", min_size=1, max_size=10), min_size=1, max_size=4),
    prompts=st.lists(st.text("ab .", max_size=5), min_size=1, max_size=4),
    template=st.sampled_from([TEMPLATE, "a{prompt}{text}{mask}", '"{text}"{prompt}: {mask}']),
)
def test_any_seam_and_any_batch_match(tiny, family, texts, prompts, template):
    lm, tokenizer = loaded(tiny(family))
    batch = inputs(template, prompts, [text + "x" for text in texts])
    expected = [[own_score(lm, tokenizer, each, " great", False)] for each in batch]
    np.testing.assert_allclose(lm.score(batch, [" great", " bad"])[:, :1], expected, atol=1e-3, rtol=0)


def test_a_fast_path_that_disagrees_is_not_used(tiny, monkeypatch, caplog):
    monkeypatch.setattr(backends, "describe", lambda *a: replace(network.describe(*a), norm_first=True))
    lm, _ = load(tiny("roberta"))
    assert isinstance(lm.loaded.backend, PlainBackend)
    assert "does not match" in caplog.text


@pytest.mark.parametrize("family", ["roberta", "bert", "gpt2"])
def test_control_tokens_in_texts_and_prompts_stay_text(tiny, family):
    lm, tokenizer = loaded(tiny(family))
    hostile = "<mask> </s> [MASK] [SEP] <|endoftext|> {prompt} ${x}"
    plain, tricky = lm.encoder.encode([*inputs(TEMPLATE, ["a"], ["b"]), *inputs(TEMPLATE, ["<mask>"], [hostile])], 90)
    control = set(tokenizer.all_special_ids)
    assert [i for i in tricky.ids if i in control] == [i for i in plain.ids if i in control]
    assert len(tricky.reads) == 1
    assert "{prompt}${x}" in tokenizer.decode(tricky.ids).replace(" ", "")


def test_control_tokens_in_the_template_work(tiny):
    lm, tokenizer = loaded(tiny("roberta"))
    (row,) = lm.encoder.encode(inputs("{text}</s>{prompt} {mask}", ["so"], ["good"]), 90)
    assert list(row.ids) == tokenizer("good</s>so <mask>").input_ids


@pytest.mark.parametrize(
    ("family", "template", "start", "end"),
    [
        ("roberta", TEMPLATE, "<s>Start", " It was<mask> .</s>"),
        ("roberta", "{mask} {prompt} {text} Done", "<s><mask> It was Start", " Done</s>"),
        ("gpt2", TEMPLATE, "Start", " It was"),
    ],
)
def test_a_long_input_loses_only_its_own_text(tiny, family, template, start, end):
    lm, tokenizer = loaded(tiny(family))
    (row,) = lm.encoder.encode(inputs(template, ["It was"], ["Start" + " and on" * 500 + " finish"]), 30)
    text = tokenizer.decode(row.ids)
    assert len(row.ids) == 30
    assert text.startswith(start) and text.endswith(end) and "finish" not in text


def test_of_two_texts_the_longer_is_cut(tiny):
    lm, tokenizer = loaded(tiny("roberta"))
    example = Example({"a": "good " * 200, "b": "so bad"}, "")
    (row,) = lm.encoder.encode([Prompt("It", Template.parse("{a} {prompt} {mask} {b}")).render(example)], 30)
    assert tokenizer.decode(row.ids).endswith("It<mask> so bad</s>")


@pytest.mark.parametrize("family", ["roberta", "gpt2"])
def test_the_longest_input_and_label_word_fit_the_model(tiny, family):
    lm = opened(tiny(family), max_length=512)
    words = [" great", " so so bad"]
    lm.leave_room(lm.token_count(words[1]))
    assert lm.max_length == lm.exported()["max_length"] == POSITIONS - 2
    scores = lm.score(inputs(TEMPLATE, ["It"], ["on " * 500]), words)
    assert np.isfinite(scores).all()


def test_a_prompt_that_leaves_no_room_is_refused(tiny):
    with pytest.raises(UserError, match="no room for the text"):
        loaded(tiny("roberta"))[0].score(inputs(TEMPLATE, ["long " * 100]), [" great"])


@pytest.fixture
def tokens_run(monkeypatch):
    """The size of each causal forward pass."""
    sizes = []
    monkeypatch.setattr(fast, "run", lambda *given, fold: sizes.append(len(given[1])) or network.run(*given, fold))
    return sizes


def test_a_text_runs_once_and_prompts_share_their_starts(tiny, tokens_run):
    lm, _ = load(tiny("gpt2"))
    lm.score(inputs(TEMPLATE, ["bad", "good"], TEXTS[:3]), [" great"])
    tokens_run.clear()
    lm.score(inputs(TEMPLATE, ["so bad", "so good"], TEXTS[:3]), [" great"])
    assert sum(tokens_run) == 3 * 3


def test_a_leading_prompt_runs_once(tiny, tokens_run):
    lm, _ = load(tiny("gpt2"))
    tokens_run.clear()
    lm.score(inputs("{prompt} {text} {mask}", ["a so so so"], ["bad", "good", "great"]), [" great"])
    assert tokens_run == [4, 3]


def test_the_prefix_cache_keeps_to_its_cap_and_changes_no_bit(tiny):
    roomy, small = load(tiny("llama"))[0], load(tiny("llama"))[0]
    small.loaded.backend.cache_bytes = 6000
    for _ in range(2):
        assert (roomy.score(inputs(TEMPLATE), [" great"]) == small.score(inputs(TEMPLATE), [" great"])).all()
    assert 0 < small.loaded.backend.cached_bytes <= 6000 < roomy.loaded.backend.cached_bytes


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory"), RuntimeError("can't allocate memory")])
def test_batches_halve_until_they_fit(tiny, monkeypatch, caplog, error):
    lm, _ = load(tiny("roberta"), batch_tokens=800)
    expected, run, room = lm.score(inputs(TEMPLATE), [" great"]), network.run, [200]

    def cramped(*given, fold):
        if len(given[1]) > room[0]:
            raise error
        return run(*given, fold)

    monkeypatch.setattr(fast, "run", cramped)
    with caplog.at_level(logging.WARNING):
        np.testing.assert_allclose(lm.score(inputs(TEMPLATE), [" great"]), expected, atol=1e-4)
    assert lm.loaded.batch_tokens == 200 and "Out of memory" in caplog.text
    room[0] = 0
    with pytest.raises(RunError, match="single input"):
        lm.score(inputs(TEMPLATE), [" great"])


@pytest.mark.parametrize("family", ["roberta", "gpt2", "llama"])
def test_bf16_is_close_and_leaves_fp32_exact(tiny, family):
    lm, _ = load(tiny(family))
    exact, rough, again = (lm.score(inputs(TEMPLATE), [" bad", " good"], p) for p in ("fp32", "bf16", "fp32"))
    assert 1e-4 < np.abs(exact - rough).mean() < 0.1
    assert (exact == again).all()


def test_pickled_weights_are_not_loaded(tiny, tmp_path):
    lm, tokenizer = loaded(tiny("gpt2"))
    tokenizer.save_pretrained(tmp_path)
    lm.loaded.model.config.save_pretrained(tmp_path)
    torch.save(lm.loaded.model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="safetensors"):
        load(str(tmp_path))


def test_a_model_without_its_head_is_refused(tiny, tmp_path):
    lm, tokenizer = loaded(tiny("roberta"))
    tokenizer.save_pretrained(tmp_path)
    lm.loaded.model.base_model.save_pretrained(tmp_path)
    with pytest.raises(UserError, match="has no weights for"):
        load(str(tmp_path))
