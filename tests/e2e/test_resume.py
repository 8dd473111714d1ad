"""No run is ever lost."""

import errno
import json
import os
import signal
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

import promptopt.train
from promptopt.cli.main import main
from promptopt.interrupts import Interrupted, catching_signals
from promptopt.models.local import LocalLM
from promptopt.runs.folder import RunFolder
from promptopt.search.loop import Search
from promptopt.search.selection import Selection
from tests.e2e.signalled import exit_code, start
from tests.stored import UNTIMED
from tests.tiny import MARKED, SHORT_ROWS, write_csv

STEP = "promptopt.runs.folder.RunFolder.append_step"
SCORE = "promptopt.models.local.LocalLM.score"
UPDATE = "torch.optim.Adam.step"
EVALUATE = "promptopt.train.final_evaluation"


@pytest.fixture
def train(quick):
    """Eight steps, then a race of two rounds."""
    return [
        "train",
        *quick,
        "search.prompts=4",
        "search.examples=8",
        "search.race=0.25",
        "budget.queries=380",
        "run.checkpoint_seconds=0",
        "cache.enabled=false",
    ]


def outcome(folder):
    """All that a run leaves, but for its timings."""
    folder = Path(folder)
    lines = [(folder / "result.json").read_text(), *(folder / "metrics.jsonl").read_text().splitlines()]
    tensors = load_file(max((folder / "checkpoints").glob("*.safetensors")))
    bits = {name: tensor.numpy().tobytes() for name, tensor in tensors.items() if name != "state"}
    return (
        [json.loads(line) | UNTIMED for line in lines],
        bits,
        (folder / "prompt.json").read_text(),
    )


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The outcome of a command that nothing stops. Each command runs only once."""

    @cache
    def run(*command):
        folder = tmp_path_factory.mktemp("whole") / "run"
        assert main([*command, f"run.dir={folder}"]) == 0
        return outcome(folder)

    return lambda command: run(*command)


@pytest.mark.parametrize(
    ("target", "call", "more"),
    [
        ("promptopt.models.local.LocalLM.fill", 1, []),  # before any checkpoint
        (UPDATE, 8, []),
        (STEP, 4, ["run.checkpoint_seconds=1000"]),
        ("os.fsync", 7, []),  # halfway through writing a checkpoint
        (SCORE, 10, []),  # in the race
        (EVALUATE, 1, []),
        (STEP, 3, ["learner=reinforce", "task.words=auto", "task.calibrate=auto", "task.verbalizer=words"]),
        (STEP, 3, ["learner=ppo", "learner.schedule=plateau", "learner.plateau_steps=1", "prompt.init=It was"]),
        (STEP, 2, ["search.layouts=true", "budget.queries=500", "learner.schedule=cosine"]),
        (STEP, 5, ["experiment=paper", "budget.queries=null", "budget.steps=7", "search.validate_every=3"]),
        (STEP, 3, ["causal", "cache.enabled=true", "cache.dir=cache-${run.dir}"]),
    ],
)
def test_after_kill_9_resume_ends_as_an_unbroken_run(cli, train, unbroken, tiny, target, call, more):
    train += [f"task_lm.name={tiny('gpt2')}" if each == "causal" else each for each in more]
    assert exit_code(start([*train, "run.dir=killed"], target, call, signal.SIGKILL)) == -signal.SIGKILL
    assert not Path("killed/result.json").exists()
    cli("resume", "killed")
    assert outcome("killed") == unbroken(train)


@pytest.mark.parametrize(
    ("number", "target", "call"),
    [(signal.SIGINT, UPDATE, 8), (signal.SIGTERM, SCORE, 4), (signal.SIGINT, SCORE, 10), (signal.SIGTERM, EVALUATE, 1)],
)
def test_a_signal_leaves_the_best_prompt_so_far(cli, train, unbroken, number, target, call):
    train.append("run.checkpoint_seconds=1000")
    assert exit_code(start([*train, "run.dir=stopped"], target, call, number)) == 128 + number
    result = json.loads(Path("stopped/result.json").read_text())
    assert result["stop_reason"] == "interrupted" and result["steps"] >= 3
    assert cli("export", "stopped").out == result["prompt"] + "\n"
    if (target, call) in ((UPDATE, 8), (SCORE, 4)):  # before the race, which has a ranking of its own
        last_step = json.loads(Path("stopped/metrics.jsonl").read_text().splitlines()[-1])
        assert result["prompt"] == last_step["best_prompt"]
    cli("resume", "stopped")
    assert outcome("stopped") == unbroken(train)


def test_an_interrupted_sweep_is_finished(cli, train, monkeypatch):
    assert exit_code(start([*train, "-m", "seed=0,1,2", "hydra.sweep.dir=s"], STEP, 11, signal.SIGKILL)) == -9
    done = Path("s/0/result.json").read_text()
    cli(*train, "seed=1", "run.dir=whole")
    monkeypatch.chdir("whole")
    assert cli("resume", "../s").out.splitlines()[1].split()[-3:] == ["3", "0", "0"]
    assert Path("../s/0/result.json").read_text() == done and outcome("../s/1") == outcome(".")
    listed = Path("../s/sweep.json").read_text()
    assert "must be larger" in cli("resume", "../s", "budget.queries=100", code=2).err
    assert Path("../s/sweep.json").read_text() == listed


def test_an_interrupted_extension_of_a_sweep_reaches_every_job(cli, train):
    cli(*train, "-m", "seed=0,1", "run.checkpoint_seconds=100,200", "hydra.sweep.dir=s")
    assert "compares values of run.checkpoint" in cli("resume", "s", "run.checkpoint_seconds=1", code=2).err
    assert exit_code(start(["resume", "s", "budget.queries=480"], STEP, 1, signal.SIGINT)) == 130
    cli("resume", "s")
    assert all(outcome(f"s/{job}")[0][0]["queries"] > 380 for job in range(4))
    cli("resume", "s/0", "budget.queries=600")
    assert "already finished" in cli("resume", "s").err


def test_a_hang_up_stops_a_run_unless_it_is_ignored():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with catching_signals():
            signal.raise_signal(signal.SIGHUP)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        with pytest.raises(Interrupted), catching_signals():
            assert callable(signal.getsignal(signal.SIGHUP))
            signal.raise_signal(signal.SIGHUP)
    finally:
        signal.signal(signal.SIGHUP, before)


def test_a_finished_run_can_be_extended_without_its_data_file(cli, train, quick):
    Path("mine.csv").write_bytes(Path(quick[0].removeprefix("data.train=")).read_bytes())
    cli(*train, "data.train=mine.csv", "run.dir=run")
    Path("mine.csv").unlink()
    (first, *first_steps), *_ = before = outcome("run")
    assert "already finished" in cli("resume", "run").err and outcome("run") == before
    assert "cannot change" in cli("resume", "run", "seed=1", code=2).err
    assert "must be larger" in cli("resume", "run", "budget.queries=200", code=2).err
    assert "stopped at budget.queries=380" in cli("resume", "run", "budget.minutes=5", code=2).err
    assert exit_code(start(["resume", "run", "budget.queries=800"], STEP, 1, signal.SIGINT)) == 130
    cli("resume", "run")
    (second, *steps), *_ = outcome("run")
    assert 700 < second["queries"] <= 800 and steps[: len(first_steps)] == first_steps != steps
    assert json.loads(Path("run/previous-result.json").read_text()) | UNTIMED == first
    assert Path("run/previous-prompt.json").read_text() == before[2]


def fail_at(monkeypatch, owner, name, call, failure):
    original, calls = getattr(owner, name), []

    def failing(*arguments, **named):
        calls.append(None)
        return failure(original, arguments) if len(calls) >= call else original(*arguments, **named)

    monkeypatch.setattr(owner, name, failing)


def interrupt(original, arguments):
    raise KeyboardInterrupt


@pytest.fixture
def kinds(tiny):
    """Overrides for a short run of each other kind."""
    write_csv(Path("short.csv"), SHORT_ROWS)
    write_csv(Path("marked.csv"), MARKED[:60])
    write_csv(
        Path("tags.csv"), [(text, label + "; third" * (at % 3 == 0)) for at, (text, label) in enumerate(MARKED[:60])]
    )
    write_csv(Path("pool.csv"), [(text,) for text, _ in MARKED[60:160]], ["text"])
    gpt2 = tiny("gpt2")
    writer = tiny("long_instruct")
    head = [f"task_lm.name={tiny('roberta')}", f"policy_lm.name={gpt2}", f"task.embedder={tiny('bert')}"]
    steps = ["policy_lm.hidden=8", "search.prompts=3", "search.examples=4", "budget.steps=3"]
    return {
        "head": ["data.train=marked.csv", "data.unlabelled=pool.csv", *head, *steps, "task_lm.precision=fp32"],
        "multilabel": ["task=multilabel", "data.train=tags.csv", *head],
        "style": [
            *("task=style", "data.train=short.csv", "task.target=positive", "task.samples=3", "task.max_new_tokens=4"),
            *(f"{key}={gpt2}" for key in ("task_lm.name", "policy_lm.name", "task.perplexity_model")),
            *(f"task.content_model={tiny('roberta')}", "budget.queries=200", *steps),
        ],
        "instruction": [
            *("data.train=short.csv", f"task_lm.name={writer}", f"policy_lm.name={writer}", "prompt.style=instruction"),
            *("prompt.length=5", "task.max_new_tokens=3", "task.words=[terrible,great]", *steps),
        ],
    }


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("style", []),
        ("style", ["prompt.mode=per_input", "search.validate_every=1"]),
        ("instruction", ["prompt.shots=2"]),
        ("instruction", ["policy_lm.adaptor=lora", "learner=ppo"]),
    ],
)
def test_runs_that_generate_resume_to_the_same_end(cli, kinds, unbroken, monkeypatch, kind, more):
    train = ["train", *kinds[kind], *more, "cache.enabled=false", "device=cpu"]
    with monkeypatch.context() as patch:
        fail_at(patch, Search, "steps", 1, two_steps)
        cli(*train, "run.dir=run", code=130)
    assert RunFolder(Path("run")).result().steps == 2
    cli("resume", "run")
    assert outcome("run") == unbroken(train)


def two_steps(original, arguments):
    yield from islice(original(*arguments), 2)
    raise KeyboardInterrupt


@pytest.mark.parametrize("kind", ["head", "multilabel"])
def test_a_head_that_is_stopped_after_any_save_predicts_and_resumes_to_the_same_end(
    cli, kinds, tiny, monkeypatch, kind
):
    train = ["train", *kinds[kind], f"task.readers=[{tiny('t5')}]", "device=cpu"]
    texts = [text for text, _ in MARKED[200:210]]
    cli(*train, "run.dir=whole")
    whole = RunFolder(Path("whole")).result()
    wanted = promptopt.load("whole").predict_proba(texts)
    stops = [(RunFolder, "write_prompt", 2), (promptopt.train, "final_evaluation", 1)]
    if kind == "head":
        stops += [(Search, "__init__", 1), (Search, "steps", 1), (Selection, "rounds", 1)]
    for owner, name, call in stops:
        with monkeypatch.context() as patch:
            fail_at(patch, owner, name, call, interrupt)
            cli(*train, f"run.dir={name}", code=130)
        stopped = promptopt.load(name)
        assert RunFolder(Path(name)).export().head and "unfinished" in stopped.warnings[-1], name
        assert len(stopped.predict(texts)) == len(texts)
        cli("resume", name)
        result = RunFolder(Path(name)).result()
        resumed = promptopt.load(name)
        assert (result.prompt, result.metrics, result.steps) == (whole.prompt, whole.metrics, whole.steps), name
        assert resumed.predict_proba(texts) == [pytest.approx(each, abs=1e-4) for each in wanted]
        assert not any("unfinished" in each for each in resumed.warnings)


def test_a_head_is_extended_without_its_unlabelled_file(cli, kinds):
    train = ["train", *kinds["head"], "device=cpu"]
    cli(*train, "run.dir=whole")
    cli(*train, "budget.steps=2", "run.dir=run")
    part = RunFolder(Path("run")).result()
    Path("pool.csv").unlink()
    cli("resume", "run", "budget.steps=3")
    whole = RunFolder(Path("whole"))
    run = RunFolder(Path("run"))
    assert np.allclose(run.export().head.bias, whole.export().head.bias, atol=1e-4)
    assert (run.export().prompt, run.result().metrics) == (whole.export().prompt, whole.result().metrics)
    assert run.result().seconds > run.steps()[2].seconds > part.seconds


def disk_full(original, arguments):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("owner", "name", "failure", "message"),
    [
        (os, "fsync", disk_full, "No space left on device"),
        (LocalLM, "score", lambda original, arguments: original(*arguments) * np.nan, "NaN"),
    ],
)
def test_a_failure_keeps_the_last_good_state(cli, train, unbroken, monkeypatch, owner, name, failure, message):
    with monkeypatch.context() as patch:
        fail_at(patch, owner, name, 6, failure)
        failed = cli(*train, "run.dir=failed", code=1)
    assert message in failed.err and "promptopt resume failed" in failed.err and "Traceback" not in failed.err
    assert [path.suffix for path in Path("failed/checkpoints").iterdir()] == [".safetensors"] * 2
    cli("resume", "failed")
    assert outcome("failed") == unbroken(train)


@pytest.mark.parametrize("damage", [lambda b: b[: len(b) // 2], lambda b: b[:-9] + bytes([b[-9] ^ 1]) + b[-8:]])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(cli, train, damage):
    cli(*train, "run.dir=run")
    expected = outcome("run")
    for spoiled, message, code in ((slice(1, 2), "is damaged", 0), (slice(2), "Every checkpoint", 1)):
        Path("run/result.json").unlink()
        for path in sorted(Path("run/checkpoints").glob("*.safetensors"))[spoiled]:
            path.write_bytes(damage(path.read_bytes()))
        assert message in cli("resume", "run", code=code).err
        cli("resume", "run")
        assert outcome("run") == expected


def test_checkpoints_hold_no_frozen_weights(cli, train):
    cli(*train, "run.dir=run")
    groups = {name.split(".")[0] for name in outcome("run")[1]}
    assert groups == {"adaptor", "target", "optimizer", "replay", "throttle", "replies", "prior"}


def test_a_run_never_overwrites_another(cli, train):
    rivals = [start([*train, "run.dir=shared", f"seed={seed}"]) for seed in (0, 1)]
    assert sorted(map(exit_code, rivals)) == [0, 2]
    before = outcome("shared")
    assert "already exists" in cli(*train, "run.dir=shared", code=2).err
    assert outcome("shared") == before
    assert [exit_code(each) for each in [start(train), start(train)]] == [0, 0]
    assert len(list(Path("runs").glob("*/result.json"))) == 2


def test_tracking_changes_nothing(cli, train, unbroken):
    cli(*train, "run.dir=tracked", "tracker=tensorboard")
    assert list(Path("tracked/tensorboard").iterdir()) and outcome("tracked") == unbroken(train)


def test_a_resume_without_further_steps_keeps_what_was_learned(cli, quick, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patched:
        patched.setattr(Selection, "rounds", interrupt)
        cli("train", *quick, "budget.steps=3", "run.dir=run", code=130)
    cli("resume", "run", "budget.steps=0")
    assert RunFolder(Path("run")).export().prompt
