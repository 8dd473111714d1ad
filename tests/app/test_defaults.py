"""The default commands, with tiny models lying in the working folder under the names of the default ones."""

import json
import runpy
import shutil
import stat
from itertools import combinations, product
from pathlib import Path

import pytest
from huggingface_hub import constants

import promptopt
from tests.stored import check_scores, read
from tests.tiny import ROOT, ROWS, SHORT_ROWS, write_csv

COMMANDS = {
    "sample": "task=sample",
    "classify": "data.train=rows.csv",
    "with_test": "data.train=rows.csv data.test=test.csv data.unlabelled=texts.csv",
    "multilabel": "task=multilabel data.train=topics.csv data.test=test-topics.csv",
    "no_labels": "task.labels=[negative,positive] data.unlabelled=texts.csv",
    "chat": "data.train=rows.csv task_lm=smollm2-instruct",
}
STAND_INS = {
    "distilbert/distilroberta-base": "roberta",
    "distilbert/distilgpt2": "gpt2",
    "sentence-transformers/all-mpnet-base-v2": "bert",
    "google/flan-t5-base": "t5",
    "MoritzLaurer/deberta-v3-base-zeroshot-v2.0": "nli",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "long_instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct": "long_instruct",
    "FacebookAI/xlm-roberta-base": "bert",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": "distilbert",
}
TEXTS = ["Fine.", "bad login and billing", "Why not [SEP] <mask>?", " ".join(text for text, _ in ROWS[:90])]


@pytest.fixture(autouse=True)
def default_models(own_folders, tiny, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("empty-hub").absolute()))
    for name, family in STAND_INS.items():
        shutil.copytree(tiny(family), name)
    write_csv(Path("rows.csv"), SHORT_ROWS[:30]).chmod(0o600)
    write_csv(Path("test.csv"), SHORT_ROWS[30:40])
    write_csv(Path("texts.csv"), [row[:1] for row in SHORT_ROWS[40:]], ["text"])
    for name, openings in {"topics": ["about", "bad", "so good", "it was"], "test-topics": ["what of"]}.items():
        rows = [
            (f"{opening} {' and '.join(own)}".strip(), "; ".join(own))
            for opening, size in product(openings, range(4))
            for own in combinations(["billing", "login", "shipping"], size)
        ]
        write_csv(Path(f"{name}.csv"), rows, ["text", "labels"])


@pytest.mark.parametrize("name", COMMANDS)
def test_a_default_run_stores_and_exports_the_classifier_that_it_scored(cli, name):
    cli("train", *COMMANDS[name].split(), "budget.steps=2", "run.dir=run")
    result, export = read("run", "result.json"), read("run", "prompt.json")
    assert result["prompt"] == export["prompt"] == result["candidates"][0]["prompt"]
    assert cli("export", "run").out == Path("run/prompt.txt").read_text(encoding="utf-8")
    if name == "no_labels":
        assert not result["metrics"] and export["head"]["labelled_rows"] == 0
    else:
        check_scores(cli, "run", predicts_as_reported=name != "classify")
    if name != "chat":
        Path("prompt.json").write_text(cli("export", "run", "--format", "json").out, encoding="utf-8")
        assert bool(export["head"]) != bool(export["words"])
        example = "without_promptopt.py" if export["head"] else "with_label_words.py"
        classify = runpy.run_path(f"{ROOT}/docs/examples/{example}")["classify"]
        wanted = promptopt.load("run").predict_proba(TEXTS)
        assert list(map(classify, TEXTS)) == [pytest.approx(row, abs=2e-3) for row in wanted]


def test_only_the_owner_can_read_a_run_and_the_cache(cli):
    Path("run").mkdir(0o755)
    cli("train", "data.train=rows.csv", "task.effort=fast", "run.dir=run")
    cli("report", "run")
    files = [path for folder in ("run", "score-cache") for path in Path(folder).rglob("*") if path.is_file()]
    modes = {stat.S_IMODE(path.stat().st_mode) for path in files if path.stat().st_size}
    assert Path("run/run-data.json") in files and modes == {0o600}


def test_an_export_holds_embeddings_of_rows_only_on_request(cli):
    cli("train", "data.train=rows.csv", "task.effort=fast", "run.dir=run")
    learned = promptopt.load("run")
    learned.save("saved.json")
    printed = cli("export", "run", "--format", "json").out
    files = [Path("saved.json"), *Path("run").glob("*prompt.json")]
    assert len(files) == 3 and not any("points" in text for text in [printed, *map(Path.read_text, files)])
    assert "--in-scope" in cli("predict", "saved.json", "test.csv", "--in-scope", code=2).err
    Path("asked.json").write_text(cli("export", "run", "--format", "json", "--in-scope").out)
    assert "points" in json.loads(Path("asked.json").read_text())["head"]["scope"]
    assert promptopt.load("asked.json").predict(TEXTS, in_scope=True) == learned.predict(TEXTS, in_scope=True)
