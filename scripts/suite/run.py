"""Compare promptopt with other ways to use a few labels, and print a table of the results.

    python scripts/suite/run.py SUITE [--methods head embeddings] [--tasks trec] [--draws 100] [--release DIR]

SUITE has a folder for each task, with labelled-DRAW.csv, pool.csv and test.csv. Each result is added to results.jsonl
as it ends, and is not made again, so the script can be stopped at any time. After a change to the method, delete that
file's lines for it. `--tune` scores on half of the pool instead, and saves nothing: use it to choose defaults.
"""

import argparse
import json
import tempfile
from collections import defaultdict
from collections.abc import Callable
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import methods
import numpy as np
import peers
import workflow
from methods import MANUAL, NO_SEARCH, Case, columns, ours, write_rows

from promptopt.report.tables import points
from promptopt.runs.intervals import lead_interval

RESULTS = Path(__file__).with_name("results.jsonl")
# Each draw of the labelled rows has a seed of its own.
DRAWS = (100, 13, 21)
METHODS: dict[str, Callable[[Case], dict[str, Any]]] = {
    "head": lambda case: ours(case, NO_SEARCH),
    "fast": lambda case: ours(case, {"task.effort": "fast"}),
    "few_labels": methods.few_labels,
    "no_labels": methods.no_labels,
    "training_time": methods.training_time,
    "release": methods.release,
    "embeddings": peers.embeddings,
    "setfit": peers.setfit,
    "nli": peers.nli,
    "taught": methods.taught,
    "random": lambda case: methods.taught(case, "random"),
    "taught_briefly": methods.taught_briefly,
    "taught_time": methods.taught_time,
    "taught_cheaply": lambda case: methods.cold(case, methods.TAUGHT | {"task.readers": []}),
    "student": workflow.student,
    "scope": workflow.scope,
    "rounds": workflow.rounds,
    "flips": workflow.flips,
}
# By method and field of its results.
ROWS = {
    ("head", "accuracy"): "**promptopt**",
    ("fast", "accuracy"): "`task.effort=fast`",
    ("few_labels", "accuracy"): "With 8 labels a class",
    ("embeddings", "accuracy"): "Embeddings with logistic regression",
    ("setfit", "accuracy"): "SetFit",
    ("release", "accuracy"): "promptopt 0.1",
    ("no_labels", "accuracy"): "promptopt without labels",
    ("nli", "accuracy"): "bart-large-mnli, on 100 rows",
    ("head", "calibration_error"): "Expected calibration error",
    ("taught", "accuracy"): "**Learned prompt**",
    ("random", "accuracy"): "`learner=random`",
    ("taught_briefly", "accuracy"): "Learned, in a quarter of the queries",
    ("taught_cheaply", "accuracy"): "Learned, with `task.readers=[]`",
    ("taught", "manual"): "Manual prompt",
    ("taught", "empty_tuned"): "Empty prompt",
    ("student", "teacher"): "Teacher",
    ("student", "accuracy"): "Student",
    ("scope", "answered"): "Own rows that `--in-scope` answers",
    ("scope", "refused"): "Other tasks' rows that it leaves",
    ("rounds", "accuracy"): "Four rounds of `suggest`",
    ("rounds", "random_rows"): "As many random rows",
    ("flips", "found"): "Flipped labels that are flagged",
}
LEADS = [
    *((("head", "accuracy"), (other, "accuracy")) for other in ("embeddings", "setfit", "release")),
    (("few_labels", "accuracy"), ("embeddings", "accuracy")),
    (("no_labels", "accuracy"), ("nli", "accuracy")),
    *((("taught", "accuracy"), other) for other in (("random", "accuracy"), ("taught", "manual"))),
    (("taught_briefly", "accuracy"), ("random", "accuracy")),
    (("taught_cheaply", "accuracy"), ("taught", "accuracy")),
    (("student", "accuracy"), ("student", "teacher")),
]


def case(folder: Path, draw: int, scratch: Path, arguments: argparse.Namespace) -> Case:
    texts, labels = columns(folder / "pool.csv")
    unlabelled, test = scratch / "unlabelled.csv", scratch / "tune.csv" if arguments.tune else folder / "test.csv"
    write_rows(unlabelled, [["text"], *([text] for text in (texts[::2] if arguments.tune else texts))])
    if arguments.tune:
        write_rows(test, [["text", "label"], *zip(texts[1::2], labels[1::2], strict=True)])
    return Case(folder.name, folder / f"labelled-{draw}.csv", unlabelled, test, DRAWS.index(draw), arguments.release)


def table(results: list[dict[str, Any]]) -> str:
    """Each cell is a mean over the draws that were run, and a lead is paired by task and draw."""
    found: dict[tuple[str, str], dict[tuple[str, int], float]] = defaultdict(dict)
    for result, (method, field) in product(results, ROWS):
        if result["method"] == method and field in result:
            found[method, field][result["task"], result["draw"]] = result[field]
    lines = [f"| | {' | '.join(MANUAL)} | Mean | Runs |", "|---" * (len(MANUAL) + 3) + "|"]
    for key in filter(found.get, ROWS):
        scores = [[100 * score for (own, _), score in found[key].items() if own == task] for task in MANUAL]
        cells = " | ".join(f"{fmean(each):.1f}" if each else "" for each in scores)
        lines.append(f"| {ROWS[key]} | {cells} | {fmean(map(fmean, filter(None, scores))):.1f} | {len(found[key])} |")
    for first, second in LEADS:
        if len(gaps := [score - found[second][key] for key, score in found[first].items() if key in found[second]]) > 1:
            lead = points(lead_interval(np.array(gaps), "accuracy"), "accuracy")
            lines.append(f"{ROWS[first]} less {ROWS[second]}: {lead}, in {len(gaps)} pairs")
    return "\n".join(lines)


def saved() -> list[dict[str, Any]]:
    return [json.loads(line) for line in RESULTS.read_text(encoding="utf-8").splitlines()] if RESULTS.exists() else []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", type=Path)
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=list(METHODS))
    parser.add_argument("--tasks", nargs="+", choices=MANUAL, default=list(MANUAL))
    parser.add_argument("--draws", nargs="+", type=int, choices=DRAWS, default=DRAWS)
    parser.add_argument("--release", type=lambda text: Path(text).absolute(), help="a checkout of e2b27d9")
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
