"""Sending a run's progress to TensorBoard or Weights & Biases. Nothing here can end a run."""

# mypy: disable-error-code="import-untyped"

import json
import logging
import math
import os
import secrets
import textwrap
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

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


class Tracker:
    """A tracker passes a run's progress to a service. The first failure is a warning, and later calls do nothing."""

    def __init__(self, settings: TrackerSettings, folder: Path, config: Mapping[str, object]) -> None:
        self._name = settings.name
        self._service: TensorBoard | WeightsAndBiases | None = None
        self._previous: dict[str, Tensor] = {}
        with self._switching_off():
            if settings.name == "tensorboard":
                self._service = TensorBoard(folder / "tensorboard", config)
            elif settings.name == "wandb":
                self._service = WeightsAndBiases(folder, settings.project, config)

    def start(self, tensors: Mapping[str, "Tensor"]) -> None:
        """Take the trainable tensors as they are before the first update. Their statistics go to TensorBoard only."""
        if isinstance(self._service, TensorBoard):
            self._previous = {name: tensor.detach().float().flatten().clone() for name, tensor in tensors.items()}

    def log_step(self, step: StepLog, tensors: Mapping[str, "Tensor"]) -> None:
        values = step.model_dump(exclude={"step", "best_prompt"}, exclude_none=True)
        scalars = {f"search/{name}": value for name, value in values.items()}
        if self._service:
            with self._switching_off():
                for name, previous in self._previous.items():
                    scalars |= _statistics(f"tensors/{name}", tensors[name].detach().float().flatten(), previous)
                self._service.log_step(step, scalars)

    def finish(self, result: Result | None) -> None:
        """`result` is None if the run failed. A second call does nothing."""
        scalars = {
            f"{split}/{name}/{score}": value
            for split in (result.metrics if result else ())
            for name, metrics in (result.scored(split) if result else {}).items()
            for score, value in metrics.scores.items()
        }
        if self._service:
            with self._switching_off():
                self._service.finish(result, scalars)
        self._service = None

    @contextmanager
    def _switching_off(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
            if key := os.environ.get("WANDB_API_KEY", "").strip():
                reason = reason.replace(key, "[key]")
            log.warning("The %s tracker failed and is switched off. The run is not affected. %s", self._name, reason)
            with suppress(Exception):
                if self._service:
                    self._service.finish(None, {})
            self._service = None


def _statistics(prefix: str, values: "Tensor", previous: "Tensor") -> dict[str, float]:
    """These are cheap enough for every step. `previous` is overwritten with the values."""
    if not len(values):
        return {}
    # A large tensor is strided, since drawing from it would disturb the run's seed. A stride that shared a factor
    # with a matrix's width would visit only some of its columns.
    stride = math.ceil(len(values) / SAMPLE_SIZE)
    while math.gcd(stride, len(values)) != 1:
        stride += 1
    found = dict(zip(QUANTILES, np.quantile(values[::stride].cpu(), list(QUANTILES.values())), strict=True))
    found |= {"mean": values.mean(), "std": values.std(correction=0), "update": previous.sub_(values).norm()}
    previous.copy_(values)
    return {f"{prefix}/{name}": float(value) for name, value in found.items()}


class TensorBoard:
    """The writer of TensorBoard's events. SummaryWriter would fail in a thread of its own, with a traceback."""

    def __init__(self, folder: Path, config: Mapping[str, object]) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder.mkdir(0o700, parents=True, exist_ok=True)
        # TensorBoard reads the files in the order of their names.
        name = "events.out.tfevents.{}.{:09d}".format(*divmod(time.time_ns(), 10**9))
        self._records = RecordWriter(open(folder / name, "xb", buffering=0, opener=private))  # noqa: SIM115
        self._shown_prompt: str | None = None
        self._event(file_version="brain.Event:2")
        self._write(0, {}, config=json.dumps(dict(config), indent=2, ensure_ascii=False, default=str))

    def log_step(self, step: StepLog, scalars: Mapping[str, float]) -> None:
        if self._shown_prompt is None:
            # Readers then drop what an earlier process logged from this step on.
            self._event(step=step.step, session_log={"status": "START"})
        texts = {} if step.best_prompt == self._shown_prompt else {"best_prompt": quoted(step.best_prompt)}
        self._write(step.step, scalars, **texts)
        self._shown_prompt = step.best_prompt

    def finish(self, result: Result | None, scalars: Mapping[str, float]) -> None:
        if result:
            self._write(result.steps, scalars, prompt=quoted(result.prompt))
        self._records.close()

    def _write(self, step: int, scalars: Mapping[str, float], **texts: str) -> None:
        from tensorboard.plugins.text.summary_v2 import text_pb

        values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
        # Text is shown as Markdown, where only an indented block stays as it was written.
        values += [text_pb(tag, textwrap.indent(text, "    ")).value[0] for tag, text in texts.items()]
        self._event(step=step, summary={"value": values})

    def _event(self, **fields: object) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())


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

    def log_step(self, step: StepLog, scalars: Mapping[str, float]) -> None:
        self._run.log({"step": step.step, "best_prompt": step.best_prompt, **scalars})

    def finish(self, result: Result | None, scalars: Mapping[str, float]) -> None:
        if result:
            self._run.summary.update(result.model_dump(include={"prompt", "queries", "seconds", "stop_reason"}))
            self._run.summary.update(scalars)
        self._run.finish(exit_code=0 if result else 1)
