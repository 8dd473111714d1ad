"""Models that differ from GPT-2, RoBERTa and T5, against transformers' own forward pass and `generate`."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from transformers.integrations import hub_kernels

from promptopt.errors import UserError
from promptopt.models.model import Decoding, Request, Segment
from promptopt.pretrained import Pretrained
from tests.models.opened import on_disk, opened

TEXTS = ["Hm.", "The soup was cold and so on", "so great"]
INPUTS = [(Segment("text", text), Segment("prompt", " It was"), Segment("answer")) for text in TEXTS]
USER = "{% for m in messages %}user\n{{ m.content }}\n{% endfor %}assistant\n"


def load(folder):
    lm = opened(folder)
    lm.load()
    return lm, lm.source.tokenizer


def changed(folder, file, **fields):
    """A copy of a model, with some fields of one of its JSON files set."""
    path = shutil.copytree(folder, Path("model")) / file
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    return path.parent


def own_generation(lm, tokenizer, text, count):
    ids = tokenizer(f"{text} It was", return_tensors="pt").input_ids
    options = {"do_sample": False, "forced_eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}
    output = lm.loaded.model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **options)
    return output.sequences[0, 1 if lm.kind == "seq2seq" else ids.shape[1] :].tolist(), output.logits


def assert_matches_generate(lm, tokenizer, forced=0):
    found = [own_generation(lm, tokenizer, text, 4 + forced) for text in TEXTS]
    (word,) = lm.encoder.word(" the")
    scores = [logits[forced][0].log_softmax(-1)[word].item() for _, logits in found]
    np.testing.assert_allclose(lm.score(INPUTS, [" the"])[:, 0], scores, atol=1e-3)
    outputs = [[text.strip()] for text in lm.encoder.decode([tokens for tokens, _ in found])]
    assert lm.generate([Request(each, 1, 0) for each in INPUTS], Decoding(1, "", 4, False)) == outputs


@pytest.mark.parametrize("family", ["mamba", "rwkv", "openai-gpt", "t5gemma", "neox"])
def test_scores_and_outputs_are_those_of_generate(tiny, family, caplog):
    assert_matches_generate(*load(tiny(family)))
    assert ("generates without one" in caplog.text) == (family not in ("t5gemma", "neox"))


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_bart_is_read_after_its_forced_first_token(tiny, file):
    folder = changed(tiny("bart"), file, forced_bos_token_id=0)
    if file == "config.json":
        (folder / "generation_config.json").unlink()
    assert_matches_generate(*load(folder), forced=1)


def test_t5_skips_its_own_decoder_for_the_first_token(tiny):
    lm, tokenizer = load(tiny("t5"))
    assert_matches_generate(lm, tokenizer)
    lm.loaded.model.get_decoder().register_forward_pre_hook(lambda *_: pytest.fail("the whole decoder ran"))
    assert lm.score(INPUTS, [" the"]).shape == (3, 1) and lm.wide_states(INPUTS).shape == (3, 32)


def test_a_model_that_padding_changes_reads_one_input_at_a_time(tiny, caplog):
    lm, tokenizer = load(tiny("fnet"))
    rows = [tokenizer(f"{text} It was[MASK]").input_ids for text in TEXTS]
    (word,) = lm.encoder.word(" the")
    expected = [lm.loaded.model(torch.tensor([ids])).logits[0, -2].log_softmax(-1)[word].item() for ids in rows]
    np.testing.assert_allclose(lm.score(INPUTS, [" the"])[:, 0], expected, atol=1e-3)
    assert "Padding changes" in caplog.text


def test_a_causal_model_that_reads_ahead_is_refused(tiny):
    with pytest.raises(UserError, match="reads ahead"):
        load(tiny("xlnet"))


@pytest.mark.parametrize(
    ("family", "kept"), [("gpt2", True), ("t5", True), ("neox", True), ("t5gemma", False), ("fnet", False)]
)
def test_cached_scores_of_the_first_release_are_kept_unless_they_were_wrong(tiny, family, kept):
    lm = opened(tiny(family), on_disk())
    context = [f"{lm.name}@{lm.revision} 80 cpu", "fp32", [" the"]]
    lm.store.vectors(context, INPUTS[:1], lambda _: np.array([[7.0]]))
    assert (lm.score(INPUTS[:1], [" the"]).item() == 7) == kept


@pytest.mark.parametrize(
    ("template", "opening"),
    [
        (USER + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}", "<think>\n\n</think>\n\n"),
        (USER + "{{ '</think>' if thinking is false else '<think>' }}", "</think>"),
        (USER + "{{ '<think>\\n' }}", "<think>\n\n</think>\n\n"),
        (USER + "[THINK]", "[THINK][/THINK]"),
        (USER + "{{ '<|channel>thought\\n' }}", "<|channel>thought\n<channel|>"),
        (USER + "{{ '<|channel>thought\\n<channel|>' }}", "<|channel>thought\n<channel|>"),
        (USER + "<seed:think>", "<seed:think>\n</seed:think>\n\n"),
        (USER + "{% set _ = 'past'.split('</think>') %}", ""),
        (USER + "{{ strftime_now('%d %b %Y') }}", "26 Jul 2024"),
        (USER + "{# <|channel|>final<|message|> #}", "<|channel|>final<|message|>"),
        (USER + "Answer:", "Answer:"),
    ],
)
def test_a_thinking_model_is_read_at_its_answer(tiny, template, opening):
    folder = shutil.copytree(tiny("chat"), Path("model"))
    (folder / "chat_template.jinja").write_text(template)
    encoder = opened(folder).encoder
    (row,) = encoder.encode(INPUTS[:1], 90)
    assert encoder.decode([row.ids]) == [f"user\nHm. It was\nassistant\n{opening}"]


@pytest.mark.parametrize(
    ("reply", "thought"),
    [
        ("<think>Well", "<think>\n\n</think>\n\n"),
        ("[THINK]Well", "[THINK][/THINK]"),
        ("<|channel>thought", "<|channel>thought\n<channel|>"),
        ("Well <think>", ""),
        ("<b>", ""),
    ],
)
def test_only_a_model_that_opens_a_thought_gets_an_empty_one(tiny, monkeypatch, reply, thought):
    folder = shutil.copytree(tiny("chat"), Path("model"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<think>", "[THINK]", "<|channel>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    tokens = iter(tokenizer.encode(reply, add_special_tokens=False))

    def model(input_ids):
        return SimpleNamespace(logits=torch.eye(len(tokenizer))[None, [next(tokens, 0)]])

    monkeypatch.setattr(Pretrained, "load", lambda *_: model)
    lm = opened(folder)
    assert lm.load_weights("cpu")[1].chat[1] == lm.encoder.chat[1] + thought


@pytest.mark.parametrize(
    ("quantisation", "cause"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "gptq", "bits": 4}, "(?i:gptq)"),
        ({"quant_method": "home-made"}, "does not know"),
    ],
)
def test_a_quantised_checkpoint_says_what_it_needs(tiny, quantisation, cause):
    with pytest.raises(UserError, match=f"is quantised and cannot be loaded here: .*{cause}"):
        load(changed(tiny("llama"), "config.json", quantization_config=quantisation))


@pytest.mark.parametrize(
    ("family", "fields"), [("llama", {"attn_implementation": "kernels-community/flash-attn2"}), ("rwkv", {})]
)
def test_no_kernel_is_fetched_from_the_hub(tiny, monkeypatch, family, fields):
    folder, fetched = changed(tiny(family), "config.json", **fields), []
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    monkeypatch.setattr(hub_kernels, "get_kernel_hub", lambda name, **_: fetched.append(name), raising=False)
    # RWKV asks for its kernel wherever it finds these two.
    for name in ("is_ninja_available", "is_torch_cuda_available"):
        monkeypatch.setattr(transformers.models.rwkv.modeling_rwkv, name, lambda: True)
    lm, _ = load(folder)
    assert (
        not fetched
        and not lm.loaded.model.use_kernels
        and lm.loaded.model.config._attn_implementation in ("sdpa", "eager")
    )
