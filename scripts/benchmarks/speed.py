"""Time the scoring of a step: estimated against exact, in each precision, with the methods taking turns.

    python scripts/benchmarks/speed.py SUITE [--models distilroberta modernbert] [--tasks trec agnews] [--steps 3]

The prompts are drawn from the vocabulary that a run would propose. A rank correlation compares the prompts' rewards
with the exact ones in fp32. The times are this process's own, so that a busy machine matters less.
`--release DIR` also times the same queries in a checkout of e2b27d9, and checks that it gives the same exact scores.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import closing
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import fmean

import numpy as np
from scipy import stats

from promptopt.config.compose import compose
from promptopt.prompts.prompt import Pair
from promptopt.search.sampling import generator
from promptopt.workflows.splits import read_splits
from promptopt.workflows.starting import new_task

SETTINGS = {"experiment": "taught", "task.words": "names", "task.calibrate": "true"}
TASKS = ["sst-2", "sst-5", "subj", "trec", "agnews", "emotion", "fomc", "issue-titles"]


def release_seconds(release: Path, given: dict[str, str], scored: list[tuple[list[Pair], np.ndarray]]) -> float:
    """The time that the release takes for these steps, without the first."""
    steps = [[(prompt.text, dict(row.fields)) for prompt, row in pairs] for pairs, _ in scored]
    output = subprocess.check_output(
        [sys.executable, Path(__file__).with_name("release_scoring.py")],
        input=json.dumps({"settings": given, "steps": steps}).encode(),
        env=os.environ | {"PYTHONPATH": str(release)},
    )
    seconds, replies = zip(*json.loads(output), strict=True)
    np.testing.assert_allclose(np.concatenate(replies), np.concatenate([exact for _, exact in scored]), atol=1e-3)
    return sum(seconds[1:])


def measure(model: str, labelled: Path, steps: int, release: Path | None) -> str:
    given = {"task_lm": model, "task_lm.precision": "fp32", "data.train": str(labelled), "cache.enabled": "false"}
    settings, scored = compose(SETTINGS | given), []
    task = new_task(settings, read_splits(settings).splits)
    seconds, rewards, queries = defaultdict(float), defaultdict(list), 0
    with closing(task):
        task.set_up(None)
        policy = task.shortlist.policy(task.propose())
        precisions = ["fp32", *task.lm.can.rough_precisions[:1]]
        for step in range(-1, steps):
            texts, rows = policy.sample(settings.search.prompts, generator(0, step))[0], task.minibatches[step + 1]
            pairs = list(product(map(task.prompt, texts), rows))
            for way in product(precisions, (False, True)):
                question, started = (
                    replace(task.objective.question, precision=way[0], estimate=way[1]),
                    time.process_time(),
                )
                replies = question(pairs)
                # The first step only warms up.
                if step >= 0:
                    seconds[way] += time.process_time() - started
                    rewards[way].append([task.objective.reward(each, rows) for each in np.split(replies, len(texts))])
                if way == ("fp32", False):
                    scored.append((pairs, replies))
            queries += len(pairs) if step >= 0 else 0
    cells = []
    for each in precisions:
        agreement = fmean(
            stats.spearmanr(*pair).statistic for pair in zip(rewards["fp32", False], rewards[each, True], strict=True)
        )
        exact, estimated = queries / seconds[each, False], queries / seconds[each, True]
        cells.append(
            f"{each}: {exact:.0f} -> {estimated:.0f} a second, {estimated / exact:.1f}x, Spearman {agreement:.2f}"
        )
    if release:
        before = release_seconds(release, given, scored)
        cells.append(f"e2b27d9: {queries / before:.0f} a second, {before / seconds['fp32', True]:.1f}x in fp32")
    return f"{model}, {labelled.parent.name}. {'; '.join(cells)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", type=Path)
    parser.add_argument("--models", nargs="+", default=["distilroberta"])
    parser.add_argument("--tasks", nargs="+", default=TASKS)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--release", type=Path, help="a checkout of e2b27d9")
    arguments = parser.parse_args()
    for model, task in product(arguments.models, arguments.tasks):
        labelled = arguments.suite / task / "labelled-100.csv"
        print(measure(model, labelled, arguments.steps, arguments.release), flush=True)


if __name__ == "__main__":
    main()
