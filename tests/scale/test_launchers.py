"""Sweeps whose jobs have processes of their own. test_ray.py has the Ray launcher."""

import json
import os
import re
import signal
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from promptopt.config.overrides import from_file
from promptopt.sweeps import launchers, plan_sweep
from promptopt.sweeps.jobs import JobRequest

AWKWARD = "It's ${x} ???"


def read(path):
    return json.loads(Path(path).read_text())


@contextmanager
def meanwhile(action):
    """Call `action` again and again, until it returns true or the block ends."""
    over = threading.Event()

    def watch():
        while not over.is_set() and not action():
            time.sleep(0.02)

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def kill_job_0():
    log = Path("s/logs/0.log")
    if found := log.exists() and re.search(r"Process (\d+),", log.read_text()):
        os.kill(int(found[1]), signal.SIGKILL)
    return found


def interrupt_once_job_1_steps():
    steps = Path("s/1/metrics.jsonl")
    if found := steps.exists() and steps.stat().st_size:
        os.kill(os.getpid(), signal.SIGINT)
    return found


def test_a_sweep_outlives_a_crash_and_ctrl_c_and_ends_under_other_launchers(cli, quick, slurm, monkeypatch):
    monkeypatch.setattr(launchers, "usable_cores", lambda: 2)
    joblib = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "hydra.sweep.dir=s"]
    endless = ["budget.queries=null", "budget.steps=100000", "learner=random", f"task.manual={AWKWARD}"]
    with meanwhile(kill_job_0), meanwhile(interrupt_once_job_1_steps):
        stopped = cli("train", "-m", *quick, *endless, "seed=0,1", *joblib, code=130)
    assert "Job 0 seed=0 failed: The job crashed (killed by signal 9)" in stopped.out
    assert stopped.out.splitlines()[1].split()[-3:] == ["0", "1", "1"] and "promptopt resume" in stopped.out
    assert read("s/1/result.json")["stop_reason"] == "interrupted"
    assert "with 1 threads" in Path("s/logs/1.log").read_text()

    cli("resume", "s/1", "budget.steps=2")
    slurm("(SLURM_JOB_ID=77 sh script; touch ended) >/dev/null 2>&1 & echo Submitted batch job 77")
    monkeypatch.setattr("submitit.SlurmJob.done", lambda job: Path("ended").exists())
    monkeypatch.setattr(launchers.OnSlurm, "poll_seconds", 0.1)
    finished = cli("resume", "s", "budget.steps=2", "hydra/launcher=submitit_slurm", "hydra.launcher.cpus_per_task=1")
    assert finished.out.splitlines()[1].split()[-3:] == ["2", "0", "0"] and "Job 1" not in finished.err
    assert read("s/0/result.json")["manual_prompt"] == AWKWARD
    assert read("s/sweep.json")["hydra"] == {"hydra/launcher": "submitit_slurm", "hydra.launcher.cpus_per_task": "1"}

    pickles = list(Path("s").rglob("*.pkl"))
    for path in pickles:
        path.write_text("not a pickle")
    assert pickles and cli("resume", "s").out == finished.out
    cli("report", "s")
    assert len(cli("export", "s").out.splitlines()) == 2


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """Put stand-ins for Slurm's programs on the path. `sbatch` keeps its script, and then runs the given commands."""

    def install(commands):
        (programs := tmp_path / "bin").mkdir()
        srun = 'while [ "$2" != -u ]; do shift; done; exec "$@"'
        for name, text in {"sbatch": f'cp "$1" {tmp_path}/script\n{commands}', "srun": srun, "scancel": ""}.items():
            (programs / name).write_text(f"#!/bin/sh\n{text}\n")
            (programs / name).chmod(0o755)
        monkeypatch.setenv("PATH", f"{programs}{os.pathsep}{os.environ['PATH']}")

    return install


def test_slurm_is_asked_for_one_array(cli, quick, slurm):
    slurm('echo "no such partition" >&2; exit 1')
    options = ["partition=short", "n_jobs=2", "gpus_per_node=1", "mem_gb=8", "additional_parameters.requeue=true"]
    options += ["additional_parameters={mail-type:END}", "setup=[module load cuda,export HF_TOKEN=$(cat token)]"]
    options = [f"hydra.launcher.{each}" for each in options]
    refused = cli("train", "-m", *quick, "seed=0,1,2", "hydra/launcher=submitit_slurm", *options, code=1)
    assert "Could not submit the jobs: no such partition" in refused.err
    script = Path("script").read_text()
    asked = set(re.findall(r"#SBATCH --(\S+)", script))
    assert {"partition=short", "array=0-2%2", "gpus-per-node=1", "mem=8GB", "time=60"} <= asked
    assert {"mail-type=END", "requeue"} <= asked and "\nmodule load cuda\nexport HF_TOKEN=$(cat token)\n" in script


def test_slurms_ids_are_saved_while_the_jobs_wait(cli, quick, slurm, monkeypatch):
    slurm("echo Submitted batch job 77")
    seen = []

    def done(job):
        seen.append([each["slurm_id"] for each in read("s/sweep.json")["jobs"]])
        return True

    monkeypatch.setattr("submitit.SlurmJob.done", done)
    cli("train", "-m", *quick, "seed=0,1", "hydra/launcher=submitit_slurm", "hydra.sweep.dir=s", code=1)
    assert seen[0] == [each["slurm_id"] for each in read("s/sweep.json")["jobs"]] == ["77_0", "77_1"]


@pytest.mark.parametrize(
    ("visible", "count", "seen"),
    [(None, None, None), ("2,3", None, "2,3"), ("2,3", 1, "2"), (None, 1, "0"), ("2", 0, "")],
)
def test_local_jobs_see_the_sweeps_gpus_and_are_stopped_at_their_time_limit(
    monkeypatch, tmp_path, visible, count, seen
):
    name = launchers.GPUS
    monkeypatch.delenv(name, raising=False) if visible is None else monkeypatch.setenv(name, visible)
    monkeypatch.setattr("subprocess.Popen", popen := MagicMock())
    process = popen.return_value
    process.poll.return_value = process.returncode = None
    (tmp_path / "logs").mkdir()
    request = JobRequest(folder=tmp_path / "0", cwd=tmp_path, overrides={}, changes={}, threads=1)
    (started,) = launchers.LAUNCHERS["submitit_local"](gpus_per_node=count, timeout_min=1).start([request])
    assert popen.call_args.kwargs["env"].get(name) == seen
    assert not started.done() and not process.stdin.close.called
    later = time.monotonic() + 61
    monkeypatch.setattr(launchers, "time", SimpleNamespace(monotonic=lambda: later))
    assert not started.done() and process.stdin.close.called


def test_the_sweepers_params_are_swept(caplog):
    Path("own.yaml").write_text(
        "seed: 5\nhydra:\n  sweeper:\n    params:\n      seed: range(2)\n      learner: sql,ppo"
    )
    for name, given in [
        ("a", from_file(Path("own.yaml"))),
        ("b", {"hydra.sweeper.params": "{seed:'0,1',learner:'sql,ppo'}"}),
    ]:
        _, sweep = plan_sweep(given | {"hydra.sweep.dir": name})
        assert [job.overrides for job in sweep.jobs] == [
            {"seed": s, "learner": n} for s in "01" for n in ("sql", "ppo")
        ]
    assert "hydra.sweeper.params.seed takes the place of seed" in caplog.text


def test_a_learners_key_must_suit_some_job_of_the_sweep(cli):
    assert len(plan_sweep({"learner": "sql,random", "learner.lr": "1e-3"})[1].jobs) == 2
    assert "learner.lr" in cli("train", "-m", "learner=random", "learner.lr=1e-3", "seed=0,1", code=2).err


def test_the_memory_is_known_without_sysconf_as_on_windows(monkeypatch):
    monkeypatch.delattr(os, "sysconf")
    assert launchers.local_shares(1, None)[0] == 1


@pytest.mark.parametrize(
    ("count", "n_jobs", "gigabytes", "shares"),
    [(20, None, 64, (8, 1)), (20, None, 9, (2, 4)), (3, None, 64, (3, 2)), (20, 16, 2, (16, 1)), (5, None, 2, (1, 8))],
)
def test_jobs_share_the_cores_and_the_memory(monkeypatch, count, n_jobs, gigabytes, shares):
    monkeypatch.setattr(launchers, "usable_cores", lambda: 64)
    limits = {"cpu.max": "800000 100000", "memory.max": str(gigabytes * 2**30)}
    monkeypatch.setattr(Path, "read_text", lambda path: limits[path.name])
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=2**40))
    assert launchers.local_shares(count, n_jobs) == shares


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["hydra/launcher=dask"], "Choose from: basic, joblib, ray"),
        (["hydra.launcher.n_jobs=2"], "Set hydra/launcher to one of"),
        (["hydra/launcher=joblib", "hydra.launcher.partition=a"], "Its keys are: n_jobs."),
        (["hydra/launcher=joblib", "hydra.launcher.n_jobs=0"], "hydra.launcher.n_jobs is '0'"),
        (["hydra/launcher=joblib", "hydra.launcher.n_jobs=-1", "prompt.length=2,0"], "prompt.length is 0"),
        (["hydra/launcher=ray", "workers=ray"], "Drop one"),
        (["hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "workers=ray"], "would fill this machine"),
        (["workers.count=1,2"], "without workers=ray"),
        (["hydra/launcher=submitit_slurm", "hydra.launcher.setup=export HF_TOKEN=abc"], "no key or password"),
        (["hydra/launcher=submitit_slurm", "hydra.launcher.additional_parameters=a"], "must be a map"),
        (["hydra/launcher=submitit_slurm", "hydra.launcher.setup=[[a]]"], "hydra.launcher.setup is"),
        (["hydra.sweeper.params.sed=0,1"], "Did you mean seed"),
        (["hydra.run.dir=x"], "has no effect"),
    ],
)
def test_a_mistake_stops_the_sweep_before_it_starts(cli, given, message):
    assert message in cli("train", "-m", *given, code=2).err
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("key", "extra"),
    [("launcher=ray", "ray"), ("launcher=submitit_slurm", "submitit"), ("sweeper=optuna", "optuna")],
)
def test_a_missing_extra_is_named(cli, monkeypatch, key, extra):
    monkeypatch.setattr("promptopt.errors.find_spec", lambda name: None)
    assert f'pip install ".[{extra}]"' in cli("train", "-m", f"hydra/{key}", code=2).err
