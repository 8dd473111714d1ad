"""Weights load only when the store lacks an answer, and a swapped model is noticed either way."""

import numpy as np
import pytest
import torch

from promptopt.errors import RunError, UserError
from promptopt.models.embedder import Embedder
from promptopt.models.model import Segment
from promptopt.pretrained import Pretrained
from tests.models.opened import on_disk, opened

INPUTS = [(Segment("text", text), Segment("prompt", " It was "), Segment("answer")) for text in ("Hm.", "so " * 99)]


@pytest.fixture
def loads(monkeypatch):
    """The names of the models whose weights were loaded."""
    names = []
    loading = Pretrained.loading
    monkeypatch.setattr(Pretrained, "loading", lambda source: names.append(source.name) or loading(source))
    return names


@pytest.mark.parametrize(
    ("family", "ask"),
    [
        ("roberta", lambda lm: lm.states(INPUTS)),
        ("t5", lambda lm: lm.wide_states(INPUTS)),
        ("nli", lambda lm: lm.entailment(INPUTS, ["bad", "good"])),
    ],
)
def test_stored_features_load_no_weights_and_their_cuts_still_count(tiny, loads, family, ask):
    first, second = (opened(tiny(family), on_disk()) for _ in range(2))
    second.expected = first.fingerprint()
    np.testing.assert_array_equal(ask(first), ask(second))
    assert len(loads) == 1 and second.usage.cut == {hash(INPUTS[1][0].text)}
    second.expected = [value + 0.2 for value in second.expected]
    for use in (ask, type(second).load):
        with pytest.raises(UserError, match="no longer computes"):
            use(second)


def test_stored_embeddings_and_their_limit_load_no_weights(tiny, loads):
    first, second = (Embedder(tiny("bert"), None, "cpu", on_disk()) for _ in range(2))
    np.testing.assert_array_equal(first.embed(["Hm."]), second.embed(["Hm."]))
    assert second.is_cut("so " * 999) and not second.is_cut("so") and len(loads) == 1


def test_models_that_take_turns_close_each_other_and_load_again(tiny, loads):
    first, second = (opened(tiny(family)) for family in ("roberta", "gpt2"))
    second.takes_turns_with = [first]
    assert first.whole_words() and not loads
    for lm in (first, first, second, first, second):
        lm.score(INPUTS, [" the"])
    assert loads == [first.name, second.name, first.name]


def test_an_entailment_models_scores_are_its_log_odds(tiny):
    lm = opened(tiny("nli"))
    wanted = lm.entailment(INPUTS, ["bad", "good"])
    assert lm.score(INPUTS, [" bad", " good"]).diagonal() == pytest.approx(wanted, abs=1e-4)


def test_a_nan_state_is_an_error_that_names_the_prompt(tiny):
    lm = opened(tiny("gpt2"))
    lm.loaded.model.transformer.ln_f.weight.fill_(torch.nan)
    with pytest.raises(RunError, match=r"NaN.*It was"):
        lm.states(INPUTS)
