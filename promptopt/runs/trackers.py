"""Sending a run's progress to TensorBoard or Weights & Biases. Nothing here can end a run."""

# mypy: disable-error-code="import-untyped"

from __future__ import annotations

import json
import logging
import math
import os
import secrets
import textwrap
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from promptopt.extras import require
from promptopt.runs.formatting import quoted
from promptopt.runs.records import Result, StepLog
from promptopt.runs.storage import private, write_atomically
from promptopt.settings import TrackerSettings

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)

WANDB_SECONDS = 30
QUANTILES = {"q05": 0.05, "q25": 0.25, "q50": 0.5, "q75": 0.75, "q95": 0.95}
SAMPLE_SIZE = 16_384


def check_tracker(settings: TrackerSettings) -> None:
    """Refuse a tracker that is not installed, without the seconds that importing it would take."""
    if settings.name != "none":
        require(settings.name, f"tracker={settings.name}")


def open_tracker(settings: TrackerSettings, folder: Path, config: Mapping[str, object]) -> Tracker:
    try:
        if settings.name == "tensorboard":
            return Tracker(settings.name, TensorBoard(folder / "tensorboard", config))
        if settings.name == "wandb":
            return Tracker(settings.name, WeightsAndBiases(folder, settings.project, config))
    except Exception as error:
        _warn(settings.name, error)
    return Tracker(settings.name, None)


class Tracker:
    """A tracker passes a run's progress to a service. The first failure is a warning, and later calls do nothing."""

    def __init__(self, name: str, service: TensorBoard | WeightsAndBiases | None) -> None:
        self._name = name
        self._service = service

    def start(self, tensors: Mapping[str, Tensor]) -> None:
        """Take the trainable tensors as they are before the first update, or after a resume."""
        self._attempt(lambda service: service.start(tensors))

    def log_step(self, step: StepLog, tensors: Mapping[str, Tensor]) -> None:
        values = step.model_dump(exclude={"step", "best_prompt"}, exclude_none=True)
        scalars = {f"search/{name}": value for name, value in values.items()}
        self._attempt(lambda service: service.log_step(step, scalars, tensors))

    def finish(self, result: Result | None) -> None:
        """`result` is None if the run failed. A second call does nothing."""
        if result is not None:
            scalars = {
                f"{split}/{name}/{score}": value
                for name, by_split in {"learned": result.metrics, **result.baselines}.items()
                for split, metrics in (by_split or {}).items()
                for score, value in metrics.scores.items()
            }
            self._attempt(lambda service: service.log_result(result, scalars))
        self._attempt(lambda service: service.close(completed=result is not None))
        self._service = None

    def _attempt(self, call: Callable[[TensorBoard | WeightsAndBiases], None]) -> None:
        if self._service is None:
            return
        try:
            call(self._service)
        except Exception as error:
            _warn(self._name, error)
            with suppress(Exception):
                self._service.close(completed=False)
            self._service = None


def _warn(name: str, error: Exception) -> None:
    reason = f"{type(error).__name__}: {error}"
    if key := os.environ.get("WANDB_API_KEY", "").strip():
        reason = reason.replace(key, "[key]")
    log.warning("The %s tracker failed and is switched off; the run is not affected. %s", name, reason)


class TensorBoard:
    """The writer of TensorBoard's events. SummaryWriter would fail in a thread of its own, with a traceback."""

    def __init__(self, folder: Path, config: Mapping[str, object]) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder.mkdir(0o700, parents=True, exist_ok=True)
        # TensorBoard reads the files in the order of their names.
        name = "events.out.tfevents.{}.{:09d}".format(*divmod(time.time_ns(), 10**9))
        self._records = RecordWriter(open(folder / name, "xb", opener=private))  # noqa: SIM115
        self._previous: dict[str, Tensor] = {}
        self._shown_prompt: str | None = None
        self._write(file_version="brain.Event:2")
        self._write_text("config", json.dumps(dict(config), indent=2, ensure_ascii=False, default=str), 0)

    def start(self, tensors: Mapping[str, Tensor]) -> None:
        self._previous = {name: tensor.detach().float().flatten().clone() for name, tensor in tensors.items()}

    def log_step(self, step: StepLog, scalars: dict[str, float], tensors: Mapping[str, Tensor]) -> None:
        if self._shown_prompt is None:
            # Readers then drop what an earlier process logged from this step on.
            self._write(step=step.step, session_log={"status": "START"})
        for name, tensor in tensors.items():
            found = _statistics(tensor.detach().float().flatten(), self._previous.get(name))
            scalars |= {f"tensors/{name}/{statistic}": value for statistic, value in found.items()}
        self._write_scalars(scalars, step.step)
        if step.best_prompt != self._shown_prompt:
            self._write_text("best_prompt", quoted(step.best_prompt), step.step)
            self._shown_prompt = step.best_prompt

    def log_result(self, result: Result, scalars: dict[str, float]) -> None:
        self._write_scalars(scalars, result.steps)
        self._write_text("prompt", quoted(result.prompt), result.steps)

    def close(self, completed: bool) -> None:
        self._records.close()

    def _write_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        self._write(step=step, summary={"value": [{"tag": tag, "simple_value": x} for tag, x in scalars.items()]})

    def _write_text(self, tag: str, text: str, step: int) -> None:
        from tensorboard.plugins.text.summary_v2 import text_pb

        # Text is shown as Markdown, where only an indented block stays as it was written.
        self._write(step=step, summary=text_pb(tag, textwrap.indent(text, "    ")))

    def _write(self, **fields: object) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._records.flush()


def _statistics(values: Tensor, previous: Tensor | None) -> dict[str, float]:
    """These are cheap enough for every step. `previous` is overwritten with the values."""
    if not len(values):
        return {}
    # A large tensor is strided, since drawing from it would disturb the run's seed. A stride that shared a factor
    # with a matrix's width would visit only some of its columns.
    stride = math.ceil(len(values) / SAMPLE_SIZE)
    while math.gcd(stride, len(values)) != 1:
        stride += 1
    found = dict(zip(QUANTILES, np.quantile(values[::stride].cpu(), list(QUANTILES.values())).tolist(), strict=True))
    mean = values.mean()
    found |= {"mean": mean.item(), "std": (values - mean).square_().mean().sqrt().item()}
    if previous is not None:
        found["update"] = previous.sub_(values).norm().item()
        previous.copy_(values)
    return found


class WeightsAndBiases:
    """The writer of a run in Weights & Biases."""

    def __init__(self, folder: Path, project: str, config: Mapping[str, object]) -> None:
        # Asking for a tracker is not agreeing to send it crash reports. It reads this on import.
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        mode = wandb.setup().settings.mode
        if mode in ("online", "run", "shared") and not wandb.login(prompt=False, verify=False):
            mode = "offline"
            log.warning(
                "Not logged in to W&B, so logging offline. To upload, run `wandb login`, then: wandb sync %s",
                folder / "wandb" / "offline-run-*",
            )
        # The id is kept, so that a resumed run goes on under it.
        if not (id_file := folder / "wandb" / "run-id").is_file():
            id_file.parent.mkdir(0o700, parents=True, exist_ok=True)
            write_atomically(id_file, secrets.token_hex(6))
        self._run = wandb.init(
            project=project,
            name=folder.resolve().name,
            id=id_file.read_text(encoding="utf-8").strip(),
            resume="allow",
            dir=folder,
            config=dict(config),
            mode=mode,
            reinit="create_new",
            settings=wandb.Settings(
                silent=True,
                # Capturing the console would break the progress bar, and upload whatever is printed.
                console="off",
                disable_git=True,
                save_code=False,
                init_timeout=WANDB_SECONDS,
                finish_timeout=WANDB_SECONDS,
                finish_timeout_raises=True,
            ),
        )
        # W&B's own step cannot go back, as ours does when a run resumes from a checkpoint.
        self._run.define_metric("search/*", step_metric="step")

    def start(self, tensors: Mapping[str, Tensor]) -> None:
        """Tensor statistics go to TensorBoard only."""

    def log_step(self, step: StepLog, scalars: dict[str, float], tensors: Mapping[str, Tensor]) -> None:
        self._run.log({"step": step.step, "best_prompt": step.best_prompt, **scalars})

    def log_result(self, result: Result, scalars: dict[str, float]) -> None:
        self._run.summary.update(result.model_dump(include={"prompt", "queries", "seconds", "stop_reason"}) | scalars)

    def close(self, completed: bool) -> None:
        self._run.finish(exit_code=0 if completed else 1)
