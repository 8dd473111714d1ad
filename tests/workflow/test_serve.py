import json
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from starlette.testclient import TestClient

import promptopt
from promptopt.serving import limits
from promptopt.serving.app import make_app
from promptopt.workflows.asking import Asking
from promptopt.workflows.exports import read_export
from promptopt.workflows.inference import SavedPredictor
from tests.e2e import signalled
from tests.tiny import MARKED, write_csv

TEXTS = [text for text, _ in MARKED[100:140]]


@pytest.fixture
def run(cli, models):
    cli("train", *models, "budget.steps=0", f"data.train={write_csv(Path('rows.csv'), MARKED[:50])}", "run.dir=run")


def client():
    return TestClient(make_app(SavedPredictor(Path("run"), read_export(Path("run")), "cpu", None), Asking()))


def test_http_python_and_the_command_line_agree(run, cli, table):
    classifier = promptopt.load("run")
    middle = sorted(max(each.values()) for each in classifier.predict_proba(TEXTS))[20] - 1e-4
    answers = classifier.answers(TEXTS, min_confidence=middle, in_scope=True, explain=True)
    assert {each.unanswered for each in answers} >= {None, "confidence"}
    write_csv(Path("new.csv"), enumerate(TEXTS), ["id", "text"])
    rows = table(cli("predict", "run", "new.csv", "--min-confidence", middle, "--in-scope").out)
    assert [row["prediction"] or None for row in rows] == [each.prediction for each in answers]
    with client() as server:
        options = {"min_confidence": middle, "in_scope": True, "explain": True}
        replies = server.post("/predict", json={"inputs": [[text] for text in TEXTS], **options}).json()
        assert [each[0]["label"] if each else None for each in replies] == [each.prediction for each in answers]
        reply, answer = next(pair for pair in zip(replies, answers, strict=True) if pair[0])
        assert [tuple(each.values()) for each in reply[0]["nearest"]] == list(answer.nearest)
        one = server.post("/predict", json={"inputs": TEXTS[0]}).json()
        assert {each["label"]: each["score"] for each in one} == pytest.approx(answers[0].probabilities, abs=1e-4)
        assert one[0]["score"] >= one[1]["score"] and "/predict" in server.get("/openapi.json").json()["paths"]
    assert not any(text in Path("run/prompt.json").read_text() for text, _ in MARKED[:50])


def test_a_bad_request_gets_an_error_and_the_server_goes_on(run):
    bodies = dict.fromkeys([b"{", b"\xff", b"[]", b"{}", b'{"inputs": []}', b'{"inputs": 3}', b'{"inputs": " "}'], 422)
    bodies |= {b'{"inputs": "a", "min_confidence": 80}': 422, b'{"inputs": [["a", "b"]]}': 422}
    large = ["a" * (limits.TEXT_CHARACTERS + 1), ["a"] * (limits.MOST_INPUTS + 1), ["a" * 50_000] * 50]
    bodies |= {json.dumps({"inputs": each}).encode(): 413 for each in large}
    with client() as server:
        for body, status in bodies.items():
            reply = server.post("/predict", content=body, headers={"content-type": "application/json"})
            assert (reply.status_code, set(reply.json())) == (status, {"error", "error_type"}), body[:40]
        assert (
            server.post(
                "/predict", content=b'{"inputs": "\\ud83d a"}', headers={"content-type": "application/json"}
            ).status_code
            == 200
        )


def test_requests_share_batches_and_too_many_are_refused(run, monkeypatch):
    wanted, sizes, answer, go = promptopt.load("run").predict(TEXTS), [], SavedPredictor.answer, threading.Event()
    monkeypatch.setattr(limits, "MOST_REQUESTS", 8)
    monkeypatch.setattr(
        SavedPredictor,
        "answer",
        lambda saved, rows, asking: go.wait(30) and (sizes.append(len(rows)) or answer(saved, rows, asking)),
    )
    with client() as server, ThreadPoolExecutor(12) as pool:
        futures = [pool.submit(server.post, "/predict", json={"inputs": text}) for text in TEXTS[:12]]
        while sum(each.done() for each in futures) < 4:
            time.sleep(0.01)
        go.set()
        replies = [each.result() for each in futures]
    assert sorted(each.status_code for each in replies) == [200] * 8 + [429] * 4 and sum(sizes) == 8 > len(sizes)
    assert all(x.json()[0]["label"] == label for x, label in zip(replies, wanted, strict=False) if x.is_success)


def test_several_labels_and_generation(cli, models, tiny):
    rows = write_csv(Path("rows.csv"), [(text, f"{x}; short" if len(text) < 20 else x) for text, x in MARKED[:40]])
    cli("train", *models, "budget.steps=0", "task=multilabel", f"data.train={rows}", "run.dir=run")
    with client() as server:
        reply = server.post("/predict", json={"inputs": TEXTS[0]}).json()
    assert [sorted(each["label"] for each in reply if each["given"])] == promptopt.load("run").predict(TEXTS[:1])
    Path("run").rename("tags")
    given = [
        f"task_lm.name={tiny('gpt2')}",
        models[1],
        "task.max_new_tokens=3",
        "budget.steps=0",
        "data.reference=label",
    ]
    cli("train", "task=generate", f"data.train={rows}", *given, "run.dir=run")
    with client() as server:
        (reply,) = server.post("/predict", json={"inputs": TEXTS[0]}).json()
    assert [reply["generated_text"]] == promptopt.load("run").predict(TEXTS[:1])


def test_a_port_in_use_is_named_and_sigterm_finishes_the_request_in_hand(run, cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        finished = cli("serve", "run", "--port", port, code=2)
        assert "--port" in finished.err and "Loading" not in finished.err
    target = "promptopt.workflows.inference:SavedPredictor.answer"
    process = signalled.start(["serve", "run", "--port", str(port)], target, 1, signal.SIGTERM)
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", transport=httpx.HTTPTransport(retries=8), timeout=60) as web:
        assert web.get("/health").status_code == 200
        assert web.post("/predict", json={"inputs": TEXTS[0]}).json()[0]["label"] in ("negative", "positive")
    assert signalled.exit_code(process) in (0, 143, -signal.SIGTERM)
