"""Writing TensorBoard's event files."""

# mypy: disable-error-code="import-untyped"

from __future__ import annotations

import json
import textwrap
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from promptopt.runs.formatting import quoted
from promptopt.runs.records import Result, StepLog
from promptopt.runs.trackers.scalars import result_scalars, step_scalars
from promptopt.runs.trackers.tensor_watch import TensorWatch

if TYPE_CHECKING:
    from torch import Tensor


class TensorBoard:
    """Unlike SummaryWriter this has no thread, so a failure can be caught and a kill loses nothing."""

    def __init__(self, folder: Path, config: Mapping[str, object]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        # TensorBoard reads the files in the order of their names.
        name = "events.out.tfevents.{}.{:09d}".format(*divmod(time.time_ns(), 10**9))
        self._records = RecordWriter((folder / name).open("xb"))
        self._watch = TensorWatch({})
        self._shown_prompt: str | None = None
        self._write(file_version="brain.Event:2")
        self._write_text("config", json.dumps(dict(config), indent=2, ensure_ascii=False, default=str), 0)

    def start(self, tensors: Mapping[str, Tensor]) -> None:
        self._watch = TensorWatch(tensors)

    def log_step(self, step: StepLog, tensors: Mapping[str, Tensor]) -> None:
        if self._shown_prompt is None:
            # Readers then drop what an earlier process logged from this step on.
            self._write(step=step.step, session_log=SessionLog(status=SessionLog.START))
        self._write_scalars(step_scalars(step) | self._watch.scalars(tensors), step.step)
        if step.best_prompt != self._shown_prompt:
            self._write_text("best_prompt", quoted(step.best_prompt), step.step)
            self._shown_prompt = step.best_prompt

    def log_result(self, result: Result) -> None:
        self._write_scalars(result_scalars(result), result.steps)
        self._write_text("prompt", quoted(result.prompt), result.steps)

    def close(self, completed: bool) -> None:
        self._records.close()

    def _write_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self._write(step=step, summary=Summary(value=values))

    def _write_text(self, tag: str, text: str, step: int) -> None:
        # Text is shown as Markdown, where only an indented block stays as it was written.
        self._write(step=step, summary=text_pb(tag, textwrap.indent(text, "    ")))

    def _write(self, **fields: object) -> None:
        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._records.flush()
