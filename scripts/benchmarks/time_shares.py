"""Train once, and say how much of the search went to the task LM, and the peak memory.

    python scripts/benchmarks/time_shares.py task=sst2 data.dir=DIR [KEY=VALUE ...]

Use an empty score cache (cache.dir=NEW_FOLDER), so that its writes count and it answers nothing.
"""

import resource
import sys
import time
from typing import Any
from unittest import mock

from promptopt.cli.main import main
from promptopt.models.local.lm import LocalLM
from promptopt.search.training import Training

started = time.perf_counter()
in_task_lm: list[float] = []


def timed(method: Any) -> Any:
    def wrapper(*arguments: Any) -> Any:
        before = time.perf_counter()
        output = method(*arguments)
        in_task_lm.append(time.perf_counter() - before)
        return output

    return wrapper


def report_then_evaluate(training: Training, result: Any, finalists: Any, evaluate: Any = Training._evaluate) -> Any:
    print(
        f"{time.perf_counter() - started:.0f} s from the imports to the final evaluation. The search took "
        f"{result.seconds:.0f} s, and {1 - sum(in_task_lm) / result.seconds:.1%} of it was outside the task LM."
    )
    return evaluate(training, result, finalists)


if __name__ == "__main__":
    with (
        mock.patch.multiple(LocalLM, score=timed(LocalLM.score), fill=timed(LocalLM.fill)),
        mock.patch.object(Training, "_evaluate", report_then_evaluate),
    ):
        code = main(["train", *sys.argv[1:]])
    unit = 1 if sys.platform == "darwin" else 1024
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9:.2f} GB")
    sys.exit(code)
