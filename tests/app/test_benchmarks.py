"""The benchmarks' command, scripts/bench/run.py."""

import json
import runpy
from pathlib import Path

import pytest

from tests.tiny import MARKED, ROOT, write_csv


@pytest.fixture
def bench(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "scripts" / "bench")
    main = runpy.run_path(ROOT / "scripts" / "bench" / "run.py")["main"]

    def run(*arguments):
        capsys.readouterr()
        main(["data", *arguments, "--results", "results.jsonl"])
        return capsys.readouterr().out

    return run


def test_a_finished_run_is_taken_up_recorded_once_and_compared(bench, cli, tiny):
    folder = Path("data/suite/trec")
    folder.mkdir(parents=True)
    write_csv(folder / "pool.csv", MARKED[:10])
    rows = write_csv(folder / "labelled-100.csv", MARKED[:40])
    models = [f"task_lm.name={tiny('roberta')}", f"task.embedder={tiny('bert')}"]
    cli("train", f"data.train={rows}", *models, "task.effort=fast", "run.dir=runs/trec-head")
    accuracy = 100 * json.loads(Path("runs/trec-head/result.json").read_text())["metrics"]["test"]["accuracy"]
    earlier = [("head", "subj", 80), ("embeddings", "subj", 76), ("embeddings", "trec", accuracy - 6)]
    lines = [{"method": name, "task": task, "seed": 0, "accuracy": x, "commit": "old"} for name, task, x in earlier]
    Path("results.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))

    command = ["head", "--tasks", "subj", "trec", "--seeds", "0", "--runs", "runs", "--commit", "new"]
    table = bench(*command)
    assert f"| head | accuracy | 80.0 | {accuracy:.1f} | {(80 + accuracy) / 2:.1f} | 2 |" in table
    assert "head less embeddings: +5.0 (-7.7 to +17.7), 2 pairs." in table
    assert "head was recorded at new, old." in table
    assert bench(*command) == table
    assert len(Path("results.jsonl").read_text().splitlines()) == 4

    # This draw has no labelled file, so promptopt refuses its run.
    with pytest.raises(SystemExit, match=r"This failed: .*labelled-13\.csv"):
        bench("head", "--tasks", "trec", "--seeds", "1")
    assert len(Path("results.jsonl").read_text().splitlines()) == 4
