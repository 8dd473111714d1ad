"""Make the runs of docs/accuracy.md that are still missing, and write the page again.

    python scripts/accuracy/run.py DATA_ROOT [--only REGEX]

A full pass takes hours. Each run's figures are saved as it ends, so it can be stopped at any time. A run is made
again when its settings change; after a change to the search's code, delete runs.jsonl. It needs the `bench` extra.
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

from promptopt.app import training
from promptopt.app.config import compose
from promptopt.app.evaluating import evaluate_prompts, evaluate_run
from promptopt.app.overrides import from_arguments
from promptopt.app.splits import read_splits
from promptopt.pretrained import pick_device
from promptopt.runs.formatting import counted


def hardware() -> str:
    if pick_device("auto").type == "cuda":
        return torch.cuda.get_device_name()
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return f"{counted(torch.get_num_threads(), 'thread')} of {model[1] if model else platform.processor()}"


def measure(row: Row, overrides: list[str], root: str) -> figures.Figures:
    with tempfile.TemporaryDirectory() as folder:
        # The run's own evaluation is cut short, since `eval` takes the whole test split and caches the baselines.
        own = [f"data.root={root}", f"run.dir={folder}", "cache.enabled=false", "data.max_test=8"]
        settings = compose(from_arguments([*overrides, *own]))
        run = training.start(settings, read_splits(settings))
        result = run.result()
        (learned,) = evaluate_run(run.path, {"cache.enabled": "true"}, None, 1)
    empty, manual = evaluate_prompts({"task": row.task, "task_lm": row.model, "data.root": root}, None)
    return figures.Figures(
        overrides,
        figures.fingerprint(overrides),
        result.template.replace("{prompt}", result.prompt) if result.template else result.prompt,
        result.queries,
        round(result.seconds, 1),
        result.stop_reason,
        *(round(each.metrics.scores["accuracy"], 4) for each in (learned, empty, manual)),
        hardware(),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", metavar="DATA_ROOT", help="a folder in the paper's layout, such as sst-2/16-100")
    parser.add_argument("--only", default="", metavar="REGEX", help="make only the runs whose overrides match")
    arguments = parser.parse_args()
    runs = figures.current()
    for key, row in RUNS.items():
        if key not in runs and re.search(arguments.only, " ".join(key)):
            runs[key] = measure(row, list(key), arguments.root)
            figures.save(runs)
            print(" ".join(key), f"{runs[key].test:.1%}", repr(runs[key].prompt), flush=True)
    page.write(runs)


if __name__ == "__main__":
    main()
