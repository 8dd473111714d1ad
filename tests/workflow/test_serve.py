import json
import math
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import uvicorn
from huggingface_hub import InferenceClient
from starlette.testclient import TestClient

import promptopt
from promptopt.runs.loading import Asking, read_export
from promptopt.serving import limits, make_app, serve
from promptopt.workflows.inference import SavedPredictor
from tests.e2e import signalled
from tests.tiny import MARKED, write_csv

TEXTS = [text for text, _ in MARKED[100:140]]


@pytest.fixture
def run(cli, models):
    cli("train", *models, "budget.steps=0", f"data.train={write_csv(Path('rows.csv'), MARKED[:50])}", "run.dir=run")


def saved_run():
    return SavedPredictor(Path("run"), read_export(Path("run")), "cpu", None)


def client(explain=False):
    return TestClient(make_app(saved_run(), Asking(explain=explain), "run"))


def until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.01)
    raise AssertionError("It never happened.")


@pytest.fixture
def live(run, monkeypatch):
    """`promptopt serve` in a thread, on a free port of loopback."""
    servers = []
    start = uvicorn.Server.run
    monkeypatch.setattr(uvicorn.Server, "run", lambda self, sockets: servers.append(self) or start(self, sockets))
    thread = threading.Thread(target=serve, args=(saved_run(), "127.0.0.1", 0, Asking()), daemon=True)
    thread.start()
    until(lambda: servers and servers[0].started)
    (server,) = servers
    server.address = server.servers[0].sockets[0].getsockname()
    server.url = f"http://127.0.0.1:{server.address[1]}"
    yield server
    server.should_exit = True
    thread.join(30)
    assert not thread.is_alive()


def sent(server, content):
    connection = socket.create_connection(server.address, timeout=30)
    connection.sendall(content)
    return connection


def request(inputs):
    body = json.dumps({"inputs": inputs})
    head = f"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    return f"{head}\r\n\r\n{body}".encode()


def test_http_python_and_the_command_line_agree(run, cli, table):
    classifier = promptopt.load("run")
    middle = sorted(max(each.values()) for each in classifier.predict_proba(TEXTS))[20] - 1e-4
    answers = classifier.answers(TEXTS, min_confidence=middle, in_scope=True, explain=True)
    assert {each.unanswered for each in answers} >= {None, "confidence"}
    write_csv(Path("new.csv"), enumerate(TEXTS), ["id", "text"])
    rows = table(cli("predict", "run", "new.csv", "--min-confidence", middle, "--in-scope").out)
    assert [row["prediction"] or None for row in rows] == [each.prediction for each in answers]
    with client(explain=True) as server:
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
    large = ["a" * (limits.TEXT_CHARACTERS + 1), ["a"] * (limits.MAX_INPUTS + 1), ["a" * 50_000] * 50]
    bodies |= {json.dumps({"inputs": each}).encode(): 413 for each in large}
    bodies |= {b'{"inputs": [%s1]}' % (b"1," * 900_000): 413, b'{"inputs": [[%s1]]}' % (b"1," * 900_000): 422}
    bodies |= {b"[" * 900_000: 422, b'{"inputs": %s}' % (b"[" * 500 + b"]" * 500): 422, b"1" * 900_000: 422}
    odd = [{"k" * 900_000: 1}, {"\ud83d": 1}, {"inputs": {"text": 1}}, {"parameters": {"top_k": 0}}]
    odd += [dict.fromkeys(range(100_000)), {"parameters": dict.fromkeys(range(100_000))}]
    bodies |= {json.dumps({"inputs": "a"} | each).encode(): 422 for each in odd}
    bodies |= {b'{"inputs": "a", "explain": true}': 403}
    with client() as server:
        for body, status in bodies.items():
            reply = server.post("/predict", content=body, headers={"content-type": "application/json"})
            assert (reply.status_code, set(reply.json())) == (status, {"error", "error_type"}), body[:40]
            assert len(reply.content) < 700
        assert (
            server.post(
                "/predict", content=b'{"inputs": "\\ud83d a"}', headers={"content-type": "application/json"}
            ).status_code
            == 200
        )


def test_requests_share_batches_and_too_many_are_refused(run, monkeypatch):
    wanted, sizes, answer, go = promptopt.load("run").predict(TEXTS), [], SavedPredictor.answer, threading.Event()
    monkeypatch.setattr(limits, "MAX_REQUESTS", 8)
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
        with socket.create_connection(("127.0.0.1", port), timeout=limits.CLIENT_SECONDS / 2) as stalled:
            stalled.sendall(request("a")[:-3])
            assert web.post("/predict", json={"inputs": TEXTS[0]}).json()[0]["label"] in ("negative", "positive")
            assert stalled.recv(1) == b""
    assert signalled.exit_code(process) in (0, 143, -signal.SIGTERM)


def test_the_clients_of_the_hub_and_of_text_embeddings_inference_are_understood(live, monkeypatch):
    # With telemetry, the client would also call the hub.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    hub = InferenceClient(live.url, token="unused", provider="hf-inference")
    (wanted,) = promptopt.load("run").predict_proba(TEXTS[:1])
    assert {each.label: each.score for each in hub.text_classification(TEXTS[0])} == pytest.approx(wanted, abs=1e-4)
    (best,) = hub.text_classification(TEXTS[0], top_k=1, function_to_apply="none")
    assert wanted[best.label] == max(wanted.values()) == pytest.approx(math.exp(best.score), abs=1e-4)
    assert hub.get_endpoint_info()["model_type"]["classifier"]["id2label"] == {"0": "negative", "1": "positive"}
    with httpx.Client(base_url=live.url) as web:
        one, listed, batch = (web.post("/predict", json={"inputs": x}).json() for x in ("a", ["a"], [["a"]]))
        assert one == listed and [one] == batch
        assert len(web.post("/predict", json={"inputs": TEXTS}).json()) == 40
        hosts = {"localhost:1": 200, "[::1]:1": 200, "rebound.example": 400, "localhost.example": 400}
        assert {host: web.get("/health", headers={"host": host}).status_code for host in hosts} == hosts


def test_a_text_that_is_cut_is_marked_or_on_request_refused(run):
    inputs = [[TEXTS[0]], [" ".join(TEXTS * 400)[: limits.TEXT_CHARACTERS]]]
    with client() as server:
        assert [each[0].get("cut") for each in server.post("/predict", json={"inputs": inputs}).json()] == [None, True]
        refused = server.post("/predict", json={"inputs": inputs, "truncate": False})
        assert refused.status_code == 413 and "Input 1 is longer" in refused.json()["error"]
        assert server.post("/predict", json={"inputs": inputs[:1], "truncate": False}).status_code == 200


def test_a_pair_is_one_input_of_a_classifier_of_pairs(cli, models):
    rows = write_csv(Path("rows.csv"), [(text, text[::-1], x) for text, x in MARKED[:30]], ["a", "b", "label"])
    template = "task.template={a} {b} {prompt} {mask}"
    cli("train", *models, "budget.steps=0", f"data.train={rows}", template, "run.dir=run")
    with client() as server:
        forms = (["x", "y"], {"a": "x", "b": "y"}, [["x", "y"]])
        pair, named, batch = (server.post("/predict", json={"inputs": each}).json() for each in forms)
        assert len(pair) == 2 and pair == named and [pair] == batch
        assert server.post("/predict", json={"inputs": ["x"]}).status_code == 422


def test_stalled_clients_are_dropped_and_connections_are_limited(live, monkeypatch):
    live.config.limit_concurrency = 4
    idle = [sent(live, b"") for _ in range(4)]
    assert httpx.get(f"{live.url}/health").status_code == 503
    for connection in idle:
        connection.close()
    until(lambda: not live.server_state.connections)
    monkeypatch.setattr(limits, "CLIENT_SECONDS", 0.2)
    for content in (b"", request("a")[:20], request("a")[:-3]):
        with sent(live, content) as connection:
            assert connection.recv(1) == b""


def test_a_slow_model_keeps_its_client_and_a_client_that_has_left_gets_no_work(live, monkeypatch):
    asked = []
    go = threading.Event()
    answer = SavedPredictor.answer

    def held(saved, rows, asking):
        asked.append(len(rows))
        go.wait(30)
        return answer(saved, rows, asking)

    monkeypatch.setattr(SavedPredictor, "answer", held)
    monkeypatch.setattr(limits, "CLIENT_SECONDS", 0.5)
    with sent(live, request(TEXTS * 3)):
        until(lambda: asked)
        with sent(live, request(TEXTS[:5])):
            patient = sent(live, request("a"))
            until(lambda: len(live.server_state.tasks) == 3)
    with sent(live, b"") as later:
        assert later.recv(1) == b""
    go.set()
    with patient:
        assert patient.recv(12) == b"HTTP/1.1 200"
    assert asked == [limits.BATCH_ROWS, 1]
