"""The speed of the search's steps. All but `estimates` read the clock, so they need a quiet machine."""

import random
import time
from collections import defaultdict
from contextlib import closing
from dataclasses import replace
from itertools import pairwise, product
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
from case import Case, Figures, Method, Run, columns
from paper import FOLDERS
from prompts import TASKS, TAUGHT
from scipy import stats

# The first step only warms up.
STEPS = 4
NO_PROPOSAL = "search.propose=false"
# For each task LM, the task and the prompts in a step.
SCORED = {
    "distilroberta": ("sst2", 16),
    "distilgpt2": ("sst2", 16),
    "roberta-large": ("sst2", 4),
    "smollm2": ("agnews", 4),
}
ADAPTORS = {
    "mlp": [],
    "lora": ["policy_lm.adaptor=lora"],
    "checkpointed": ["policy_lm.adaptor=lora", "policy_lm.gradient_checkpointing=true"],
}


def first_steps(case: Case, *settings: str, steps: int = STEPS) -> Run:
    """A run that is stopped after a few steps."""

    def has_stepped(run: Path) -> bool:
        return (run / "metrics.jsonl").exists() and (run / "metrics.jsonl").read_bytes().count(b"\n") >= steps

    return case.train_cold("cache.enabled=false", *settings, until=has_stepped)


def pace(run: Run) -> Figures:
    """The median step, with its sampling and its update."""
    steps = list(pairwise(run.read("metrics.jsonl")))
    seconds = [after["seconds"] - before["seconds"] for before, after in steps]
    queries = [after["queries"] - before["queries"] for before, after in steps]
    return {"step_seconds": median(seconds), "queries_a_second": median(np.divide(queries, seconds))}


def random_prompts(texts: list[str], count: int, length: int) -> list[str]:
    words = sorted({word for text in texts for word in text.split() if word.isalpha()})
    draw = random.Random(0)
    return [" ".join(draw.sample(words, length)) for _ in range(count)]


def scoring(case: Case) -> Figures:
    """The task is a task LM. The peers score as many prompts on the same rows, and neither sample nor update."""
    import plain

    task, count = SCORED[case.task]
    root = case.data / "classification"
    exact = ["task_lm.precision=fp32", "search.estimate=false", "search.examples=all", "device=cpu"]
    given = [f"task={task}", f"data.root={root}", f"task_lm={case.task}", f"search.prompts={count}", *exact]
    run = first_steps(case, *given, NO_PROPOSAL)
    settings = run.read("run.json")["settings"]
    texts, _ = columns(root / FOLDERS[task] / "16-100" / "train.tsv")
    prompts = random_prompts(texts, count, settings["prompt"]["length"])
    theirs = plain.scoring_rates(settings["task_lm"]["name"], prompts, texts, len(settings["task"]["labels"]))
    ours = pace(run)["queries_a_second"]
    return {"queries_a_second": ours} | {f"times_{name}": ours / rate for name, rate in theirs.items()}


def style(case: Case) -> Figures:
    import plain

    folder = case.data / "style" / "yelp"
    run = first_steps(case, "task=yelp_to_positive", f"data.dir={folder}", "device=cpu", NO_PROPOSAL)
    settings = run.read("run.json")["settings"]
    texts = (folder / "negative.dev.txt").read_text(encoding="utf-8").splitlines()
    prompts = random_prompts(texts, settings["search"]["prompts"], settings["prompt"]["length"])
    pairs = list(zip(prompts, random.Random(0).sample(texts, len(prompts)), strict=True))
    found = pace(run)
    return found | {"times_plain": found["queries_a_second"] / plain.style_rate(settings, pairs)}


def workers(case: Case) -> Figures:
    given = ["task=sst2", f"data.root={case.data / 'classification'}", "search.prompts=16", "search.examples=8"]
    given += ["search.estimate=false", "device=cpu", "workers=ray", "workers.threads=1", NO_PROPOSAL]
    one, two = (pace(first_steps(case, *given, f"workers.count={count}", steps=12)) for count in (1, 2))
    return two | {"times_one_worker": two["queries_a_second"] / one["queries_a_second"]}


def lora(case: Case) -> Figures:
    """The task names the adaptor. A small task LM reads two rows, so that the policy takes most of a step."""
    given = ["task=sample", "task_lm=flan-t5-small", "prompt.style=instruction", "search.examples=2"]
    run = first_steps(case, *given, *ADAPTORS[case.task], steps=2)
    return pace(run) | {"peak_gb": run.cost["peak_gb"]}


def estimates(case: Case) -> Figures:
    """No command gives both the estimated and the exact rewards of a step, so this method uses private modules."""
    from promptopt.config.compose import compose
    from promptopt.config.overrides import from_arguments
    from promptopt.search.sampling import generator
    from promptopt.workflows.splits import read_splits
    from promptopt.workflows.starting import new_task

    given = [f"data.train={case.labelled}", "experiment=taught", "task_lm.precision=fp32", "cache.enabled=false"]
    settings = compose(from_arguments([*given, *TAUGHT, *case.settings]))
    # By precision and by whether the scores are estimated, an entry for each step.
    rates: dict[tuple[str, bool], list[float]] = defaultdict(list)
    rewards: dict[tuple[str, bool], list[Any]] = defaultdict(list)
    with closing(new_task(settings, read_splits(settings).splits)) as task:
        task.set_up(None)
        policy = task.shortlist.policy(task.propose())
        ways = [("fp32", False), *((precision, True) for precision in ["fp32", *task.lm.can.rough_precisions[:1]])]
        for step in range(STEPS):
            prompts, _ = policy.sample(settings.search.prompts, generator(case.seed, step))
            rows = task.minibatches[step]
            pairs = list(product(map(task.prompt, prompts), rows))
            for way in ways:
                started = time.process_time()
                replies = replace(task.objective.question, precision=way[0], estimate=way[1])(pairs)
                rates[way].append(len(pairs) / (time.process_time() - started))
                rewards[way].append([task.objective.reward(each, rows) for each in np.split(replies, len(prompts))])
    exact, *estimated = ways
    found = {"exact_a_second": stats.hmean(rates[exact][1:])}
    for way in estimated:
        correlations = [stats.spearmanr(*pair).statistic for pair in zip(rewards[exact], rewards[way], strict=True)]
        found |= {f"{way[0]}_a_second": stats.hmean(rates[way][1:]), f"{way[0]}_correlation": fmean(correlations)}
    return found


METHODS = {
    "estimates": Method("Estimated against exact scores: their speed and rank correlation", estimates, TASKS),
    "scoring": Method("A step against transformers and ONNX Runtime, with the `bench` extra", scoring, list(SCORED)),
    "style": Method("A step of style transfer against a loop over `generate`", style, ["yelp"]),
    "workers": Method("A step on two Ray workers against one, with the `ray` extra", workers, ["sst2"]),
    "lora": Method("A step of the instruction policy with each adaptor, with the `lora` extra", lora, list(ADAPTORS)),
}
