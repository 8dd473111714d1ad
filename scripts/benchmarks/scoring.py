"""Time one step of scoring against other ways to do it, and against the machine's limit.

    python scripts/benchmarks/scoring.py DATA_ROOT [CASE ...] [--repeats 3]

DATA_ROOT holds sst-2/16-100 and agnews/16-100. It needs the `bench` extra, and a quiet machine.
"""

import argparse
import platform
import statistics
import time
import timeit
from collections import defaultdict
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import peers
import torch

from promptopt.config.compose import compose
from promptopt.onednn import Dense
from promptopt.prompts.prompt import Prompt
from promptopt.tasks import open_task
from promptopt.tasks.verbalizers import LabelScores
from promptopt.workflows.splits import read_splits

# The task LM, the task and the number of prompts.
CASES = {
    "distilroberta": ("sst2", 16),
    "distilgpt2": ("sst2", 16),
    "roberta-large": ("sst2", 4),
    "smollm2": ("agnews", 4),
}
PROMPT_TOKENS = 5


def seconds(work: Callable[[], Any]) -> tuple[float, Any]:
    time.sleep(0.3)  # lets the last library's threads stop spinning
    started = time.perf_counter()
    output = work()
    return time.perf_counter() - started, output


def product_rates() -> dict[str, float]:
    """Operations a second on a large matrix product, for each library: the best of several tries."""
    x, weight, repeats = torch.randn(2048, 768), torch.randn(3072, 768), 10
    output, dense = torch.empty(2048, 3072), Dense(weight, None, None, platform.machine() == "x86_64")
    products = {
        "torch": lambda: torch.mm(x, weight.T, out=output),
        "oneDNN": lambda: dense(x),
        "NumPy": lambda: np.matmul(x.numpy(), weight.numpy().T, out=output.numpy()),
    }
    rates = {}
    for name, product in products.items():
        _, tries = seconds(lambda product=product: timeit.repeat(product, number=2, repeat=repeats))
        rates[name] = 2 * 2 * x.numel() * len(weight) / min(tries)
    return rates


def operations(step: Callable[[], Any]) -> int:
    """The operations in a step's matrix products, after all the work that the fast path saves."""
    counts = []
    multiply, attention = Dense.multiply, torch.nn.functional.scaled_dot_product_attention

    def counted_multiply(dense: Dense, x: torch.Tensor, *rest: Any) -> torch.Tensor:
        counts.append(2 * len(x) * dense.weight.numel())
        return multiply(dense, x, *rest)

    def counted_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, **named: Any) -> Any:
        counts.append(int(4 * query.numel() * key.shape[-2] * (1 if mask is None else (mask == 0).float().mean())))
        return attention(query, key, value, mask, **named)

    with (
        mock.patch.object(Dense, "multiply", counted_multiply),
        mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", counted_attention),
    ):
        step()
    return sum(counts)


@torch.no_grad()
def run_case(root: str, name: str, repeats: int) -> str:
    task_name, count = CASES[name]
    settings = compose(
        {"task": task_name, "task_lm": name, "data.root": root, "cache.enabled": "false", "device": "cpu"}
    )
    splits = read_splits(settings).splits
    task: Any = open_task(settings, splits)
    lm = task.lm
    question = LabelScores(lm, task.given)
    tokenizer, label_ids = lm.source.tokenizer, peers.label_ids(question)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    prompts = peers.random_prompts(lm, count, PROMPT_TOKENS)
    texts = peers.texts(task.template, tokenizer, prompts, splits)

    def ours() -> np.ndarray:
        return question([(Prompt(prompt, task.template), example) for prompt in prompts for example in splits.train])

    # A second copy, since promptopt changes how its own multiplies on some CPUs.
    model = lm.load_weights(lm.device)[0]
    tuned = peers.AnswerOnly(model, label_ids)
    others = {
        "plain": peers.plain(model, tokenizer, label_ids),
        "transformers": peers.length_sorted(tokenizer, tuned),
        "ONNX Runtime": peers.length_sorted(tokenizer, peers.onnx_forward(tuned)),
    }
    for score in others.values():
        score([texts[0][:4]])
    cold, _ = seconds(ours)
    needed = operations(ours)

    times, rates, logits = defaultdict(list), defaultdict(list), {}
    for _ in range(repeats):
        for label, work in (
            {k: lambda score=score: score(texts) for k, score in others.items()} | {"ours": ours}
        ).items():
            taken, logits[label] = seconds(work)
            times[label].append(taken)
        for library, rate in product_rates().items():
            rates[library].append(rate)
    median = {label: statistics.median(each) for label, each in times.items()}
    for label in others:
        np.testing.assert_allclose(logits[label], logits["plain"], atol=1e-2, rtol=0, err_msg=label)

    best = max(rates, key=lambda library: max(rates[library]))
    rate, own = max(rates[best]), median["ours"]
    cells = [
        f"{name}, {task_name}, {count} prompts",
        *(f"{taken:.2f}" for taken in median.values()),
        f"{median['plain'] / own:.1f}x",
        f"{min(median['transformers'], median['ONNX Runtime']) / own:.2f}x",
        f"{needed / rate / own:.0%} ({needed / 1e9:.0f} GFLOP at {rate / 1e9:.0f} a second, {best})",
        f"{np.abs(logits['ours'] - logits['plain']).max():.0e}",
        f"{cold - own:.1f}" if lm.kind == "causal" else "none",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", metavar="DATA_ROOT")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"from {', '.join(CASES)}; all by default")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    columns = ["Case", "Plain (s)", "Tuned transformers (s)", "ONNX Runtime (s)", "Ours (s)", "Against plain"]
    columns += ["Against the best peer", "Of the limit", "Largest logit error", "Filling the prefix cache (s)"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for name in arguments.cases or CASES:
        print(run_case(arguments.root, name, arguments.repeats), flush=True)


if __name__ == "__main__":
    main()
