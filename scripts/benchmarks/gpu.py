"""Time scoring on a GPU in each precision, against the plain way, on the bundled sample.

    python scripts/benchmarks/gpu.py MODEL [MODEL ...]

MODEL is the hub id or folder of a masked or causal model. Its weights may be random.
"""

import argparse
import statistics
import timeit
from dataclasses import replace
from functools import partial
from typing import Any

import peers
import torch

from promptopt.config.compose import compose
from promptopt.prompts.prompt import Prompt
from promptopt.tasks import open_task
from promptopt.tasks.verbalizers import LabelScores
from promptopt.workflows.splits import read_splits

PROMPTS, PROMPT_TOKENS, REPEATS = 16, 5, 7
PRECISIONS = ("fp32", "tf32", "bf16")


@torch.no_grad()
def run_case(name: str) -> str:
    settings = compose({"task_lm.name": name, "cache.enabled": "false", "device": "cuda"})
    splits = read_splits(settings).splits
    task: Any = open_task(settings, splits)
    lm = task.lm
    question = LabelScores(lm, task.given)
    tokenizer = lm.source.tokenizer
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    prompts = peers.random_prompts(lm, PROMPTS, PROMPT_TOKENS)
    pairs = [(Prompt(prompt, task.template), example) for prompt in prompts for example in splits.train]
    ways = [
        partial(
            peers.plain(lm.loaded.model, tokenizer, peers.label_ids(question)),
            peers.texts(task.template, tokenizer, prompts, splits),
        ),
        *(partial(replace(question, precision=precision), pairs) for precision in PRECISIONS),
        partial(replace(question, precision="bf16", estimate=True), pairs),
    ]
    # Each way ends by copying its scores to the host, so the clock waits for the GPU. The first call warms up.
    times = [statistics.median(timeit.repeat(way, number=1, repeat=REPEATS + 1)[1:]) for way in ways]
    return f"| {name} | {' | '.join(f'{1000 * each:.0f}' for each in times)} | {times[0] / min(times[1:]):.1f}x |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="MODEL")
    names = parser.parse_args().models
    columns = [torch.cuda.get_device_name(), "Plain, fp32 (ms)", *(f"{each} (ms)" for each in PRECISIONS)]
    columns += ["Estimated, bf16 (ms)", "At best"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for name in names:
        print(run_case(name), flush=True)


if __name__ == "__main__":
    main()
