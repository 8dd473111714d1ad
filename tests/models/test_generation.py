"""Generation, and scoring with seq2seq and chat models, against transformers' own."""

from functools import cache

import numpy as np
import pytest
import torch

from promptopt.data.examples import Example
from promptopt.errors import RunError, UserError
from promptopt.models import generation
from promptopt.models.generation import cut, token_limit
from promptopt.models.model import Decoding, Request
from promptopt.prompts.prompt import Prompt, Template
from tests.models.opened import opened
from tests.tiny import POSITIONS, SHORT_ROWS

TEXTS = [text for text, _ in SHORT_ROWS[:3]] + ["Hm."]
GREEDY, SAMPLED = Decoding(1, "", 8, False), Decoding(3, "", 6, False)


@cache
def load(folder):
    lm = opened(folder, max_length=60)
    return lm, lm.source.tokenizer


def inputs(template="{text} {prompt} {mask}", texts=TEXTS):
    return [
        Prompt(p, Template.parse(template)).render(Example({"text": t}, "")) for p in ("It was", "So") for t in texts
    ]


def own_ids(tokenizer, segments):
    text = "".join(text for _, text in segments).removesuffix(" ")
    if tokenizer.chat_template:
        message = {"role": "user", "content": text}
        return tokenizer.apply_chat_template([message], add_generation_prompt=True, return_tensors="pt")["input_ids"]
    return tokenizer(text, return_tensors="pt").input_ids


@pytest.mark.parametrize("family", ["gpt2", "llama", "neox", "t5", "chat"])
@pytest.mark.parametrize("template", ["{text} {prompt} {mask}", '{prompt} "{text}" "{mask}'])
def test_greedy_outputs_are_those_of_generate(tiny, family, template):
    lm, tokenizer = load(tiny(family))
    expected = []
    for ids in (own_ids(tokenizer, each) for each in inputs(template)):
        output = lm.loaded.model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=8)[
            0
        ]
        new = output[1 if family == "t5" else ids.shape[1] :]
        expected.append([tokenizer.backend_tokenizer.decode(new.tolist()).strip()])
    assert lm.generate([Request(each, 1, 0) for each in inputs(template)], GREEDY) == expected
    assert family == "t5" or len({text for (text,) in expected}) > 1


@pytest.mark.parametrize("family", ["t5", "chat"])
@torch.no_grad()
def test_label_scores_match_the_models_own_forward(tiny, family):
    lm, tokenizer = load(tiny(family))
    words, batch, expected = [" great", " so bad"], inputs(), []
    for segments in batch:
        ids = own_ids(tokenizer, segments)
        for word in words:
            wanted = tokenizer(word, add_special_tokens=False, return_tensors="pt").input_ids
            if family == "t5":
                loss = lm.loaded.model(input_ids=ids, labels=wanted).loss
            else:
                loss = lm.loaded.model(torch.cat([ids, wanted], 1), labels=torch.cat([0 * ids - 100, wanted], 1)).loss
            expected.append(-loss.item())
    assert np.std(expected[::2]) > 0.01
    np.testing.assert_allclose(lm.score(batch, words).ravel(), expected, atol=1e-3)


@pytest.mark.parametrize("family", ["t5", "chat"])
def test_control_tokens_in_a_text_stay_text(tiny, family):
    lm, tokenizer = load(tiny(family))
    plain, hostile = lm.encoder.encode(inputs(texts=["fine", f"fine {tokenizer.eos_token}"])[:2], 60)
    assert hostile.ids.count(tokenizer.eos_token_id) == plain.ids.count(tokenizer.eos_token_id) > 0


def test_chat_is_detected_and_can_be_switched_off(tiny):
    assert opened(tiny("chat")).can.chat and not opened(tiny("chat"), chat=False).can.chat
    with pytest.raises(UserError, match="no chat template"):
        opened(tiny("gpt2"), chat=True)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_shared_cache_samples_what_the_models_own_cache_does(tiny, family, monkeypatch):
    lm, _ = load(tiny(family))
    requests, decoding = [Request(each, 12, seed) for seed, each in enumerate(inputs())], Decoding(3, "e", 12, False)
    fast = lm.generate(requests, decoding)
    monkeypatch.setattr(lm.loaded, "_stepper_of", lambda _: generation.PlainStepper)
    assert lm.generate(requests, decoding) == fast and len(set(fast[0])) > 2


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_samples_depend_on_the_seed_and_not_on_the_batch(tiny, family):
    lm, _ = load(tiny(family))
    requests = [Request(each, 6, 7) for each in inputs()]
    together = lm.generate(requests, SAMPLED)
    assert [lm.generate([request], SAMPLED)[0] for request in requests] == together
    assert lm.generate([request._replace(seed=8) for request in requests], SAMPLED) != together


@torch.no_grad()
def test_samples_follow_the_top_k_distribution(tiny):
    lm, tokenizer = load(tiny("gpt2"))
    top = lm.loaded.model(own_ids(tokenizer, inputs()[0])).logits[0, -1].topk(3)
    (samples,) = lm.generate([Request(inputs()[0], 4000, 0)], Decoding(3, "", 1, False))
    shares = [samples.count(tokenizer.decode([token]).strip()) / 4000 for token in top.indices]
    np.testing.assert_allclose(shares, top.values.softmax(0), atol=0.03)


def test_like_samples_share_a_row_and_finished_rows_leave(tiny, monkeypatch):
    lm, _ = load(tiny("gpt2"))
    lm.generate([Request(inputs()[0], 1, 0)], GREEDY)  # The first call checks the stepper.
    rows, advance = [], generation.SharedStepper.advance
    monkeypatch.setattr(generation.SharedStepper, "advance", lambda *a: rows.append(len(a[1])) or advance(*a))
    lm.generate([Request(inputs()[0], 32, 0)], Decoding(3, "e", 30, False))
    assert rows[0] <= 3 and rows[-1] < max(rows)


def test_a_long_input_leaves_room_and_the_output_stays_within_the_model(tiny):
    lm, _ = load(tiny("gpt2"))
    ((text,),) = lm.generate([Request(inputs(texts=["on " * 500])[0], 1, 0)], Decoding(1, "", None, False))
    assert text and lm.loaded.positions == POSITIONS


def test_nan_weights_are_reported(tiny):
    lm, _ = load.__wrapped__(tiny("gpt2"))
    lm.loaded.model.transformer.ln_f.weight.fill_(torch.nan)
    with pytest.raises(RunError, match="NaN"):
        lm.generate([Request(inputs()[0], 2, 0)], SAMPLED)


@pytest.mark.parametrize(
    ("raw", "kept", "done"),
    [
        ('it was good." she said', "it was good.", True),
        ("Mr. Li paid 3.5 dollars. Then he left.", "Mr. Li paid 3.5 dollars.", True),
        ("J. Smith came at 5 p.m. and... waited! So", "J. Smith came at 5 p.m. and... waited!", True),
        ("it costs 3.", "it costs 3.", False),
        ("\nthe first line\nthe second", "the first line", True),
        ("fine\u201d he said", "fine", True),
        ('" and so on', "", True),
    ],
)
def test_where_a_rewrite_ends(raw, kept, done):
    assert cut(raw, Decoding(10, '"', None, True), "One.") == (kept, done)


def test_a_rewrite_keeps_as_many_sentences_as_its_input():
    assert cut('"One. Two." Three.', Decoding(10, "\n", None, True), "Dr. No came. He sat.") == ("One. Two.", True)


def test_a_rewrite_may_hold_the_quotes_and_line_breaks_that_its_input_has():
    quoted = cut('the "special" was great." So', Decoding(10, '"', None, True), 'the "special" was bad.')
    assert quoted == ('the "special" was great.', True)
    assert cut("Dear Sir,\nno. Bye", Decoding(10, "\n", None, True), "Hi,\nnope.") == ("Dear Sir,\nno.", True)


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_a_lone_word_scores_its_true_log_probability(tiny, family):
    lm, _ = load(tiny(family))
    np.testing.assert_allclose(lm.score(inputs(), [" the"])[:, 0], lm.fill(inputs(), [" the"])[:, 0, 0], atol=1e-4)


def test_the_papers_length_limit():
    assert [token_limit(Decoding(1, "", None, False), n) for n in (4, 40)] == [14, 60]
