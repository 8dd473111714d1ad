"""Time `promptopt serve` against batched `predict` in one process, and then overload it.

    python scripts/benchmarks/serving.py RUN FILE [--rows 320]

FILE is a CSV with a `text` column. Each client sends one text at a time. It needs the `serve` extra.
"""

import argparse
import csv
import json
import re
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil

import promptopt

CLIENTS = 16


def ask(address: str, text: str) -> str | int:
    """The best label, or the status of a refusal."""
    request = urllib.request.Request(
        f"{address}/predict", json.dumps({"inputs": text}).encode(), {"content-type": "application/json"}
    )
    try:
        with urllib.request.urlopen(request) as reply:
            return json.load(reply)[0]["label"]
    except urllib.error.HTTPError as error:
        time.sleep(0.2)
        return error.code


def load(run: Path, texts: list[str], wanted: list[str], clients: int) -> None:
    """Each load gets a new server, which remembers no text."""
    command = [sys.executable, "-m", "promptopt", "serve", str(run), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        address = next(found[0] for line in server.stderr if (found := re.search(r"http://[\d.]+:\d+", line)))
        ask(address, "Warm up.")
        watched, memory, replies, started = psutil.Process(server.pid), [], [], time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            for reply in pool.map(partial(ask, address), texts):
                replies.append(reply)
                memory.append(watched.memory_info().rss / 2**30)
        seconds = time.perf_counter() - started
        server.terminate()
    found = Counter(
        "same" if x == y else x if isinstance(x, int) else "other" for x, y in zip(replies, wanted, strict=True)
    )
    rate = f"{(found['same'] + found['other']) / seconds:.1f} rows a second"
    print(f"{clients} clients: {rate}, {dict(found)}, memory from {memory[0]:.2f} to {max(memory):.2f} GB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("file", type=Path)
    parser.add_argument("--rows", type=int, default=320)
    arguments = parser.parse_args()
    with arguments.file.open(encoding="utf-8", newline="") as file:
        texts = list(dict.fromkeys(row["text"] for row in csv.DictReader(file)))[: arguments.rows]
    classifier = promptopt.load(arguments.run, eager=True)
    classifier.predict(["Warm up."])
    started = time.perf_counter()
    wanted = classifier.predict(texts)
    rate, memory = len(texts) / (time.perf_counter() - started), psutil.Process().memory_info().rss / 2**30
    print(f"predict: {rate:.1f} rows a second, in {memory:.2f} GB", flush=True)
    for clients in (CLIENTS, 10 * CLIENTS):
        load(arguments.run, texts, wanted, clients)


if __name__ == "__main__":
    main()
