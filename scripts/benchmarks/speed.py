"""Time the scoring of a step: estimated against exact, in each precision, with the methods taking turns.

    python scripts/benchmarks/speed.py SUITE [--models distilroberta modernbert] [--tasks trec agnews] [--steps 3]

The prompts are drawn from the vocabulary that a run would propose. A rank correlation compares the prompts' rewards
with the exact ones in fp32. The times are this process's own, so that a busy machine matters less.
"""

import argparse
import time
from collections import defaultdict
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import fmean

import numpy as np
from scipy import stats

from promptopt.config.compose import compose
from promptopt.search.sampling import generator
from promptopt.workflows.planning import plan_new_run
from promptopt.workflows.splits import read_splits
from promptopt.workflows.training import open_context

SETTINGS = {"experiment": "taught", "task.words": "names", "task.calibrate": "true", "cache.enabled": "false"}
TASKS = ["sst-2", "sst-5", "subj", "trec", "agnews", "emotion", "fomc", "issue-titles"]


def measure(model: str, labelled: Path, steps: int) -> str:
    settings = compose(SETTINGS | {"task_lm": model, "task_lm.precision": "fp32", "data.train": str(labelled)})
    plan = plan_new_run(settings, read_splits(settings).splits)
    seconds, rewards, queries = defaultdict(float), defaultdict(list), 0
    with open_context(plan) as context, plan.task.load(context) as course:
        problem, _ = course.search(None)
        policy, precisions = (
            context.proposer.policy(problem.propose()),
            ["fp32", *plan.task.lm.can.rough_precisions[:1]],
        )
        for step in range(-1, steps):
            texts, rows = policy.sample(settings.search.prompts, generator(0, step))[0], context.minibatches[step + 1]
            pairs = list(product(map(problem.prompt, texts), rows))
            for way in product(precisions, (False, True)):
                question, started = (
                    replace(problem.objective.question, precision=way[0], estimate=way[1]),
                    time.process_time(),
                )
                replies = question(pairs)
                # The first step only warms up.
                if step >= 0:
                    seconds[way] += time.process_time() - started
                    rewards[way].append([problem.reward(each, rows) for each in np.split(replies, len(texts))])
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
    return f"{model}, {labelled.parent.name}. {'; '.join(cells)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", type=Path)
    parser.add_argument("--models", nargs="+", default=["distilroberta"])
    parser.add_argument("--tasks", nargs="+", default=TASKS)
    parser.add_argument("--steps", type=int, default=3)
    arguments = parser.parse_args()
    for model, task in product(arguments.models, arguments.tasks):
        print(measure(model, arguments.suite / task / "labelled-100.csv", arguments.steps), flush=True)


if __name__ == "__main__":
    main()
