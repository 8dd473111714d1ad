"""What a head's early exits cost and save on its run's test rows: python scripts/benchmarks/exits.py RUN...

The speed-up is computed, from the fraction of the rows that each reader sees and its CPU seconds on a few of them.
"""

import random
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.special import softmax

from promptopt.runs.folder import RunFolder
from promptopt.tasks.classifiers import measure
from promptopt.tasks.rewards import truth_of
from promptopt.workflows.inference import SavedPredictor
from promptopt.workflows.splits import stored_splits

TIMED_ROWS = 16


def seconds_a_row(head, reader, rows):
    """The first row loads the model, and is not timed."""
    first, *timed = random.Random(0).sample(list(rows), TIMED_ROWS + 1)
    head.windows.features(reader, [first])
    started = time.process_time()
    head.windows.features(reader, timed)
    seconds = time.process_time() - started
    reader.model.close()
    return seconds / TIMED_ROWS


def fractions_seen(head, rows):
    features = [head.windows.features(reader, rows) for reader in head.readers]
    seen = np.ones((len(features), len(rows)), bool)
    for each in head.exits:
        count = len(each.weights)
        scores = np.hstack(features[:count]) @ np.hstack(each.weights).T + each.bias
        seen[count:] &= softmax(scores, 1).max(1) < each.threshold
    return seen.mean(1)


def show(folder):
    export = folder.export()
    rows = stored_splits(folder).test
    truth = truth_of(rows, export.labels)
    cached = SavedPredictor(folder.path, export, "cpu", None, folder.manifest().settings.cache)
    head = cached.predictor.head
    print(f"{folder.path}, {len(rows)} rows")
    for name, each in {"every reader": replace(head, exits=()), "with exits": head}.items():
        found = softmax(each.scores(rows), 1)
        scores = measure(found.argmax(1), truth).scores | {"mean confidence": found.max(1).mean()}
        print(f"  {name}:", ", ".join(f"{key} {100 * value:.1f}" for key, value in scores.items()))
    seen = fractions_seen(head, rows)
    head.close()
    uncached = SavedPredictor(folder.path, export, "cpu", None)
    head = uncached.predictor.head
    seconds = np.array([seconds_a_row(head, reader, rows) for reader in head.readers])
    for reader, fraction, own in zip(head.readers, seen, seconds, strict=True):
        print(f"  {reader.model.name} sees {fraction:.0%} of the rows, at {own:.3f} s each")
    print(f"  speed-up: {seconds.sum() / (seen @ seconds):.2f}", flush=True)


if __name__ == "__main__":
    for path in sys.argv[1:]:
        show(RunFolder(Path(path)))
