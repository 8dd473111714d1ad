"""What a method is, and what it gets: the rows of one task, and a way to run promptopt on them."""

import csv
import json
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).absolute().parents[2]
SUITE = ("sst-2", "sst-5", "subj", "trec", "agnews", "emotion", "banking77", "fomc", "issue-titles")
# The data has three draws of its labelled rows. Seeds 0, 1 and 2 take one each.
DRAWS = (100, 13, 21)

# What one measurement found. Its numbers go into the table, with scores in per cent.
Figures = dict[str, Any]
# The figures of each method, task and seed.
Results = dict[tuple[str, str, int], Figures]


@dataclass(frozen=True)
class Method:
    """A way to measure something. By default it runs on all of `tasks`, with this many `seeds`.

    Its `score` is compared in pairs with each entry of `against`, which is `METHOD` or `METHOD.FIGURE`. An entry
    that starts with `FIGURE:` is compared with that figure instead.
    """

    about: str
    measure: Callable[["Case"], Figures]
    tasks: Sequence[str] = SUITE
    seeds: int = 1
    against: Sequence[str] = ()
    score: str = "accuracy"


@dataclass(frozen=True)
class Finished:
    """What a command printed, and its `cpu_seconds` and `peak_gb`."""

    output: str
    cost: Figures


@dataclass(frozen=True)
class Run:
    """A run's folder, as docs/reference/formats.md describes it. Only a cold run has a `cost`."""

    path: Path
    cost: Figures

    def read(self, name: str) -> Any:
        text = (self.path / name).read_text(encoding="utf-8")
        return json_lines(text) if name.endswith(".jsonl") else json.loads(text)

    def test_score(self, baseline: str | None = None, score: str = "accuracy") -> float:
        """The test score of the result or of one of its baselines, in per cent."""
        result = self.read("result.json")
        scores = result["baselines"][baseline] if baseline else result["metrics"]
        return scores["test"][score] * (1 if score == "token_f1" else 100)

    def search(self) -> Figures:
        result = self.read("result.json")
        return {key: result[key] for key in ("prompt", "steps", "queries")}


@dataclass(frozen=True)
class Case:
    """One method on one task with one seed. `scratch` is an empty folder of its own."""

    method: str
    task: str
    seed: int
    data: Path
    runs: Path
    scratch: Path
    recorded: Results
    # Settings that every run gets after its own.
    settings: Sequence[str] = ()
    tune: bool = False
    release: Path | None = None

    @property
    def draw(self) -> int:
        return DRAWS[self.seed % len(DRAWS)]

    @property
    def labelled(self) -> Path:
        return self.data / "suite" / self.task / f"labelled-{self.draw}.csv"

    @property
    def pool(self) -> list[list[str]]:
        """The pool's texts with their labels, which are for tuning and never reach a run."""
        return read_rows(self.labelled.with_name("pool.csv"))

    @property
    def unlabelled(self) -> Path:
        rows = self.pool[::2] if self.tune else self.pool
        return self.write("unlabelled.csv", ([text] for text, _ in rows), ["text"])

    @property
    def test(self) -> Path:
        return self.write("tune.csv", self.pool[1::2]) if self.tune else self.labelled.with_name("test.csv")

    @property
    def suite(self) -> list[str]:
        """The settings that give a run this case's rows and seed."""
        files = [f"data.train={self.labelled}", f"data.test={self.test}", f"data.unlabelled={self.unlabelled}"]
        return [*files, f"seed={self.seed}"]

    def write(self, name: str, rows: Iterable[Sequence[str]], header: Sequence[str] = ("text", "label")) -> Path:
        with (self.scratch / name).open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([header, *rows])
        return self.scratch / name

    def result_of(self, method: str) -> Figures:
        """What another method recorded for this task and seed."""
        if (method, self.task, self.seed) not in self.recorded:
            raise SystemExit(f"{self.method} needs the result of {method} on {self.task}. Run that first.")
        return self.recorded[method, self.task, self.seed]

    def train(self, *settings: str, name: str | None = None) -> Run:
        """Make the run RUNS/TASK-NAME, or take up the one that is there. Seeds other than 0 are added to its name."""
        run = Run(self.runs / f"{self.task}-{name or self.method}{f'-{self.seed}' if self.seed else ''}", {})
        if not (run.path / "run.json").exists():
            # In a large cache, what the models computed for one run serves all the others.
            self.promptopt("train", "cache.max_mb=4000", *settings, *self.settings, f"run.dir={run.path}")
        elif not (run.path / "result.json").exists() or run.read("prompt.json").get("unfinished"):
            self.promptopt("resume", run.path)
        return run

    def train_cold(self, *settings: str, until: Callable[[Path], bool] | None = None, release: bool = False) -> Run:
        """Make a new run with an empty cache, and measure it. It is stopped once `until` holds for its folder."""
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        run = folder / "run"
        command = ["train", *settings, *self.settings, f"run.dir={run}", f"cache.dir={folder / 'cache'}"]
        return Run(run, self.promptopt(*command, until=until and (lambda: until(run)), release=release).cost)

    def promptopt(self, *arguments: object, until: Callable[[], bool] | None = None, release: bool = False) -> Finished:
        """Run a command of this checkout or, with `release`, of the checkout that `--release` names."""
        if release and not self.release:
            raise SystemExit(f"{self.method} needs --release, with a checkout of 0b08945.")
        environment = {"PYTHONPATH": str(self.release if release else ROOT)}
        return python(["-m", "promptopt", *arguments], self.scratch, environment, until)


def python(
    arguments: Sequence[object], folder: Path, environment: Mapping[str, str], until: Callable[[], bool] | None = None
) -> Finished:
    """Run Python in a process of its own. Its memory is sampled, since the system's peak would include ours."""
    command = [sys.executable, *map(str, arguments)]
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    peak = 0
    stopped = False
    with tempfile.TemporaryFile("w+", encoding="utf-8") as output:
        with psutil.Popen(command, cwd=folder, env={**os.environ, **environment}, stdout=output) as process:
            while not stopped and process.poll() is None:
                peak = max(peak, process.memory_info().rss)
                time.sleep(0.05)
                if stopped := bool(until and until()):
                    process.terminate()
        if process.returncode and not stopped:
            raise SystemExit(f"This failed: {' '.join(command)}")
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        output.seek(0)
        return Finished(output.read(), {"cpu_seconds": seconds, "peak_gb": peak / 2**30})


def read_rows(path: Path) -> list[list[str]]:
    """The rows of a CSV or TSV file, without its header."""
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file, delimiter="\t" if path.suffix == ".tsv" else ","))[1:]


def columns(path: Path) -> tuple[list[str], list[str]]:
    """The texts and the labels of a file."""
    rows = read_rows(path)
    return [text for text, _ in rows], [label for _, label in rows]


def json_lines(text: str) -> list[Any]:
    return [json.loads(line) for line in text.split("\n") if line]
