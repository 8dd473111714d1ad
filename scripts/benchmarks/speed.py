"""Time the search's scoring and the predictions against plain transformers, with the methods taking turns.

    python scripts/benchmarks/speed.py SUITE RUN [--models distilroberta modernbert roberta-large] [--repeats 3]

SUITE holds sst-2/, and RUN is a default run on it. Use a quiet machine.
"""

import argparse
import csv
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from scipy import stats

import promptopt
from promptopt.config.compose import compose
from promptopt.data.examples import Example, Splits
from promptopt.prompts.prompt import Prompt
from promptopt.tasks.classification.fitted.features import States
from promptopt.tasks.classification.fitted.problem import HeldOutReward
from promptopt.tasks.classification.plan import plan_classification

# A step of the default search. The precisions are compared on more prompts.
PROMPTS, ROWS, RANKED_PROMPTS, PREDICTED_ROWS = 6, 24, 24, 200


def medians(works: dict[str, Callable[[], Any]], repeats: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in works}
    for name, work in list(works.items()) * repeats:
        started = time.perf_counter()
        work()
        times[name].append(time.perf_counter() - started)
    return {name: statistics.median(each) for name, each in times.items()}


@torch.no_grad()
def scoring(name: str, rows: list[Example], repeats: int) -> str:
    labels = sorted({row.label for row in rows})
    plan = plan_classification(
        compose({"task": "classify", "task_lm": name, "cache.enabled": "false", "task.embedder": "null"}), labels
    )
    with plan.models() as (lm, make_fitter):
        words, draw, tokenizer = lm.whole_words()[:1000], random.Random(0), plan.lm.model.source.tokenizer
        prompts = [Prompt("".join(draw.sample(words, 3)).strip(), plan.template) for _ in range(RANKED_PROMPTS)]
        reward = HeldOutReward(make_fitter(Splits([], [], [], labels), False).label_states, labels)
        model = plan.lm.model.source.load(transformers.AutoModelForMaskedLM, lm.model.device)

        def plain() -> None:
            """One padded pass for each prompt, with logits for the whole vocabulary, as in the paper's code."""
            for prompt in prompts[:PROMPTS]:
                texts = [f"{row.fields['text']} {prompt.text} {tokenizer.mask_token} ." for row in rows]
                model(**tokenizer(texts, padding=True, return_tensors="pt").to(lm.model.device))

        def ours(precision: Any, count: int = PROMPTS) -> list[float]:
            states = States(lm, precision)([(prompt, row) for prompt in prompts[:count] for row in rows])
            return [reward(each, rows) for each in np.split(states, count)]

        rewards = {each: ours(each, RANKED_PROMPTS) for each in ("fp32", *plan.lm.can.lower_precisions)}
        found = medians({"plain": plain} | {each: partial(ours, each) for each in rewards}, repeats)
    cells = [
        f"{each} {found['plain'] / found[each]:.1f}x (Spearman {stats.spearmanr(rewards['fp32'], own).statistic:.3f})"
        for each, own in rewards.items()
    ]
    return f"{name}: plain {found['plain']:.1f} s, {', '.join(cells)}"


def predicting(run: Path, texts: list[str], repeats: int) -> str:
    ours = promptopt.load(run, eager=True)
    export = ours._export
    pipeline = transformers.pipeline("fill-mask", export.task_lm)
    filled = [
        export.template.replace("{mask}", pipeline.tokenizer.mask_token).replace("{text}", text) for text in texts
    ]
    works = {"pipeline": lambda: pipeline(filled), "pipeline in batches of 32": lambda: pipeline(filled, batch_size=32)}
    found = medians(works | {"promptopt": lambda: (ours.predict(["."]), ours.predict(texts))}, repeats)
    rates = ", ".join(f"{name} {len(texts) / seconds:.1f}" for name, seconds in found.items())
    return f"Predictions a second, {'with' if export.head.embedder else 'without'} an embedder: {rates}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", type=Path)
    parser.add_argument("runs", type=Path, nargs="*", metavar="RUN")
    parser.add_argument("--models", nargs="*", default=["distilroberta", "modernbert", "roberta-large"])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with (arguments.suite / "sst-2" / "pool.csv").open(encoding="utf-8", newline="") as file:
        rows = [Example({"text": row["text"]}, row["label"]) for row in csv.DictReader(file)]
    flags = ("avx2", "avx512_f", "avx512_vnni", "avx_vnni", "avx512_bf16", "amx_bf16")
    print(f"{torch.get_num_threads()} threads, with {', '.join(filter(torch.cpu.get_capabilities().get, flags))}")
    for name in arguments.models:
        print(scoring(name, rows[:ROWS], arguments.repeats), flush=True)
    for run in arguments.runs:
        print(predicting(run, [row.fields["text"] for row in rows[:PREDICTED_ROWS]], arguments.repeats), flush=True)


if __name__ == "__main__":
    main()
