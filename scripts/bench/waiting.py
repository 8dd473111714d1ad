"""What a user waits for: whole commands, with their start-up and an empty cache, and a server's replies."""

import json
import random
import re
import subprocess
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil
from case import ROOT, Case, Figures, Method, columns, python, read_rows
from classifiers import NO_SEARCH, student_run

import promptopt

TICKETS = ROOT / "docs" / "examples" / "tickets.csv"
SMALL_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
SERVED_ROWS = 320
CLIENTS = (16, 160)


def first_classifier(case: Case) -> Figures:
    run = case.train_cold(*case.suite, "data.unlabelled=null", until=lambda run: (run / "prompt.json").exists())
    program = f"import pathlib, peers; peers.fit_embeddings(pathlib.Path({str(case.labelled)!r}))"
    peer = python(["-c", program], Path(__file__).parent, {})
    return run.cost | {f"embeddings_{key}": value for key, value in peer.cost.items()}


def timed(case: Case, *settings: str) -> Figures:
    run = case.train_cold(*settings)
    return {"accuracy": run.test_score()} | run.cost


def tickets(case: Case) -> Figures:
    more = {"no-search": [NO_SEARCH], "fast": ["task.effort=fast"]}
    return timed(case, f"data.train={TICKETS}", *more[case.task], f"seed={case.seed}")


def update(case: Case) -> Figures:
    run = case.train_cold(f"data.train={TICKETS}", f"seed={case.seed}")
    more = case.write("more.csv", [(f"Hello. {text}", label) for text, label in read_rows(TICKETS)[:20]])
    updated = case.promptopt("update", run.path, more, f"run.dir={case.scratch / 'updated'}")
    return run.cost | {f"update_{key}": value for key, value in updated.cost.items()}


def small_run(case: Case) -> Figures:
    return timed(case, *case.suite, NO_SEARCH, "data.unlabelled=null", "data.shots=12", "data.max_test=60")


def many_rows(case: Case) -> Figures:
    """The task is the number of rows, whose texts are made up from the tickets' words."""
    draw = random.Random(case.seed)
    drawn = draw.choices(read_rows(TICKETS), k=int(case.task))
    rows = [(" ".join([*draw.choices(text.split(), k=6), str(i)]), label) for i, (text, label) in enumerate(drawn)]
    data = [f"data.train={case.write('rows.csv', rows)}", f"data.test={TICKETS}"]
    run = case.train_cold(*data, "task.effort=fast", f"task.embedder={SMALL_EMBEDDER}")
    return run.cost | {"rows_in_the_fit": run.read("prompt.json")["head"]["labelled_rows"]}


def ask(address: str, text: str) -> str | None:
    """The best label, or None if the server is too busy."""
    body = json.dumps({"inputs": text}).encode()
    request = urllib.request.Request(f"{address}/predict", body, {"content-type": "application/json"})
    try:
        with urllib.request.urlopen(request) as reply:
            return json.load(reply)[0]["label"]
    except urllib.error.HTTPError as error:
        if error.code != 429:
            raise
        time.sleep(0.2)
        return None


def under_load(run: Path, wanted: dict[str, str], clients: int) -> Figures:
    """Each client sends one text at a time to a new server, which remembers none of them."""
    command = [sys.executable, "-m", "promptopt", "serve", str(run), "--port", "0"]
    with psutil.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(found[0] for line in server.stderr if (found := re.search(r"http://[\d.]+:\d+", line)))
            ask(address, "Warm up.")
            memory = server.memory_info().rss
            started = time.perf_counter()
            with ThreadPoolExecutor(clients) as pool:
                replies = dict(zip(wanted, pool.map(partial(ask, address), wanted), strict=True))
            seconds = time.perf_counter() - started
            growth = server.memory_info().rss - memory
        finally:
            server.terminate()
    answered = [label == wanted[text] for text, label in replies.items() if label]
    counts = {"refused": len(wanted) - len(answered), "other_labels": answered.count(False)}
    return {"rows_a_second": len(answered) / seconds, **counts, "gb": memory / 2**30, "growth_gb": growth / 2**30}


def serving(case: Case) -> Figures:
    run = student_run(case).path
    texts = list(dict.fromkeys(columns(case.test)[0]))[:SERVED_ROWS]
    classifier = promptopt.load(run, eager=True)
    classifier.predict(["Warm up."])
    started = time.perf_counter()
    wanted = dict(zip(texts, classifier.predict(texts), strict=True))
    found = {"predict_rows_a_second": len(texts) / (time.perf_counter() - started)}
    for clients in CLIENTS:
        found |= {f"{clients}_clients_{key}": value for key, value in under_load(run, wanted, clients).items()}
    return found


METHODS = {
    "first_classifier": Method("The time to the first saved classifier, and `embeddings`", first_classifier, ["fomc"]),
    "tickets": Method("A run on the support tickets", tickets, ["no-search", "fast"]),
    "update": Method("The default run on the tickets, and its update with 20 rows", update, ["tickets"]),
    "small_run": Method("A run on 24 rows a class", small_run, ["issue-titles"]),
    "many_rows": Method("A fast run on many labelled rows", many_rows, ["2000", "20000"]),
    "serving": Method("`serve` against batched `predict`, and under too much load", serving, ["trec"]),
}
