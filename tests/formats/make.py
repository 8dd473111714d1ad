"""Store runs, an endpoint's journal and a score cache as this release writes them, for later releases to open.

    python -m tests.formats.make 2

Run it once for each new format version. Never change or remove a folder that it has made.
"""

import json
import os
import shutil
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

from promptopt.cli.main import main
from promptopt.models.cache import CachedLM, ScoreStore
from promptopt.models.endpoint.journal import Entry, Journal
from promptopt.models.interface import Segment
from tests.tiny import SHORT_ROWS, save_model, write_csv

SETTINGS = ["data.train=rows.csv", "task_lm.name=roberta", "policy_lm.name=gpt2", "policy_lm.hidden=4"]
SETTINGS += ["search.prompts=2", "search.words=3", "prompt.length=2", "budget.queries=300", "budget.steps=2"]
SETTINGS += ["task.words=[terrible,great]", "task.calibrate=true", "cache.enabled=false", "device=cpu"]
STYLE = ["task=style", "task.target=positive", "task.samples=2", "task.max_new_tokens=3", "prompt.mode=per_input"]
STYLE += ["task_lm.name=gpt2", "task.content_model=roberta", "task.perplexity_model=gpt2", "budget.queries=60"]


class Constant:
    kind, fill, generate, whole_words = "masked", None, None, None

    def __init__(self, value):
        self.value = value

    def score(self, inputs, words, precision):
        return np.full((len(inputs), len(words)), self.value, np.float32)


def cached_score(folder, otherwise):
    with closing(ScoreStore(folder, 2**20)) as store:
        question = (Segment("text", "Fine."), Segment("prompt", " So"), Segment("answer"))
        return CachedLM(Constant(otherwise), store, "model@1").score([question], [" great"], "fp32").item()


def make(target):
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_csv(Path("rows.csv"), SHORT_ROWS[:20])
        for family in ("roberta", "gpt2"):
            save_model(family, Path(family))
        assert main(["train", "-m", "learner=sql,ppo", *SETTINGS, "hydra.sweep.dir=sweep"]) == 0
        shared = [each for each in SETTINGS if not each.startswith("task.")]
        assert main(["train", *shared, *STYLE, "run.dir=style"]) == 0
        for path in [*Path("sweep").rglob("*.json"), *Path("style").glob("*.json")]:
            path.write_text(path.read_text().replace(json.dumps(str(Path.cwd()))[1:-1], "."))
        for name in ("sweep", "style"):
            shutil.copytree(name, target / name, ignore=shutil.ignore_patterns(".lock", "step-00000000.*"))
    Journal(target / "replies.jsonl").add("key", Entry([-1.0, -2.0], 9))
    cached_score(target / "cache", 0.25)
    for lock in target.rglob("*.lock"):
        lock.unlink()


if __name__ == "__main__":
    make(Path(__file__).parent.absolute() / f"v{sys.argv[1]}")
