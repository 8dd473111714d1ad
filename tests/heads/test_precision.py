"""Readers in int8. Tiny models are too narrow to gain from that, so these tests lift that limit."""

import json
import logging
from pathlib import Path

import numpy as np
import pytest
import torch

import promptopt
from promptopt.data.examples import Example
from promptopt.heads.head import open_reader_lm
from promptopt.heads.names import Names
from promptopt.heads.readers import EmbeddingReader, reader_of
from promptopt.models import lowering
from promptopt.models.embedder import Embedder
from promptopt.models.store import Store
from promptopt.onednn import cpu_has, has_int8
from promptopt.prompts.prompt import Prompt, Template
from promptopt.runs.folder import RunFolder
from tests.models.opened import on_disk
from tests.tiny import ROWS

pytestmark = pytest.mark.skipif(not (has_int8() and cpu_has("avx2")), reason="needs oneDNN and AVX2")

EXAMPLES = [Example({"text": text[: 5 + 7 * index]}, "") for index, (text, _) in enumerate(ROWS[:24])]


@pytest.fixture(autouse=True)
def at_any_width(monkeypatch):
    monkeypatch.setattr(lowering, "NARROWEST", 0)
    monkeypatch.setattr(lowering, "LARGEST_ERROR", 10.0)


def opened(folder, family, precision, store=None, device="cpu"):
    store = store or Store(None)
    if family == "bert":
        reader = EmbeddingReader(Embedder(folder, None, device, store), ("text",))
    else:
        prompt = Prompt("It is", Template.parse("{text} {prompt} {mask}"))
        names = Names({"bad": [" bad"], "good": [" good"]}, {})
        reader = reader_of(open_reader_lm(folder, None, device, store, None), prompt, names, None)
    reader.model.precision = precision
    return reader


def error(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact - exact.mean(0))


@pytest.mark.parametrize("family", ["bert", "t5", "deberta", "nli"])
def test_a_lowered_reader_is_close_and_does_not_depend_on_its_batch(tiny, family):
    # They share a cache, which must tell them apart.
    exact, int8 = (opened(tiny(family), family, each, on_disk()) for each in ("fp32", "int8"))
    assert 1e-4 < error(int8.features(EXAMPLES), exact.features(EXAMPLES)) < 0.3
    alone = opened(tiny(family), family, "int8")
    np.testing.assert_allclose(np.vstack([alone.features([x]) for x in EXAMPLES]), int8.features(EXAMPLES), atol=1e-5)
    assert alone.model.fingerprint() == exact.model.fingerprint()


def test_a_reader_that_loses_too_much_stays_exact(tiny, monkeypatch, caplog):
    monkeypatch.setattr(lowering, "LARGEST_ERROR", 1e-6)
    with caplog.at_level(logging.INFO, "promptopt"):
        found = opened(tiny("t5"), "t5", "int8").features(EXAMPLES)
    np.testing.assert_array_equal(found, opened(tiny("t5"), "t5", "fp32").features(EXAMPLES))
    assert "runs in fp32" in caplog.text


def test_an_export_keeps_its_precision_where_the_device_has_it(train, fitted, monkeypatch):
    given = [*fitted, "data.test=test.csv", "task.effort=fast"]
    assert train(*given, "task_lm.precision=fp32", name="exact")[2].head.readers[0].precision == "fp32"
    assert train(*given)[2].head.readers[0].precision == "int8"
    stored = RunFolder(Path("run")).predictions()

    def predicted(path):
        found = promptopt.load(path).predict_proba([row.fields["text"] for row in stored])
        return np.array([list(each.values()) for each in found])

    np.testing.assert_allclose(predicted("run"), [list(row.probabilities.values()) for row in stored], atol=1e-4)
    content = json.loads(Path("run/prompt.json").read_text())
    del content["head"]["readers"][0]["precision"]
    Path("older.json").write_text(json.dumps(content))
    exact = predicted("older.json")
    assert np.abs(predicted("run") - exact).max() > 1e-4
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    np.testing.assert_array_equal(predicted("run"), exact)
