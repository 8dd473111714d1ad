"""Measure promptopt and its peers, and print a table of the results.

    python scripts/bench/run.py DATA head embeddings --tasks trec emotion --seeds 0

DATA holds suite/, classification/, multi-label/ and style/. Each result is added to results.jsonl as it ends, with
its commit and hardware. A result that is there is not measured again without --again.
"""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import chat
import classifiers
import gpu
import instructions
import paper
import peers
import prompts
import served
import speed
import steps
import waiting
from case import ROOT, Case, Results, json_lines
from table import table

FAMILIES = (chat, served, classifiers, peers, prompts, paper, instructions, waiting, speed, steps, gpu)
METHODS = {name: method for family in FAMILIES for name, method in family.METHODS.items()}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    def path(text: str) -> Path:
        return Path(text).absolute()

    listing = "methods:\n" + "\n".join(f"  {name:26}{method.about}" for name, method in METHODS.items())
    parser = argparse.ArgumentParser(description=__doc__, epilog=listing, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("data", type=path, metavar="DATA")
    add("methods", nargs="+", choices=METHODS, metavar="METHOD")
    add("--tasks", nargs="+", metavar="TASK", help="only these of each method's tasks")
    add("--seeds", nargs="+", type=int, metavar="N", help="0, 1 and 2 each have their own draw of the labelled rows")
    add("--runs", type=path, metavar="DIR", help="keep the runs here, and take up those that are here already")
    add("--show", action="store_true", help="print the recorded results, and measure nothing")
    add("--again", action="store_true", help="measure again what has a result")
    add("--set", nargs="+", default=[], metavar="KEY=VALUE", help="try these settings, and record nothing")
    add("--tune", action="store_true", help="score on half of the suite's pool instead of test, and record nothing")
    add("--release", type=path, metavar="DIR", help="a checkout of 0b08945, for the methods that compare with it")
    add("--commit", help="the commit to record, if the runs in --runs were made with another")
    add("--results", type=path, default=Path(__file__).with_name("results.jsonl"), metavar="FILE")
    arguments = parser.parse_args(argv)
    if arguments.runs and (arguments.set or arguments.tune):
        parser.error("--set and --tune make runs that must not be taken up later, so leave out --runs")
    known = {task: None for name in arguments.methods for task in METHODS[name].tasks}
    if not set(arguments.tasks or ()) <= set(known):
        parser.error(f"the tasks of these methods are {', '.join(known)}")
    return arguments


def read_results(file: Path) -> Results:
    """A later line replaces an earlier one for the same method, task and seed."""
    lines = json_lines(file.read_text(encoding="utf-8")) if file.exists() else []
    return {(line.pop("method"), line.pop("task"), line.pop("seed")): line for line in lines}


def commit() -> str:
    command = ["git", "rev-parse", "--short", "HEAD"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip() or "unknown"


def hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return f"{model[1] if model else platform.processor()}, threads: {os.getenv('OMP_NUM_THREADS', os.cpu_count())}"


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse(argv)
    recorded = read_results(arguments.results)
    is_trial = bool(arguments.set or arguments.tune)
    results = {} if is_trial else recorded
    wanted = [
        (name, task, seed)
        for name in arguments.methods
        for seed in arguments.seeds or range(METHODS[name].seeds)
        for task in METHODS[name].tasks
        if task in (arguments.tasks or [task])
    ]
    missing = [key for key in wanted if not arguments.show and (arguments.again or key not in results)]
    origin = {"commit": arguments.commit or commit(), "hardware": hardware()}
    with tempfile.TemporaryDirectory() as folder:
        runs = arguments.runs or Path(folder, "runs")
        for key in missing:
            name, task, seed = key
            scratch = Path(tempfile.mkdtemp(dir=folder))
            case = Case(*key, arguments.data, runs, scratch, recorded, arguments.set, arguments.tune, arguments.release)
            results[key] = METHODS[name].measure(case) | origin
            line = json.dumps({"method": name, "task": task, "seed": seed} | results[key])
            print(line, file=sys.stderr)
            if not is_trial:
                with arguments.results.open("a", encoding="utf-8") as file:
                    print(line, file=file)
    print(table([key for key in wanted if key in results], results, METHODS))


if __name__ == "__main__":
    main()
