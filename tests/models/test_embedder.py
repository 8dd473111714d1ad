"""An embedder gives what sentence-transformers gives."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer

import promptopt
from promptopt.models.embedder import Embedder
from promptopt.models.store import Store
from tests.tiny import ROWS

TEXTS = ["FINE, Really.", " ".join(text for text, _ in ROWS[:4])]


def saved(folder, transformer=None, pooling=None, layers=(), **options):
    modules = [Transformer(folder, **transformer or {}), Pooling(16, **pooling or {}), *layers]
    SentenceTransformer(modules=modules, device="cpu", **options).save("embedder", create_model_card=False)
    return Path("embedder")


def opened(name="embedder"):
    return Embedder(name, None, "cpu", Store(None))


PROMPTED = {"prompts": {"query": "so good: "}, "default_prompt_name": "query"}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("roberta", {"transformer": {"max_seq_length": 12, "do_lower_case": True}}),
        ("bert", {"pooling": {"include_prompt": False}, **PROMPTED}),
        ("bert", {"pooling": {"pooling_mode": "cls"}, "layers": [Dense(16, 16, use_residual=True)], "truncate_dim": 8}),
        ("long_instruct", {"pooling": {"pooling_mode": "lasttoken"}, **PROMPTED}),
    ],
)
def test_an_embedder_is_run_as_its_files_say(tiny, family, options):
    config = Path(shutil.copytree(tiny(family), "model"), "tokenizer_config.json")
    config.write_text(json.dumps({"pad_token": "<|endoftext|>"} | json.loads(config.read_text())))
    library = SentenceTransformer(str(saved("model", **options)), device="cpu")
    embedder = opened()
    wanted = torch.nn.functional.normalize(library.encode(TEXTS, convert_to_tensor=True))
    assert embedder.embed(TEXTS) == pytest.approx(wanted.numpy(), abs=1e-4)
    assert bool(embedder.loaded.encoder.chat) == (family == "long_instruct")
    control = library.tokenizer.all_special_tokens
    plain, hostile = embedder.loaded.tokens(["a", " ".join(control)], 500)
    ids = library.tokenizer.all_special_ids
    assert [token for token in hostile if token in ids] == [token for token in plain if token in ids]


def test_a_layer_that_is_a_pickle_is_refused(tiny):
    folder = saved(tiny("bert"), layers=[Dense(16, 4)]) / "2_Dense"
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(promptopt.UserError, match="must be safetensors"):
        opened()


@pytest.mark.parametrize("lost", ["modules.json", "1_Pooling/config.json", "sentence_bert_config.json"])
def test_a_file_that_cannot_be_fetched_is_not_taken_for_absent(tiny, monkeypatch, lost):
    repository = Path("hub/models--someone--embedder")
    snapshot = shutil.copytree(
        saved(tiny("bert"), pooling={"pooling_mode": "cls"}), repository / "snapshots" / (40 * "a")
    )
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(snapshot.name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("hub").absolute()))
    assert opened("someone/embedder").embed(TEXTS) == pytest.approx(opened().embed(TEXTS))
    (snapshot / lost).unlink()
    with pytest.raises(promptopt.UserError, match=f"Could not fetch {lost}"):
        opened("someone/embedder")
