"""The speed of predictions, against the release and against peers. All times are CPU seconds."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil
from case import ROOT, Case, Figures, Method, Run, columns, python, read_rows
from classifiers import NO_SEARCH, fast_run, head_run

TIMED_ROWS = 240
# The release is slow, so it is timed on one in this many of those rows, taken evenly from the shortest to the longest.
THINNED = 4
FIRST_ROWS = 2
# A student labels the first number of rows, from which its time for the second is extrapolated.
MEASURED_ROWS = 4000
LARGE_ROWS = 100_000
# The sets that fill up a large file. Yahoo's questions are unlike TREC's, so that file is mostly off topic.
MORE_TEXTS = {"trec": "yahoo", "agnews": "agnews"}
# It prints the seconds that a loaded `model` takes for the texts.
TIMING = """
import json, pathlib, time
{load}
texts = json.loads(pathlib.Path("texts.json").read_text())
model(["Warm up."])
started = time.process_time()
model(texts)
print(time.process_time() - started)
"""


def release_run(case: Case) -> Run:
    run = Run(case.runs / f"{case.task}-release{f'-{case.seed}' if case.seed else ''}", {})
    if not (run.path / "result.json").exists():
        case.promptopt("train", *case.suite, NO_SEARCH, f"run.dir={run.path}", release=True)
    return run


def rate(case: Case, load: str, texts: list[str], checkout: Path | None = ROOT) -> float:
    (case.scratch / "texts.json").write_text(json.dumps(texts))
    finished = python(["-c", TIMING.format(load=load)], case.scratch, {"PYTHONPATH": str(checkout)})
    return len(texts) / float(finished.output)


def loading(run: Run) -> str:
    return f"import promptopt; model = promptopt.load({str(run.path)!r}, eager=True).predict"


def release_rate(case: Case, texts: list[str]) -> float:
    return rate(case, loading(release_run(case)), sorted(texts, key=len)[THINNED // 2 :: THINNED], case.release)


def predictions(case: Case) -> Figures:
    texts = columns(case.test)[0][:TIMED_ROWS]
    found = {"rows_a_second": rate(case, loading(head_run(case)), texts)}
    found["release_rows_a_second"] = release_rate(case, texts)
    found["times_release"] = found["rows_a_second"] / found["release_rows_a_second"]
    for score in ("accuracy", "macro_f1"):
        found[score] = head_run(case).test_score(score=score)
        found[f"release_{score}"] = release_run(case).test_score(score=score)
    return found


def printed(run: Run, file: Path, checkout: Path | None, *more: str) -> Iterator[tuple[Any, float, float]]:
    """Yield each row that `predict` prints, with the seconds and the gigabytes that it has by then."""
    command = [sys.executable, "-m", "promptopt", "predict", str(run.path), str(file), "--format", "jsonl", *more]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    with psutil.Popen(command, cwd=file.parent, env=environment, stdout=subprocess.PIPE) as process:
        try:
            for line in process.stdout:
                yield json.loads(line), sum(process.cpu_times()[:2]), process.memory_info().rss / 2**30
        finally:
            process.kill()


def large_file(case: Case) -> Figures:
    """The suite has no large file, so the task's test rows are followed by texts from the paper's data."""
    from promptopt.workflows.student import TAUGHT_FRACTION, TAUGHT_ROWS

    tested = read_rows(case.test)
    more = dict.fromkeys(columns(case.data / "classification" / MORE_TEXTS[case.task] / "16-100/test.tsv")[0])
    rows = [*tested, *([text, ""] for text in more)][:MEASURED_ROWS]
    answers, seconds, sizes = zip(
        *printed(head_run(case), case.write("large.csv", rows), ROOT, "--student"), strict=True
    )
    found = {"accuracy": 100 * fmean(each["prediction"] == each["label"] for each in answers[: len(tested)])}
    found["release_accuracy"] = release_run(case).test_score()
    found["release_rows_a_second"] = release_rate(case, [text for text, _ in rows[:: len(rows) // TIMED_ROWS]])
    found |= {"teaching_seconds": seconds[0], "labelling_seconds": seconds[-1] - seconds[0]}
    found |= {"gb_at_a_fifth": sizes[len(sizes) // 5], "most_gb": max(sizes)}
    teaching = seconds[0] * TAUGHT_ROWS / min(TAUGHT_ROWS, TAUGHT_FRACTION * len(rows))
    extrapolated = teaching + found["labelling_seconds"] * LARGE_ROWS / len(rows)
    found["times_release"] = len(rows) / seconds[-1] / found["release_rows_a_second"]
    return found | {"extrapolated_times_release": LARGE_ROWS / extrapolated / found["release_rows_a_second"]}


def seconds_to_first_row(run: Run, file: Path, checkout: Path | None) -> float:
    with closing(printed(run, file, checkout)) as rows:
        return next(rows)[1]


def first_prediction(case: Case) -> Figures:
    """Each of a few rows is a file of its own, since a row's exit decides which models load. Then comes a long file."""
    texts = columns(case.test)[0][:TIMED_ROWS]
    files = [case.write(f"{index}.csv", [[texts[index]]], ["text"]) for index in range(FIRST_ROWS)]
    long = case.write("long.csv", ([text] for text in texts), ["text"])
    found = {}
    for prefix, run, checkout in (("", head_run(case), ROOT), ("release_", release_run(case), case.release)):
        found[f"{prefix}one_row"] = fmean(seconds_to_first_row(run, file, checkout) for file in files)
    return found | {"long_file": seconds_to_first_row(head_run(case), long, ROOT)}


def fast_predictions(case: Case) -> Figures:
    run = fast_run(case)
    name = run.read("prompt.json")["head"]["readers"][0]["name"]
    texts = columns(case.test)[0][:TIMED_ROWS]
    ours = rate(case, loading(run), texts)
    theirs = rate(case, f"import sentence_transformers as st; model = st.SentenceTransformer({name!r}).encode", texts)
    return {"rows_a_second": ours, "library_rows_a_second": theirs, "times_library": ours / theirs}


def readers(case: Case) -> Figures:
    """The task is the reader."""
    import runtimes

    texts = columns(case.data / "suite" / "emotion" / "pool.csv")[0][: runtimes.TIMED_ROWS]
    found = {}
    exact = None
    for name, read in runtimes.ways_to_run(case.task, case.scratch):
        read(["Warm up."])
        started = time.process_time()
        features = read(texts)
        found[f"{name}_rows_a_second"] = len(texts) / (time.process_time() - started)
        exact = features if exact is None else exact
        found[f"{name}_error"] = runtimes.error(features, exact)
    return found


METHODS = {
    "predictions": Method(
        "The default classifier against the release's", predictions, against=["predictions.release_accuracy"]
    ),
    "large_file": Method("`predict --student` against the release", large_file, list(MORE_TEXTS)),
    "first_prediction": Method("The time to the first row of `predict`", first_prediction, ["emotion"]),
    "fast_predictions": Method("`task.effort=fast` against sentence-transformers", fast_predictions, ["emotion"]),
    "readers": Method(
        "Each reader against other runtimes, with the `bench` extra", readers, ["mpnet", "t5", "deberta"]
    ),
}
