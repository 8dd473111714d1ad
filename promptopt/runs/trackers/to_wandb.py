"""Logging to Weights & Biases."""

from __future__ import annotations

import logging
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from promptopt.runs.records import Result, StepLog
from promptopt.runs.storage import write_atomically
from promptopt.runs.trackers.scalars import result_scalars, step_scalars

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger(__name__)
TIMEOUT_SECONDS = 30


class WeightsAndBiases:
    """The backend that logs to Weights & Biases."""

    def __init__(self, folder: Path, project: str, config: Mapping[str, object]) -> None:
        # Asking for a tracker is not agreeing to send it crash reports. It reads this on import.
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        mode = wandb.setup().settings.mode
        if mode in ("online", "run", "shared") and not wandb.login(prompt=False, verify=False):
            mode = "offline"
            logger.warning(
                "Not logged in to W&B, so logging offline. To upload, run `wandb login`, then: wandb sync %s",
                folder / "wandb" / "offline-run-*",
            )
        self._run = wandb.init(
            project=project,
            name=folder.resolve().name,
            id=_run_id(folder / "wandb" / "run-id"),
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
                init_timeout=TIMEOUT_SECONDS,
                finish_timeout=TIMEOUT_SECONDS,
                finish_timeout_raises=True,
            ),
        )
        # W&B's own step cannot go back, as ours does when a run resumes from a checkpoint.
        self._run.define_metric("search/*", step_metric="step")

    def start(self, tensors: Mapping[str, Tensor]) -> None:
        """Tensor statistics go to TensorBoard only."""

    def log_step(self, step: StepLog, tensors: Mapping[str, Tensor]) -> None:
        self._run.log({"step": step.step, "best_prompt": step.best_prompt, **step_scalars(step)})

    def log_result(self, result: Result) -> None:
        outcome = result.model_dump(include={"prompt", "queries", "seconds", "stop_reason"})
        self._run.summary.update(outcome | result_scalars(result))

    def close(self, completed: bool) -> None:
        self._run.finish(exit_code=0 if completed else 1)


def _run_id(file: Path) -> str:
    """The same id for every process that works on a run, so that a resume continues its W&B run."""
    if not file.is_file():
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, secrets.token_hex(6))
    return file.read_text(encoding="utf-8").strip()
