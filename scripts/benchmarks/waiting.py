"""Time what a user waits for: whole commands, with start-up and an empty cache.

    python scripts/benchmarks/waiting.py first SUITE/TASK     # the first classifier, against embeddings
    python scripts/benchmarks/waiting.py tickets [CHECKOUT]   # budget.steps=0, and task.effort=fast
    python scripts/benchmarks/waiting.py update               # the default run on the tickets, and its update
    python scripts/benchmarks/waiting.py rows                 # 20,000 labelled rows against 2,000
    python scripts/benchmarks/waiting.py long SUITE/TASK      # texts that end in a log, against the texts alone

CHECKOUT holds another release, which then runs the same command. The times are seconds of CPU.
"""

import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

TICKETS = Path(__file__).absolute().parents[2] / "docs" / "examples" / "tickets.csv"
TRAIN = [sys.executable, "-m", "promptopt", "train"]
# Embeddings with logistic regression, as a user would write it with transformers.
PEER = """
import csv, sys, torch, transformers
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
name = "sentence-transformers/all-mpnet-base-v2"
tokenizer, model = transformers.AutoTokenizer.from_pretrained(name), transformers.AutoModel.from_pretrained(name)
rows, vectors = sorted(csv.DictReader(open(sys.argv[1], newline="")), key=lambda row: len(row["text"])), []
for start in range(0, len(rows), 32):
    batch = tokenizer([row["text"] for row in rows[start : start + 32]], padding=True, return_tensors="pt")
    with torch.no_grad():
        vectors.append((model(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(1))
features = torch.nn.functional.normalize(torch.cat(vectors)).numpy()
GridSearchCV(LogisticRegression(max_iter=1000), {"C": [1, 10, 100]}, cv=4).fit(features, [row["label"] for row in rows])
"""


def timed(title: str, command: list[str], checkout: str | None = None) -> str:
    """Print the command's cost, and give its messages."""
    environment = os.environ | ({"PYTHONPATH": checkout} if checkout else {})
    with tempfile.TemporaryFile("w+") as messages:
        process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=messages)
        _, status, usage = os.wait4(process.pid, 0)
        messages.seek(0)
        if status:
            raise SystemExit(messages.read())
        print(f"{title}: {usage.ru_utime + usage.ru_stime:.1f} s, {usage.ru_maxrss / 2**20:.2f} GB", flush=True)
        return messages.read()


def write(name: str, rows: list[list[str]]) -> str:
    with Path(name).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    return name


def read(path: Path) -> list[list[str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def first(folder: str) -> None:
    data = [f"data.train={folder}/labelled-100.csv", f"data.test={folder}/test.csv"]
    with subprocess.Popen([*TRAIN, *data, "run.dir=run"], stderr=subprocess.DEVNULL) as process:
        while not Path("run/prompt.json").exists():
            if process.poll() is not None:
                raise SystemExit("The run ended without a classifier.")
            time.sleep(0.05)
        print(f"The first classifier: {sum(psutil.Process(process.pid).cpu_times()[:2]):.1f} s", flush=True)
        process.kill()
    timed("Embeddings with logistic regression", [sys.executable, "-c", PEER, f"{folder}/labelled-100.csv"])


def without_steps(checkout: str | None = None) -> None:
    given = [f"data.train={TICKETS}", "budget.steps=0"]
    timed("budget.steps=0", [*TRAIN, *given, "run.dir=run"])
    print(json.loads(Path("run/result.json").read_text(encoding="utf-8"))["metrics"]["test"])
    timed("task.effort=fast", [*TRAIN, *given, "task.effort=fast", "run.dir=fast", "cache.dir=fast-cache"])
    if checkout:
        timed("The other release", [*TRAIN, *given, "run.dir=other", "cache.dir=other-cache"], checkout)


def update() -> None:
    timed("The default run", [*TRAIN, f"data.train={TICKETS}", "run.dir=run"])
    header, *rows = read(TICKETS)
    more = write("more.csv", [header, *([f"Hello. {text}", label] for text, label in rows[:20])])
    timed("update with 20 rows", [*TRAIN[:-1], "update", "run", more, "run.dir=updated"])


def long_texts(folder: str) -> None:
    """Each log is made up, has about 4,000 characters, and says nothing about the label."""
    draw, words = random.Random(0), ["core", "render", "config", "loader", "session", "parser", "client", "cache"]

    def line() -> str:
        return '\n  File "{}/{}.py", line {}, in get_{}'.format(
            *draw.sample(words, 2), draw.randrange(900), draw.choice(words)
        )

    for name, lines in (("short", 0), ("long", 80)):
        given = ["budget.steps=0", "data.shots=12", "data.max_test=60", f"run.dir={name}", f"cache.dir={name}-cache"]
        for split, file in (("train", "labelled-100.csv"), ("test", "test.csv")):
            header, *rows = read(Path(folder, file))
            made = [[text + "".join(line() for _ in range(lines)), label] for text, label in rows]
            given.append(f"data.{split}={write(f'{name}-{split}.csv', [header, *made])}")
        timed(f"The {name} texts", [*TRAIN, *given])
        print(json.loads(Path(name, "result.json").read_bytes())["metrics"]["test"])


def many_rows() -> None:
    """The texts are made up from the tickets' words, and a small embedder reads them."""
    (header, *rows), draw = read(TICKETS), random.Random(0)
    made = [
        [" ".join(draw.choices(text.split(), k=6)) + f" {number}", label]
        for number, (text, label) in enumerate(draw.choices(rows, k=20_000))
    ]
    given = ["task.effort=fast", "task.embedder=sentence-transformers/all-MiniLM-L6-v2", f"data.test={TICKETS}"]
    for count in (2000, 20_000):
        data = [f"data.train={write(f'{count}.csv', [header, *made[:count]])}", f"cache.dir=cache-{count}"]
        timed(f"{count:,} rows", [*TRAIN, *given, *data, f"run.dir={count}"])
        print("Rows in the fit:", json.loads(Path(f"{count}/prompt.json").read_bytes())["head"]["labelled_rows"])


if __name__ == "__main__":
    case, paths = sys.argv[1], [str(Path(each).absolute()) for each in sys.argv[2:]]
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["PROMPTOPT_CACHE"] = f"{scratch}/cache"
        cases = {"first": first, "tickets": without_steps, "update": update, "rows": many_rows, "long": long_texts}
        cases[case](*paths)
