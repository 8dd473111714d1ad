"""Real Ray processes, on loopback. Starting them is slow, so each test checks several things."""

import json
import logging
import os
import pickle
import signal
import socket
from pathlib import Path

import numpy as np
import pytest
import torch

from promptopt.errors import RunError, UserError
from promptopt.interrupts import Interrupted, catching_signals
from promptopt.models.cluster import NO_TPUS, connected, on_loopback
from promptopt.models.model import Decoding, Request, Segment
from promptopt.models.workers import on_workers
from promptopt.settings import WorkerSettings
from tests.models.opened import on_disk, opened

CPU = torch.device("cpu")
INPUTS = [(Segment("text", "x" * length), Segment("prompt", "p"), Segment("answer")) for length in range(1, 21)]
LENGTHS = list(range(1, 21))
RUNS = ("spread", "alone")


@pytest.fixture(scope="module", autouse=True)
def token():
    """Without one, Ray writes its own to the home folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_TOKEN", "only-for-tests")
        yield


def fake_lm():
    """A local class is pickled whole, so actors need not import this module."""

    class Fake:
        def __init__(self, device):
            logging.getLogger("promptopt.fake").warning("Loaded a fake.")

        def score(self, inputs, words, precision):
            """For each input, its length and this process's id. The words say how to misbehave."""
            match words:
                case ["die", process] if int(process) == os.getpid():
                    os.kill(os.getpid(), signal.SIGKILL)
                case ["raise", kind]:
                    raise {"user": UserError, "run": RunError, "bug": KeyError}[kind]("as raised")
                case ["terminate", driver]:
                    os.kill(int(driver), signal.SIGTERM)
                    signal.pause()
            return np.array([[len(each[0].text), os.getpid()] for each in inputs], np.float64)

        def estimate(self, inputs, words, precision):
            return np.array([[-len(each[0].text)] for each in inputs])

        def fill(self, inputs, words):
            return np.array([[[len(each[0].text)] * len(words)] * 3 for each in inputs])

        def generate(self, requests, decoding):
            return [[f"{each.seed}{decoding.stop}"] * each.samples for each in requests]

        def fingerprint(self):
            return [1, 2]

    return Fake


def processes(lm, *words):
    """Check the scores, and say which processes gave them."""
    scores = np.array(lm.score(INPUTS, words, "fp32"))
    assert scores[:, 0].tolist() == LENGTHS
    return set(map(int, scores[:, 1]))


@pytest.mark.slow
def test_a_private_ray_serves_the_whole_interface_and_ends_at_a_signal(caplog):
    import ray

    settings = WorkerSettings(name="ray", count=1, threads=1)
    with pytest.raises(Interrupted) as caught, catching_signals(), on_workers(fake_lm(), "causal", settings, CPU) as lm:
        assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
        assert "dashboard" not in ray._private.worker.global_worker.node.all_processes
        assert "Loaded a fake." in caplog.text and os.getpid() not in processes(lm)
        assert lm.fingerprint() == [1, 2] and lm.score([], ["a"], "fp32") == []
        assert np.array(lm.estimate(INPUTS, ["a"], "fp32")).tolist() == [[-n] for n in LENGTHS]
        assert np.array(lm.fill(INPUTS, ["a", "b"])).tolist() == [[[n, n]] * 3 for n in LENGTHS]
        for name, kind, message in [("user", UserError, "^as raised$"), ("run", RunError, "^as raised$")]:
            with pytest.raises(kind, match=message):
                processes(lm, "raise", name)
        with pytest.raises(RunError, match="KeyError"):
            processes(lm, "raise", "bug")
        processes(lm, "terminate", str(os.getpid()))
    assert caught.value.exit_code == 143 and not ray.is_initialized()


def test_mistakes_are_explained_before_anything_starts(cli, quick, monkeypatch):
    assert "without workers=ray" in cli("train", *quick, "workers.count=2", code=2).err
    assert "HOST:PORT" in cli("train", *quick, "workers=ray", "workers.address=ray://127.0.0.1:1", code=2).err
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"workers.address=127.0.0.1:{unused.getsockname()[1]}"
        assert "No Ray cluster answers" in cli("train", *quick, "workers=ray", address, code=2).err
    monkeypatch.setattr("promptopt.errors.find_spec", lambda name: None)
    assert 'pip install ".[ray]"' in cli("train", *quick, "workers=ray", code=2).err


@pytest.mark.parametrize("family", ["roberta", "gpt2"])
def test_a_pickled_model_still_reads_control_tokens_as_text(tiny, family):
    lm = opened(tiny(family), on_disk())
    inputs = [(Segment("text", "a </s> <mask> <|endoftext|> b"), Segment("answer"))]
    assert pickle.loads(pickle.dumps(lm)).encoder.encode(inputs, 90) == lm.encoder.encode(inputs, 90)


@pytest.fixture
def cluster():
    """Two nodes, with one CPU each."""
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "resources": dict(NO_TPUS), "include_log_monitor": False}
    quick_to_notice = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300}
    nodes = Cluster(shutdown_at_exit=False)
    try:
        with on_loopback():
            nodes.add_node(**node, include_dashboard=False, no_monitor=True, _system_config=quick_to_notice)
            nodes.add_node(**node)
        yield nodes
    finally:
        nodes.shutdown()


@pytest.mark.slow
def test_a_two_node_cluster(cluster, cli, quick, tiny):
    assert cluster.address.startswith("127.0.0.1:")
    train = ["train", *quick, f"task_lm.name={tiny('gpt2')}", "budget.queries=400", "cache.enabled=false"]
    train.append("task_lm.max_length=16")
    _gives_the_scores_of_one_process(cli, train, cluster.address)
    _predicts_as_one_process(cli, cluster.address)
    _runs_a_sweep(cli, train, cluster.address)
    _gives_the_estimates_of_one_process(cli, quick, cluster.address)
    _survives_a_killed_worker_and_a_killed_node(cluster)


def _gives_the_scores_of_one_process(cli, train, address):
    joined = ["workers=ray", f"workers.address={address}"]
    assert "hold 2 workers" in cli(*train, *joined, "workers.count=3", code=2).err
    assert "Ray workers: 2" in cli(*train, *joined, "cache.enabled=true", "run.dir=spread").err
    cli(*train, "run.dir=alone")
    spread, alone = (json.loads(Path(run, "result.json").read_text())["warnings"] for run in RUNS)
    assert spread == alone and any("cut to fit" in warning for warning in alone)
    for file, key in [("predictions.jsonl", "probabilities"), ("metrics.jsonl", "reward")]:
        spread, alone = ([json.loads(s)[key] for s in Path(run, file).read_text().splitlines()] for run in RUNS)
        assert alone and spread == [pytest.approx(each, abs=1e-3) for each in alone]
    assert cli("export", "spread").out == cli("export", "alone").out


def _predicts_as_one_process(cli, address):
    Path("rows.jsonl").write_text("".join(json.dumps({"text": "so good " * count}) + "\n" for count in range(30)))
    spread = cli("predict", "alone", "rows.jsonl", "workers=ray", f"workers.address={address}")
    alone = cli("predict", "alone", "rows.jsonl")
    assert "Ray workers: 2" in spread.err and "Loading" not in spread.err and spread.err.count("was cut") == 1
    wanted = [pytest.approx(json.loads(line), abs=1e-4) for line in alone.out.splitlines()]
    assert len(wanted) == 30 and list(map(json.loads, spread.out.splitlines())) == wanted


def _gives_the_estimates_of_one_process(cli, quick, address):
    train = ["train", *quick, "search.estimate=true", "budget.steps=3", "cache.enabled=false"]
    cli(*train, "workers=ray", f"workers.address={address}", "run.dir=spread-estimates")
    cli(*train, "run.dir=alone-estimates")
    logs = (Path(f"{run}-estimates/metrics.jsonl").read_text().splitlines() for run in RUNS)
    spread, alone = ([json.loads(line)["reward"] for line in log] for log in logs)
    assert len(alone) == 3 and spread == pytest.approx(alone, abs=1e-3)


def _runs_a_sweep(cli, train, address):
    sweep = [*train, "-m", "hydra/launcher=ray", f"hydra.launcher.ray.init.address={address}", "hydra.sweep.dir=s"]
    assert "No Ray node has 2 CPUs" in cli(*sweep, "hydra.launcher.ray.remote.num_cpus=2", code=2).err
    cli("resume", "s", "hydra.launcher.ray.remote.num_cpus=null")
    assert cli("export", "s/0").out == cli("export", "alone").out
    assert f"Process {os.getpid()}," not in Path("s/logs/0.log").read_text()


def _survives_a_killed_worker_and_a_killed_node(cluster):
    import ray

    with connected(cluster.address, "the caller's own"):
        with on_workers(fake_lm(), "causal", WorkerSettings(name="ray"), CPU) as lm:
            first = processes(lm)
            assert len(first) == 2
            requests = [Request(each, 1 + seed % 3, seed) for seed, each in enumerate(INPUTS)]
            decoding = Decoding(1, "!", None, False)
            assert lm.generate(requests, decoding) == fake_lm()(CPU).generate(requests, decoding)

            victim = min(first)
            assert victim not in processes(lm, "die", str(victim))
            lm.gather()
            second = processes(lm)
            assert len(second) == 2 and victim not in second

            cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
            while len(left := processes(lm)) == 2:  # its worker outlives it by a moment
                pass
            assert left < second
        assert ray.is_initialized()
