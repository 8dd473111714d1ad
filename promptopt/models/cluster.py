"""A connection to Ray: the caller's own, one to a running cluster, or a private one on loopback."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

from promptopt.errors import RunError, UserError
from promptopt.interrupts import Interrupted

CONNECT_SECONDS = 5
# Only text and scores pass through the object store, which by default claims a third of the memory.
OBJECT_STORE_BYTES = 256 * 2**20
# Told that there are no TPUs, Ray does not ask Google's metadata server about them.
NO_TPUS = {"TPU": 0}


class Node(NamedTuple):
    """The resources of one machine in a Ray cluster."""

    cpus: int
    gpus: int


def live_nodes() -> list[Node]:
    import ray

    resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [Node(int(each.get("CPU", 0)), int(each.get("GPU", 0))) for each in resources]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def connected(address: str | None, key: str, gpus: bool = True) -> Iterator[None]:
    """`key` is the address's setting, for messages. `gpus` says whether a private Ray offers this machine's."""
    import ray

    if ray.is_initialized():
        theirs = ray.get_runtime_context().gcs_address
        if address not in (None, "auto") and not _same_place(str(address), theirs):
            raise UserError(f"This process already uses the Ray at {theirs}. Unset {key}, or call ray.shutdown().")
        yield
        return
    try:
        with _keeping_sigterm(), on_loopback():
            if address:
                _join(address, key)
            else:
                _start(gpus)
        yield
    finally:
        with _keeping_sigterm():
            ray.shutdown()


@contextmanager
def on_loopback() -> Iterator[None]:
    """Ray nodes that start in this block listen on loopback, and contact nothing else."""
    from ray._private import node, ray_constants

    # Unless clusters are off, Ray finds its address by way of a public DNS server's, and listens there.
    environment = {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with (
        mock.patch.dict(os.environ, environment),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Even with the dashboard and usage statistics off, this server probes three clouds' metadata
        # addresses, and Ray has no switch for that.
        mock.patch.object(node.Node, "start_api_server", lambda *given, **named: None),
    ):
        yield


def _start(gpus: bool) -> None:
    # Ray heeds a container's limit, but not the cores that Slurm or taskset allow.
    cpus = usable_cores() if usable_cores() != os.cpu_count() else None
    _init(
        "local",
        num_cpus=cpus,
        num_gpus=None if gpus else 0,
        resources=dict(NO_TPUS),
        include_dashboard=False,
        object_store_memory=OBJECT_STORE_BYTES,
    )


def _join(address: str, key: str) -> None:
    """Ray itself would retry for many minutes where there is no cluster."""
    from ray._private import services

    fix = f"Start one with `ray start --head`, or unset {key} to use this machine alone."
    if address != "auto" and ("://" in address or not address.rpartition(":")[2].isdecimal()):
        raise UserError(f"{key} is {address!r}. Expected: the head node's HOST:PORT, or auto.")
    try:
        found = services.canonicalize_bootstrap_address(address) or address
        host, _, port = found.rpartition(":")
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
    except (OSError, ValueError, OverflowError) as error:
        raise UserError(f"No Ray cluster answers at {key}={address}. {fix}") from error
    if not services.find_node_ids():
        raise UserError(f"This machine is not a node of a Ray cluster. First run: ray start --address={found}")
    _init(found)


def _init(address: str, **options: Any) -> None:
    import ray

    try:
        # Ray would copy its workers' output to stdout, which is for results.
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **options)
    except SystemExit:  # from Ray's own handler
        raise Interrupted(signal.SIGTERM) from None
    except Exception as error:
        raise RunError(f"Could not use Ray ({address}): {error}") from error


def _same_place(address: str, other: str) -> bool:
    from ray._private import services

    try:
        return other in (address, services.canonicalize_bootstrap_address(address))
    except ValueError:
        return False


@contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Ray replaces the handler with one that exits at once, which would lose the best prompt."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
