"""Compare promptopt with other ways to use a few labels, and print a table of the results.

    python scripts/suite/run.py SUITE [--methods promptopt embeddings] [--tasks trec] [--draws 100] [--release DIR]

SUITE has a folder for each task, with labelled-DRAW.csv, pool.csv and test.csv. Each result is added to results.jsonl
as it ends, and is not made again, so the script can be stopped at any time. After a change to the method, delete that
file's lines for it. `--tune` scores on half of the pool instead, and saves nothing: use it to choose defaults.
"""

import argparse
import csv
import json
import tempfile
from collections import defaultdict
from collections.abc import Callable
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import workflow
from methods import MANUAL, Case, columns, embeddings, manual, ours, release, setfit

RESULTS = Path(__file__).with_name("results.jsonl")
METHODS: dict[str, Callable[[Case], dict[str, Any]]] = {
    "promptopt": ours,
    "embeddings": embeddings,
    "manual": manual,
    "random": lambda case: ours(case, "learner=random"),
    "release": release,
    "setfit": setfit,
    "no_labels": workflow.no_labels,
    "no_labels_no_search": lambda case: workflow.no_labels(case, "budget.steps=0"),
    "cosine": workflow.cosine,
    "nli": workflow.nli,
    "rounds": workflow.rounds,
    "flips": workflow.flips,
}
# By method and field of its results.
ROWS = {
    ("promptopt", "accuracy"): "**promptopt**",
    ("promptopt", "empty_tuned"): "The empty prompt, read the same way",
    ("manual", "accuracy"): "A manual prompt, read the same way",
    ("random", "accuracy"): "`learner=random`",
    ("embeddings", "accuracy"): "Embeddings with logistic regression",
    ("setfit", "accuracy"): "SetFit",
    ("promptopt", "plain"): "promptopt's plain prompt alone",
    ("release", "accuracy"): "Release 185ff66",
    ("no_labels", "accuracy"): "promptopt without labels",
    ("no_labels_no_search", "accuracy"): "The same with `budget.steps=0`",
    ("cosine", "accuracy"): "Cosine similarity to the names",
    ("nli", "accuracy"): "bart-large-mnli, on 100 rows",
    ("rounds", "accuracy"): "Four rounds of `suggest`",
    ("rounds", "random_rows"): "As many random rows",
    ("flips", "found"): "Flipped labels that are flagged",
    ("promptopt", "calibration_error"): "Expected calibration error",
}


def case(folder: Path, draw: int, scratch: Path, arguments: argparse.Namespace) -> Case:
    texts, labels = columns(folder / "pool.csv")
    unlabelled, test = scratch / "unlabelled.csv", scratch / "tune.csv" if arguments.tune else folder / "test.csv"
    files = {unlabelled: [["text"], *([text] for text in (texts[::2] if arguments.tune else texts))]}
    if arguments.tune:
        files[test] = [["text", "label"], *map(list, zip(texts[1::2], labels[1::2], strict=True))]
    for path, rows in files.items():
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(rows)
    return Case(folder.name, folder / f"labelled-{draw}.csv", unlabelled, test, arguments.release)


def table(results: list[dict[str, Any]]) -> str:
    """Each cell is a mean over the draws that were run. A row that lacks a task has no mean."""
    found, lines = defaultdict(list), [f"| | {' | '.join(MANUAL)} | Mean | Runs |", "|---" * (len(MANUAL) + 3) + "|"]
    for result, (method, field) in product(results, ROWS):
        if result["method"] == method and field in result:
            found[method, field, result["task"]].append(100 * result[field])
    for key, title in ROWS.items():
        scores = [found[(*key, task)] for task in MANUAL]
        cells = [f"{fmean(each):.1f}" if each else "" for each in scores]
        mean = f"{fmean(map(fmean, scores)):.1f}" if all(scores) else ""
        lines += [f"| {title} | {' | '.join(cells)} | {mean} | {sum(map(len, scores))} |"] * any(scores)
    return "\n".join(lines)


def saved() -> list[dict[str, Any]]:
    return [json.loads(line) for line in RESULTS.read_text(encoding="utf-8").splitlines()] if RESULTS.exists() else []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", type=Path)
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=list(METHODS))
    parser.add_argument("--tasks", nargs="+", choices=MANUAL, default=list(MANUAL))
    parser.add_argument("--draws", nargs="+", type=int, default=[100, 13, 21])
    parser.add_argument("--release", type=lambda text: Path(text).absolute(), help="a checkout of 185ff66")
    parser.add_argument("--tune", action="store_true")
    arguments, tuned = parser.parse_args(), []
    for draw, method, task in product(arguments.draws, arguments.methods, arguments.tasks):
        key = {"method": method, "task": task, "draw": draw}
        if not arguments.tune and any(key.items() <= result.items() for result in saved()):
            continue
        with tempfile.TemporaryDirectory() as scratch:
            result = key | METHODS[method](case(arguments.suite.absolute() / task, draw, Path(scratch), arguments))
        print(json.dumps(result), flush=True)
        if arguments.tune:
            tuned.append(result)
        else:
            with RESULTS.open("a", encoding="utf-8") as file:
                print(json.dumps(result), file=file)
    print(table(tuned if arguments.tune else saved()))


if __name__ == "__main__":
    main()
