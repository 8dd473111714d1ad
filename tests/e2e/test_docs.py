"""The commands and snippets in the README and the guide run as written."""

import json
import re
import runpy
import shlex
import shutil
import socket
import subprocess
import sys
from io import BufferedReader, BytesIO, TextIOWrapper
from pathlib import Path

import httpx
import pytest

import promptopt
from promptopt.config import compose as config
from tests.e2e import signalled
from tests.tiny import ROOT, ROWS, write_csv

GUIDE = "docs/tutorials/your-own-data.md"
AWKWARD = [
    "<mask> </s> [MASK] {mask} ${x} 😀",
    "Fine, really.",
    " spaced  ",
    " ".join(text for text, _ in ROWS[:80]),
]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.fixture
def tiny_defaults(tiny, tmp_path, monkeypatch):
    """The same presets, with tiny models and a small budget."""
    configs = shutil.copytree(config.CONFIGS, tmp_path / "configs")
    for path in configs.rglob("*.yaml"):
        text = re.sub(r"distilbert/distilroberta-base|FacebookAI/roberta-base", tiny("roberta"), path.read_text())
        text = text.replace("distilbert/distilgpt2", tiny("gpt2"))
        text = re.sub(r"google/flan-t5-\w+|HuggingFaceTB/SmolLM2-\w+-Instruct", tiny("long_instruct"), text)
        text = text.replace("length: 48", "length: 4").replace("max_new_tokens: 12", "max_new_tokens: 3")
        text = text.replace("shots: 12", "shots: 2")
        text = text.replace("embedder: auto", f"embedder: {tiny('bert')}")
        text = re.sub(r"sentence-transformers/all-MiniLM-L6-v2", tiny("bert", 1), text)
        text = re.sub(r"max_test: \d+", "max_test: 16", text).replace("prompts: 16", "prompts: 4")
        path.write_text(re.sub(r"queries: (auto|\d+)", "queries: 200", text))
    monkeypatch.setattr(config, "CONFIGS", configs)
    monkeypatch.setattr("promptopt.tasks.labels.LEAD_TOKENS", 2)


def posted(words):
    """What `curl` would print."""
    address = next(word for word in words if word.startswith("localhost")).replace("localhost", "http://127.0.0.1")
    headers = dict([words[words.index("-H") + 1].split(": ")])
    with httpx.Client(transport=httpx.HTTPTransport(retries=8), timeout=60) as client:
        return client.post(address, content=words[words.index("-d") + 1], headers=headers).text


def run_commands(page, cli, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        outputs, port = [], str(free.getsockname()[1])
    for line in "".join(blocks(page, "console")).splitlines():
        line = re.sub(r"queries=\d+", "queries=200", line)
        words = shlex.split(line.replace("8080", port), comments=True)
        if words[-1] == "&":
            server = signalled.start(words[1:-1])
            continue
        if words[0] == "curl":
            outputs.append(posted(words))
            server.terminate()
            continue
        if words[0] == "python":
            subprocess.run([sys.executable, *words[1:]], check=True)
            continue
        if words[0] == "echo":
            monkeypatch.setattr(sys, "stdin", TextIOWrapper(BufferedReader(BytesIO(words[1].encode()))))
            words = words[3:]
        words, redirect = (words[:-2], words[-1]) if ">" in words else (words, None)
        assert words[0] == "promptopt"
        outputs.append(cli(*words[1:]).out)
        if redirect:
            Path(redirect).write_text(outputs[-1], encoding="utf-8")
    return outputs


def test_the_readme(cli, tiny_defaults, monkeypatch):
    shutil.copytree(ROOT / "docs" / "examples", "docs/examples")
    outputs = run_commands("README.md", cli, monkeypatch)
    assert all(outputs) and "your messages" in outputs[0] and "learned prompt" in outputs[2]
    names = {}
    exec("".join(blocks("README.md", "python")), names)
    assert promptopt.load("tickets.json").prompt == names["classifier"].prompt


def test_the_first_tutorial(cli, tiny_defaults, monkeypatch):
    outputs = run_commands("docs/tutorials/learn-a-prompt.md", cli, monkeypatch)
    assert "against learner=random" in outputs[3] and "95% interval" in outputs[-1]


def test_the_chat_tutorial(cli, tiny_defaults, monkeypatch):
    shutil.copytree(ROOT / "docs" / "examples", "docs/examples")
    table, request, messages = run_commands("docs/tutorials/chat.md", cli, monkeypatch)
    assert "your messages" in table
    assert json.loads(request)["request"]["messages"][0] == json.loads(messages)[0]


def test_every_link_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    broken = []
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, path, anchor))
    assert broken == []


def test_the_generation_page(cli, tiny_defaults, monkeypatch):
    shutil.copytree(ROOT / "docs" / "examples", "docs/examples")
    answers, predictions, alliteration, titles = run_commands("docs/how-to/generation.md", cli, monkeypatch)
    assert "token F1" in answers and predictions.startswith("question,answer,prediction") and "reward" in titles
    assert any(word.lower().startswith("s") for word in alliteration.split('"')[1].split())


def test_the_guide(cli, tiny_defaults, monkeypatch):
    shutil.copytree(ROOT / "docs" / "examples", ".", dirs_exist_ok=True)
    outputs = run_commands(GUIDE, cli, monkeypatch)
    assert len(Path("labelled.csv").read_text(encoding="utf-8").splitlines()) == 301
    assert json.loads(Path("prompt.json").read_text())["head"]["labelled_rows"] == 96
    assert "paired 95% interval" in Path("runs/first/comparison.html").read_text() and "p_Billing" in outputs[-2]
    assert len(json.loads(outputs[-1])) == 8


def test_the_instructions_page(cli, tiny_defaults, monkeypatch):
    shutil.copytree(ROOT / "docs" / "examples", "docs/examples")
    _, messages, _ = run_commands("docs/how-to/instructions.md", cli, monkeypatch)
    assert json.loads(messages)[0]["content"].endswith("Text: {text}\nLabel:")


def assert_snippet_matches_predict(cli, texts):
    Path("prompt.json").write_text(cli("export", "run", "--format", "json").out, encoding="utf-8")
    names = runpy.run_path(ROOT / "docs" / "examples" / "with_label_words.py")
    write_csv(Path("new.csv"), enumerate(texts), ["id", "text"])
    rows = [json.loads(line) for line in cli("predict", "run", "new.csv", "--format", "jsonl").out.splitlines()]
    assert len(rows) == len(texts)
    for row in rows:
        found = names["classify"](row["text"])
        assert found == pytest.approx({label: row[f"p_{label}"] for label in found}, abs=2e-4)
    return names["classify"]


@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("roberta", []),
        ("roberta", ["task.template={prompt} {text} {mask} ."]),
        ("roberta", ["task.words=auto", "task.calibrate=true", "task.template={mask} {prompt} {text}"]),
        ("bert", ["task.words=[[bad,so terrible],really quite good]"]),
        ("gpt2", ["task.words=[[bad,so terrible],really quite good]", "task.calibrate=true"]),
        ("llama", ["task.template={prompt} {text} Verdict: {mask}"]),
    ],
)
def test_plain_transformers_matches_predict(cli, quick, tiny, family, more):
    cli("train", *quick, f"task_lm.name={tiny(family)}", *more, "budget.queries=100", "run.dir=run")
    assert_snippet_matches_predict(cli, AWKWARD)


@pytest.mark.real_models
def test_real_models_on_the_sample(cli, caplog):
    cli("train", "budget.queries=100", "data.max_test=20", "data.shots=4", "run.dir=run")
    assert "plain path" not in caplog.text and "no fast path" not in caplog.text
    classify = assert_snippet_matches_predict(cli, AWKWARD)
    rows = [json.loads(line) for line in Path("run/predictions.jsonl").read_text(encoding="utf-8").splitlines()]
    found = [classify(row["fields"]["text"]) for row in rows]
    right = sum(max(each, key=each.get) == row["label"] for each, row in zip(found, rows, strict=True))
    assert right / 20 == json.loads(Path("run/result.json").read_text())["metrics"]["test"]["accuracy"]
