"""Choosing a tracker, and keeping its failures away from the run."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from promptopt.extras import require
from promptopt.runs.records import Result, StepLog
from promptopt.settings import TrackerSettings

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger(__name__)


class Backend(Protocol):
    """A service that a run's metrics are logged to."""

    def start(self, tensors: Mapping[str, Tensor]) -> None: ...

    def log_step(self, step: StepLog, tensors: Mapping[str, Tensor]) -> None: ...

    def log_result(self, result: Result) -> None: ...

    def close(self, completed: bool) -> None: ...


class Tracker:
    """Passes a run's progress on. The first failure is a warning, and later calls do nothing."""

    def __init__(self, name: str, backend: Backend | None) -> None:
        self._name = name
        self._backend = backend

    def start(self, tensors: Mapping[str, Tensor]) -> None:
        """Take the trainable tensors as they are before the first update, or after a resume."""
        self._attempt(lambda backend: backend.start(tensors))

    def log_step(self, step: StepLog, tensors: Mapping[str, Tensor]) -> None:
        self._attempt(lambda backend: backend.log_step(step, tensors))

    def finish(self, result: Result | None) -> None:
        """`result` is None if the run failed. A second call does nothing."""
        if result is not None:
            self._attempt(lambda backend: backend.log_result(result))
        self._attempt(lambda backend: backend.close(completed=result is not None))
        self._backend = None

    def _attempt(self, call: Callable[[Backend], None]) -> None:
        if self._backend is None:
            return
        try:
            call(self._backend)
        except Exception as error:
            backend, self._backend = self._backend, None
            _warn(self._name, error)
            with suppress(Exception):
                backend.close(completed=False)


def check_tracker(settings: TrackerSettings) -> None:
    """Refuse a tracker that is not installed, without the seconds that importing it would take."""
    if settings.name != "none":
        require(settings.name, f"tracker={settings.name}")


def open_tracker(settings: TrackerSettings, folder: Path, config: Mapping[str, object]) -> Tracker:
    backend: Backend | None = None
    try:
        if settings.name == "tensorboard":
            from promptopt.runs.trackers.to_tensorboard import TensorBoard

            backend = TensorBoard(folder / "tensorboard", config)
        elif settings.name == "wandb":
            from promptopt.runs.trackers.to_wandb import WeightsAndBiases

            backend = WeightsAndBiases(folder, settings.project, config)
    except Exception as error:
        _warn(settings.name, error)
    return Tracker(settings.name, backend)


def _warn(name: str, error: Exception) -> None:
    reason = f"{type(error).__name__}: {error}"
    if key := os.environ.get("WANDB_API_KEY", "").strip():
        reason = reason.replace(key, "[key]")
    logger.warning("The %s tracker failed and is switched off; the run is not affected. %s", name, reason)
