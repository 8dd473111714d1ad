"""The default commands, typed as a user types them, and the shape of all that they write.

A default may become more accurate, so no score is recorded. Tiny models lie in the working folder under the names of
the default ones, and the hub is out of reach.
"""

import csv
import io
import json
import shutil
from contextlib import contextmanager
from itertools import combinations, product
from pathlib import Path
from unittest import mock

import pytest
from huggingface_hub import constants

import promptopt
from tests.release import traces
from tests.tiny import SHORT_ROWS, write_csv

COMMANDS = {
    "sample": "task=sample",
    "classify": "task=classify data.train=rows.csv",
    "classify_with_test": "task=classify data.train=rows.csv data.test=test.csv data.unlabelled=texts.csv",
    "multilabel": "task=multilabel data.train=topics.csv data.test=test-topics.csv",
    "no_labels": "task=classify task.labels=[negative,positive] data.unlabelled=texts.csv",
    "chat": "task=classify data.train=rows.csv task_lm=smollm2-instruct",
}
# A model that joins the defaults gets a stand-in here.
STAND_INS = {
    "distilbert/distilroberta-base": "roberta",
    "distilbert/distilgpt2": "gpt2",
    "sentence-transformers/all-mpnet-base-v2": "judge",
    "google/flan-t5-base": "t5",
    "MoritzLaurer/deberta-v3-base-zeroshot-v2.0": "entailing",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "long-chat",
    "HuggingFaceTB/SmolLM2-360M-Instruct": "long-chat",
}
TOPICS = ["billing", "login", "shipping"]
# Whether these are filled depends on what the search and the fit happen to find.
BY_CHANCE = {"embedder", "offsets", "needed_queries", "warnings", "notes", "held_out_accuracy"}


def write_data():
    write_csv(Path("test.csv"), SHORT_ROWS[30:40])
    write_csv(Path("texts.csv"), [row[:1] for row in SHORT_ROWS[40:]], ["text"])
    for name, openings in {"topics": ["about", "bad", "so good", "it was"], "test-topics": ["what of"]}.items():
        rows = [
            (f"{opening} {' and '.join(own)}".strip(), "; ".join(own))
            for opening, size in product(openings, range(4))
            for own in combinations(TOPICS, size)
        ]
        write_csv(Path(f"{name}.csv"), rows, ["text", "labels"])


def lengthened(model, name):
    """A copy of a model with rotary positions that has room for an instruction."""
    config = Path(shutil.copytree(model, name), "config.json")
    config.write_text(config.read_text().replace('"max_position_embeddings": 96', '"max_position_embeddings": 1024'))


@contextmanager
def offline():
    with mock.patch.multiple(constants, HF_HUB_OFFLINE=True, HF_HUB_CACHE=str(Path("empty-hub").absolute())):
        yield


@contextmanager
def default_models():
    write_data()
    lengthened("chat", "long-chat")
    config = Path(shutil.copytree("judge", "entailing"), "config.json")
    config.write_text(config.read_text().replace("POSITIVE", "entailment"))
    for name, model in STAND_INS.items():
        shutil.copytree(model, name)
    with offline():
        yield


def read(run, name):
    text = Path(run, name).read_text(encoding="utf-8")
    return [json.loads(line) for line in text.splitlines()] if name.endswith(".jsonl") else json.loads(text)


def shapes(name):
    with default_models():
        return run_and_describe(name)


def run_and_describe(name):
    """Run a command into `run`, and describe its files and what the other commands print for it."""
    traces.command("train", *COMMANDS[name].split(), "run.dir=run")
    files = sorted(path.name for path in Path("run").iterdir() if not path.name.startswith("."))
    found = {name: read("run", name) for name in files if name.endswith((".json", ".jsonl")) and "data" not in name}
    del found["run.json"]["settings"]  # The interface pins their keys.
    for candidate in found["result.json"]["candidates"]:
        del candidate["words"]  # It is set only where it differs from the winner's.
    texts, scored = ("test-topics.csv",) * 2 if name == "multilabel" else ("texts.csv", "test.csv")
    found["export"] = json.loads(traces.command("export", "run", "--format", "json"))
    found["predict"] = json.loads(traces.command("predict", "run", texts, "--format", "jsonl").splitlines()[0])
    found["eval"] = json.loads(traces.command("eval", "run", f"data.test={scored}", "--json"))
    Path("new.csv").write_text("text\n" + "\n".join(traces.TEXTS))
    printed = {"predict": ["predict", "run", texts], "suggest": ["suggest", "run", "new.csv", "--count", 2]}
    columns = {key: next(csv.reader(io.StringIO(traces.command(*each)))) for key, each in printed.items()}
    export = found["prompt.json"]
    fixed = {key: export[key] for key in ("format", "task", "kind", "chat", "labels", "columns")}
    return {"files": files, "columns": columns, "fixed": fixed, "shapes": shape(found)}


def shape(value):
    """Types in place of values. A list is known by its first item, and what is unset says nothing."""
    if isinstance(value, dict):
        return {key: None if key in BY_CHANCE else shape(each) for key, each in value.items()}
    if isinstance(value, list):
        return [shape(each) for each in value[:1]]
    return None if value is None else type(value).__name__


def check_scores(run, predicts_as_reported):
    """The reported score is that of the stored predictions, and `eval` gives it again.

    Where test rows were drawn from the training file, the saved head has since learned from them too.
    """
    reported, rows = read(run, "result.json")["metrics"]["test"], read(run, "predictions.jsonl")
    if "accuracy" in reported:
        assert reported["accuracy"] == pytest.approx(sum(row["prediction"] == row["label"] for row in rows) / len(rows))
    again = json.loads(traces.command("eval", run, "--json"))
    assert again["metrics"] | {"examples": again["examples"]} == pytest.approx(reported, abs=1e-6)
    assert reported["examples"] == len(rows)
    if predicts_as_reported:
        learned, texts = promptopt.load(run), [row["fields"] for row in rows]
        said = ["; ".join(each) if isinstance(each, list) else each for each in learned.predict(texts)]
        assert said == [row["prediction"] for row in rows]
        if "probabilities" in rows[0]:
            assert learned.predict_proba(texts) == [pytest.approx(row["probabilities"], abs=2e-3) for row in rows]
