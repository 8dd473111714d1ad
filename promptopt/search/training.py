"""A search, run to its end in a folder: checkpoints, logs, the closing evaluation and the result."""

import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Protocol

import torch
from torch import Tensor

from promptopt.errors import ServerDown
from promptopt.interrupts import holding
from promptopt.runs.checkpoints import load_checkpoint, save_checkpoint
from promptopt.runs.folder import RunFolder, RunInterrupted
from promptopt.runs.records import CANDIDATES, Candidate, Export, Result
from promptopt.runs.storage import to_json, write_atomically
from promptopt.runs.trackers import Tracker, open_tracker
from promptopt.search.loop import Search
from promptopt.search.per_input import PerInputSearch
from promptopt.search.progress import Progress
from promptopt.search.successive_halving import Standing
from promptopt.tasks.classification.ending import ClassificationEnding
from promptopt.tasks.classification.problem import ClassificationProblem
from promptopt.tasks.generation.ending import GenerationEnding
from promptopt.tasks.generation.problem import GenerationProblem

log = logging.getLogger(__name__)


class Ending(Protocol):
    def describe(self, standings: Sequence[Standing], blank: Export) -> tuple[list[Candidate], Export]:
        """The finalists, and the export of the first. This asks nothing of the task LM."""

    def evaluate(self, result: Result, folder: RunFolder, show_progress: bool) -> tuple[Result, list[str]]:
        """The result with its scores and baselines, and any warnings."""


class Training:
    def __init__(
        self, problem: ClassificationProblem | GenerationProblem, folder: RunFolder, blank: Export, show_progress: bool
    ) -> None:
        """`blank` is the export, but for what the search finds."""
        self.settings = problem.settings
        self.usage = problem.usage
        self.folder = folder
        self.blank = blank
        self.show_progress = show_progress
        self.warnings = list(folder.manifest().warnings)
        checkpoint = load_checkpoint(folder.checkpoints)
        self.search = (PerInputSearch if self.settings.prompt.mode == "per_input" else Search)(problem, checkpoint)
        self.ending: Ending = (
            ClassificationEnding(problem, self.search)
            if isinstance(problem, ClassificationProblem)
            else GenerationEnding(problem, self.search)
        )
        self._saved_at = time.monotonic()
        folder.drop_steps_after(self.search.history.step)
        if checkpoint is None:
            self._save()

    def run(self) -> Result:
        """An interrupt is passed on, after the best prompt so far has been saved as the result."""
        tracker = open_tracker(self.settings.tracker, self.folder.path, self.settings.model_dump(mode="json"))
        result = None
        try:
            try:
                self._search(tracker)
                result = self._evaluate(self._write_prompt())
            except KeyboardInterrupt as interrupt:
                with holding():
                    result = self._write_prompt().model_copy(update={"stop_reason": "interrupted"})
                    write_atomically(self.folder.result_file, to_json(result))
                raise RunInterrupted(self.folder, interrupt) from None
            write_atomically(self.folder.result_file, to_json(result))
            return result
        finally:
            tracker.finish(result)

    def _search(self, tracker: Tracker) -> None:
        search = self.search
        tensors = {name: tensor.detach() for name, tensor in search.policy.adaptor.named_parameters()}
        before, first_step = {name: tensor.clone() for name, tensor in tensors.items()}, search.history.step
        tracker.start(tensors)
        with closing(Progress("Searching", self.show_progress, self._fraction())) as progress:
            try:
                with closing(search.steps()) as steps:
                    for step in steps:
                        self.folder.append_step(step)
                        tracker.log_step(step, tensors)
                        progress.show(self._fraction(), f"reward {step.reward:.1f}, best {step.best_prompt!r}")
                        if time.monotonic() - self._saved_at >= self.settings.run.checkpoint_seconds:
                            self._save()
            except (KeyboardInterrupt, ServerDown):
                self._save()
                raise
            # The race changes nothing that is saved, so a run with a larger budget can go on from here.
            self._save()
            if search.learner.trains and search.history.step >= first_step + 2:
                self._warn_of_unchanged(before, tensors)
            for _ in search.select():
                progress.show(self._fraction(), f"racing, best {search.standings(1)[0].prompt!r}")

    def _fraction(self) -> float:
        return self.search.budget.fraction_used(self.search.history.step, self.settings.search.race)

    def _save(self) -> None:
        with holding():
            save_checkpoint(self.folder.checkpoints, self.search.history.step, self.search.checkpoint())
        self._saved_at = time.monotonic()

    def _warn_of_unchanged(self, before: Mapping[str, Tensor], after: Mapping[str, Tensor]) -> None:
        if names := [name for name in before if torch.equal(before[name], after[name])]:
            self._warn(
                f"These trainable tensors never changed: {', '.join(names)}. "
                "Either every prompt had the same reward, or learner.lr is too small."
            )

    def _warn(self, message: str) -> None:
        self.warnings.append(message)
        log.warning(message)

    def _write_prompt(self) -> Result:
        """Save the best prompt so far, and return a result that lacks only the closing evaluation."""
        search = self.search
        candidates, export = self.ending.describe(search.standings(CANDIDATES), self.blank)
        self.folder.write_prompt(export)
        return Result(
            prompt=export.prompt,
            per_input=export.policy is not None,
            queries=search.budget.queries,
            steps=search.history.step,
            seconds=search.budget.seconds,
            tokens=search.budget.tokens if export.endpoint else None,
            stop_reason=search.stop_reason,
            metrics={},
            baselines={"empty": None, "manual": None},
            manual_prompt=self.settings.task.manual,
            init_prompt=self.settings.prompt.init,
            template=search.setup.template,
            candidates=candidates,
            warnings=self.warnings,
        )

    def _evaluate(self, result: Result) -> Result:
        self.usage.report(log.warning)
        result, warnings = self.ending.evaluate(result, self.folder, self.show_progress)
        for message in warnings:
            self._warn(message)
        self.usage.report(self._warn)
        closing_tokens = None if result.tokens is None else max(0, self.usage.paid - result.tokens)
        return result.model_copy(update={"warnings": self.warnings, "evaluation_tokens": closing_tokens})
