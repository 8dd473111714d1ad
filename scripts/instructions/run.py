"""Benchmark prompt.style=instruction, and print a table of the results with every learned instruction.

    python scripts/instructions/run.py DATA [--methods promptopt gepa] [--models smollm2] [--tasks trec]

DATA holds suite/ and style/yelp/. Each result is added to results.jsonl as it ends, and is not made again.
The `gepa` method needs the `bench` extra. `pool` is promptopt with its default budget and the suite's unlabelled
texts. `question` gives a head's reader the best instruction that the `promptopt` method wrote, in place of the
question that is made from the labels' names.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd

RESULTS = Path(__file__).with_name("results.jsonl")
MODELS = {"smollm2": "HuggingFaceTB/SmolLM2-360M-Instruct", "flan-t5": "google/flan-t5-base"}
# Each was written before any run, and names the labels as a user would.
PLAIN = {
    "trec": "Classify the question as abbreviation, description, entity, location, number or person.",
    "subj": "Classify the sentence as objective or subjective.",
    "emotion": "Classify the tweet as anger, joy, optimism or sadness.",
    "yelp": "Rewrite the review to be positive.",
}
TEST_ROWS, REWRITES, QUERIES, POOL_ROWS = 200, 128, 500, 400


def settings(data: Path, model: str, task: str, scratch: Path) -> dict[str, Any]:
    common = {"task_lm.name": MODELS[model], "prompt.init": PLAIN[task], "data.max_test": TEST_ROWS}
    common |= {"budget.queries": QUERIES, "cache.max_mb": 4000}
    if task != "yelp":
        folder = data / "suite" / task
        return common | {"data.train": folder / "labelled-100.csv", "data.test": folder / "test.csv"}
    texts, rewrites = (
        (data / "style" / "yelp" / name).read_text(encoding="utf-8").splitlines()
        for name in ("negative.test.txt", "negative.test.reference.txt")
    )
    pairs = pd.DataFrame({"text": texts, "reference": rewrites})
    for split, rows in (("train", pairs[:REWRITES]), ("test", pairs[-TEST_ROWS // 2 :])):
        common[f"data.{split}"] = scratch / f"{split}.csv"
        rows.to_csv(common[f"data.{split}"], index=False)
    return common | {"task": "generate"}


def pool_file(data: Path, task: str, scratch: Path, columns: list[str], rows: int | None = None) -> Path:
    """A copy of these columns of the task's pool."""
    pool = pd.read_csv(data / "suite" / task / "pool.csv", usecols=columns, nrows=rows, dtype=str, na_filter=False)
    pool.to_csv(scratch / "pool.csv", index=False)
    return scratch / "pool.csv"


def read_result(run: Path) -> Any:
    return json.loads((run / "result.json").read_text(encoding="utf-8"))


def points(metrics: dict[str, float]) -> float:
    return round(100 * metrics["accuracy"] if "accuracy" in metrics else metrics["token_f1"], 1)


def promptopt(given: dict[str, Any], scratch: Path) -> dict[str, Any]:
    overrides = [f"{key}={json.dumps(str(value)) if key == 'prompt.init' else value}" for key, value in given.items()]
    command = [sys.executable, "-m", "promptopt", "train", *overrides, f"run.dir={scratch}/run"]
    process = subprocess.Popen(command, stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"This failed: {' '.join(command)}")
    result = read_result(scratch / "run")
    scores = {"score": points(result["metrics"]["test"]), "plain": points(result["baselines"]["init"]["test"])}
    cost = {"cpu_seconds": round(usage.ru_utime + usage.ru_stime), "peak_gb": round(usage.ru_maxrss / 2**20, 2)}
    written = (each["prompt"] for each in result["candidates"] if not each["prompt"].startswith(given["prompt.init"]))
    found = {key: result[key] for key in ("prompt", "queries", "steps")}
    return scores | cost | found | {"best_written": next(written, None)}


def gepa(given: dict[str, Any], scratch: Path) -> dict[str, Any]:
    from with_gepa import optimize

    started = time.process_time()
    prompt, metrics, queries = optimize(given)
    cost = {"queries": queries, "cpu_seconds": round(time.process_time() - started)}
    return {"score": points(metrics), "prompt": prompt, **cost}


def question(data: Path, task: str, written: str, scratch: Path) -> dict[str, Any]:
    """Both heads are scored on rows of the pool, since the result decides a default."""
    from promptopt import optimize

    test, scores = pool_file(data, task, scratch, ["text", "label"], POOL_ROWS), {}
    given = {"data.train": data / "suite" / task / "labelled-100.csv", "data.test": test}
    for name, asked in (("plain", None), ("score", written)):
        own = {"budget.steps": 0, "cache.max_mb": 4000, "task.question": asked, "run.dir": scratch / name}
        optimize(None, settings=given | own, progress=False)
        scores[name] = points(read_result(scratch / name)["metrics"]["test"])
    return scores | {"prompt": written}


METHODS = {
    "promptopt": promptopt,
    "random": lambda given, scratch: promptopt(given | {"learner": "random"}, scratch),
    "gepa": gepa,
}


def saved() -> dict[tuple[str, ...], dict[str, Any]]:
    rows = map(json.loads, RESULTS.read_text(encoding="utf-8").splitlines()) if RESULTS.exists() else []
    return {(row["method"], row["model"], row["task"]): row for row in rows}


def table() -> str:
    lines = ["| Task LM | Task | Plain | Learned | Random | GEPA | CPU s | Learned instruction |", "|---" * 8 + "|"]
    for model, task in product(MODELS, PLAIN):
        ours, *others = (saved().get((method, model, task), {}) for method in METHODS)
        scores = [ours.get("plain"), *(each.get("score", "") for each in (ours, *others)), ours.get("cpu_seconds")]
        if ours:
            lines.append(f"| {model} | {task} | {' | '.join(map(str, scores))} | {ours.get('prompt')} |")
    for (method, model, task), row in saved().items():
        if method == "question":
            lines.append(f"A head on {task}: {row['plain']} as it is, and {row['score']} with {row['prompt']!r}")
        elif method == "pool":
            lines.append(f"{model} on {task} with a pool: from {row['plain']} to {row['score']}, {row['prompt']!r}")
    return "\n".join(lines)


def with_pool(data: Path, task: str, given: dict[str, Any], scratch: Path) -> dict[str, Any]:
    own = {key: value for key, value in given.items() if key != "budget.queries"}
    return promptopt(own | {"data.unlabelled": pool_file(data, task, scratch, ["text"])}, scratch)


def measure(data: Path, method: str, model: str, task: str, scratch: Path) -> dict[str, Any] | None:
    if method == "pool":
        return None if task == "yelp" else with_pool(data, task, settings(data, model, task, scratch), scratch)
    if method != "question":
        return METHODS[method](settings(data, model, task, scratch), scratch)
    written = saved().get(("promptopt", model, task), {}).get("best_written")
    return question(data, task, written, scratch) if written and model == "flan-t5" and task != "yelp" else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=lambda text: Path(text).absolute())
    for flag, choices in (("--methods", [*METHODS, "pool", "question"]), ("--models", MODELS), ("--tasks", PLAIN)):
        parser.add_argument(flag, nargs="*", choices=choices, default=list(choices))
    arguments = parser.parse_args()
    for method, model, task in product(arguments.methods, arguments.models, arguments.tasks):
        if (method, model, task) not in saved():
            with tempfile.TemporaryDirectory() as scratch:
                found = measure(arguments.data, method, model, task, Path(scratch))
            if found:
                with RESULTS.open("a", encoding="utf-8") as file:
                    print(json.dumps({"method": method, "model": model, "task": task} | found), file=file)
    print(table())


if __name__ == "__main__":
    main()
