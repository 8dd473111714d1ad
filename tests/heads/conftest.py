from pathlib import Path

import pytest

from promptopt.runs.folder import RunFolder
from tests.tiny import MARKED, write_csv


@pytest.fixture
def fitted(tiny):
    write_csv(Path("rows.csv"), MARKED[:60])
    write_csv(Path("test.csv"), MARKED[60:90])
    write_csv(Path("pool.csv"), [(text,) for text, _ in MARKED[60:160]], ["text"])
    models = [f"task_lm.name={tiny('roberta')}", f"policy_lm.name={tiny('gpt2')}", f"task.embedder={tiny('bert')}"]
    return ["data.train=rows.csv", *models, "policy_lm.hidden=8", "budget.queries=1500", "device=cpu"]


@pytest.fixture
def train(cli):
    """The finished command, its result and its export."""

    def run(*overrides, name="run"):
        finished = cli("train", *overrides, f"run.dir={name}")
        return finished, RunFolder(Path(name)).result(), RunFolder(Path(name)).export()

    return run
