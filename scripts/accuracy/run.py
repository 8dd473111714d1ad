"""Make the runs on the paper's data that are still missing, and print their tables.

    python scripts/accuracy/run.py DATA_ROOT [--only REGEX]

A full pass takes hours. Each run's figures are saved as it ends, so it can be stopped at any time. A run is made
again when its settings change; after a change to the search's code, delete runs.jsonl.
"""

import argparse
import platform
import re
import tempfile
from pathlib import Path

import figures
import page
import torch
from plan import RUNS, Row

from promptopt.cli.eval import evaluate_prompts, evaluate_run
from promptopt.config.compose import compose
from promptopt.config.overrides import from_arguments
from promptopt.pretrained import pick_device
from promptopt.runs.formatting import counted
from promptopt.runs.records import Metrics, Result
from promptopt.workflows.splits import read_splits
from promptopt.workflows.starting import start


def hardware() -> str:
    if pick_device("auto").type == "cuda":
        return torch.cuda.get_device_name()
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return f"{counted(torch.get_num_threads(), 'thread')} of {model[1] if model else platform.processor()}"


def measure(row: Row, overrides: list[str], root: str) -> figures.Figures:
    with tempfile.TemporaryDirectory() as folder:
        own = [f"data.root={root}", f"run.dir={folder}", "cache.enabled=false", f"data.max_test={row.test_rows or 8}"]
        settings = compose(from_arguments([*overrides, *own]))
        run = start(settings, read_splits(settings))
        result = run.result()
        scored = on_a_sample(result) if row.test_rows else on_the_whole_split(run.path, row, root)
    return figures.Figures(
        overrides,
        figures.fingerprint(overrides),
        result.template.replace("{prompt}", result.prompt) if result.template else result.prompt,
        result.queries,
        round(result.seconds, 1),
        result.stop_reason,
        *(round(each.scores["accuracy"], 4) for each in scored),
        hardware(),
    )


def on_a_sample(result: Result) -> list[Metrics]:
    """The learned, empty and manual prompts' scores in the run's own final evaluation."""
    return [each["test"] for each in (result.metrics, result.baselines["empty"], result.baselines["manual"]) if each]


def on_the_whole_split(run: Path, row: Row, root: str) -> list[Metrics]:
    """The same through `eval`, which caches the baselines for the other runs."""
    learned = evaluate_run(run, {"cache.enabled": "true"}, None, 1)
    baselines = evaluate_prompts({"task": row.task, "task_lm": row.model, "data.root": root}, None)
    return [each.evaluation.metrics for each in (*learned, *baselines)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", metavar="DATA_ROOT", help="a folder in the paper's layout, such as sst-2/16-100")
    parser.add_argument("--only", default="", metavar="REGEX", help="make only the runs whose overrides match")
    arguments = parser.parse_args()
    done = figures.current()
    for key, row in RUNS.items():
        if key not in done and re.search(arguments.only, " ".join(key)):
            run = measure(row, list(key), arguments.root)
            figures.add(run)
            print(" ".join(key), f"{run.test:.1%}", repr(run.prompt), flush=True)
    print(page.tables(figures.current()))


if __name__ == "__main__":
    main()
