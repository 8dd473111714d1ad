import numpy as np
import pytest
import torch
import transformers

from promptopt import onednn
from promptopt.models.backends import PlainBackend, lower_precisions
from promptopt.models.fast import FastBackend
from promptopt.models.model import Decoding, Request, Segment
from tests.models.opened import on_disk, opened
from tests.tiny import ROWS

CPU = torch.device("cpu")
INPUTS = [
    (Segment("text", text[:size]), Segment("prompt", " It was"), Segment("answer"))
    for text, _ in ROWS[:6]
    for size in (9, 200)
]


def load(folder, store=None):
    return opened(folder, store, batch_tokens=None)


@pytest.mark.parametrize("family", ["roberta", "llama"])
def test_int8_is_close_does_not_depend_on_the_batch_and_leaves_fp32_exact(tiny, family):
    lm = load(tiny(family))
    words = lm.whole_words()[:32]
    exact, rough, again = (lm.score(INPUTS, words, precision) for precision in ("fp32", "int8", "fp32"))
    assert 1e-4 < np.linalg.norm(rough - exact) / np.linalg.norm(exact - exact.mean(0)) < 0.3
    np.testing.assert_array_equal(again, exact)
    np.testing.assert_allclose(load(tiny(family)).score(INPUTS[3:4], words, "int8"), rough[3:4], atol=0.05)


def test_a_cpu_offers_only_the_precisions_that_it_has(monkeypatch):
    for flags, wanted in (
        ({}, ()),
        ({"avx512_vnni": True}, ("int8",)),
        ({"amx_bf16": True, "avx_vnni": True}, ("bf16", "int8")),
    ):
        monkeypatch.setattr(torch.cpu, "get_capabilities", flags.copy)
        assert lower_precisions(CPU, 768) == wanted and lower_precisions(CPU, 16) == ()


def test_estimates_may_use_int8_with_only_avx2(monkeypatch):
    for flags, wanted in (({}, ()), ({"avx2": True}, ("int8",)), ({"avx2": True, "amx_bf16": True}, ("bf16",))):
        monkeypatch.setattr(torch.cpu, "get_capabilities", flags.copy)
        assert lower_precisions(CPU, 768, rough=True) == wanted and lower_precisions(CPU, 16, rough=True) == ()


def test_a_bf16_checkpoint_is_computed_in_fp32(tiny, tmp_path):
    transformers.AutoModelForCausalLM.from_pretrained(tiny("qwen3"), dtype=torch.bfloat16).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(tiny("qwen3")).save_pretrained(tmp_path)
    runner = load(tmp_path).loaded
    assert isinstance(runner.backend, FastBackend) and runner.model.dtype == torch.float32


@pytest.mark.parametrize("family", ["modernbert", "gemma3"])
def test_rows_on_both_sides_of_a_sliding_window_get_the_models_own_states(tiny, family):
    lm = load(tiny(family))
    rows = lm.encoder.encode(INPUTS, 80)
    assert isinstance(lm.loaded.backend, FastBackend) and len(rows[0].ids) < 32 < max(len(row.ids) for row in rows)
    wanted = PlainBackend(lm.loaded.model, batched=False).states(rows, 512)
    np.testing.assert_allclose(np.concatenate([lm.states([each]) for each in INPUTS]), wanted, atol=1e-3)


@pytest.mark.parametrize("family", ["albert", "neox", "t5gemma"])
def test_without_a_fast_path_the_output_layer_runs_only_at_the_answers(tiny, family):
    lm, sizes = load(tiny(family)), []
    lm.loaded.model.get_output_embeddings().register_forward_hook(
        lambda _, given, output: sizes.append(output.shape[:2].numel())
    )
    lm.score(INPUTS, [" a"])
    assert sum(sizes) == len(INPUTS)


def test_outputs_come_from_the_cache_unless_the_decoding_or_a_samples_seed_differs(tiny, monkeypatch):
    cached = load(tiny("gpt2"), on_disk())
    asked = []
    generate = cached.loaded.generate
    monkeypatch.setattr(
        cached.loaded, "generate", lambda requests, decoding: asked.append(1) or generate(requests, decoding)
    )
    for top_k, seed, calls in ((5, 0, 1), (5, 0, 1), (5, 1, 2), (1, 0, 3), (1, 1, 3)):
        given = [Request(each, 2, seed) for each in INPUTS[:2]], Decoding(top_k, "", 4, False)
        assert cached.generate(*given) == generate(*given) and len(asked) == calls


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("shape", [(8,), (0, 8), (3, 8), (2, 3, 8)])
def test_layers_on_onednn_give_the_same_numbers_and_still_pass_gradients(monkeypatch, shape):
    monkeypatch.setattr(onednn, "beats_mkl", lambda: True)
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(8, 5).requires_grad_(False), torch.randn(*shape[:-1], 16)[..., ::2]
    expected = layer(x)
    onednn.speed_up(layer)
    assert type(layer) is not torch.nn.Linear
    torch.testing.assert_close(layer(x), expected)
    layer(x.requires_grad_()).sum().backward()
    torch.testing.assert_close(x.grad, layer.weight.sum(0).expand_as(x))
