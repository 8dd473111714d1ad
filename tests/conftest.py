import gc
import os
from dataclasses import dataclass
from functools import cache

import pytest
from hypothesis import settings

from promptopt.cli.main import main

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("quick")
# torch and transformers hold millions of objects, which every full collection would go through.
gc.set_threshold(100_000)
# With tiny models, compiling a kernel takes far longer than running it, so oneDNN keeps more of them.
os.environ.update(ONEDNN_PRIMITIVE_CACHE_CAPACITY="1024", LRU_CACHE_CAPACITY="1024")


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("PROMPTOPT_CACHE", str(tmp_path / "score-cache"))
    monkeypatch.chdir(tmp_path)
    # No test outlives a power cut, so none waits for the disk.
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random model of a family."""
    from tests.tiny import save_model

    return cache(lambda family, layers=2: save_model(family, tmp_path_factory.mktemp(family), layers))


@pytest.fixture(scope="session")
def quick(tiny, tmp_path_factory):
    """Overrides for a run that takes about a second."""
    from tests.tiny import SHORT_ROWS, write_csv

    data = write_csv(tmp_path_factory.mktemp("data") / "opinions.csv", SHORT_ROWS)
    return [
        f"data.train={data}",
        f"task_lm.name={tiny('roberta')}",
        f"policy_lm.name={tiny('gpt2')}",
        "task.words=[terrible,great]",
        "task.verbalizer=words",
        "task.calibrate=false",
        "task.embedder=null",
        "policy_lm.hidden=32",
        "budget.queries=1500",
        "device=cpu",
    ]


@pytest.fixture
def problem(quick):
    """Load a run from the quick overrides and any others."""
    from tests.loaded import LoadedRun

    return lambda *more: LoadedRun([*quick, "cache.enabled=false", *more])


@dataclass
class Finished:
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Run a command in this process, and check its exit code."""

    def run(*arguments, code=0):
        capsys.readouterr()
        finished = Finished(main([str(argument) for argument in arguments]), *capsys.readouterr())
        assert finished.code == code, finished.err
        return finished

    return run
