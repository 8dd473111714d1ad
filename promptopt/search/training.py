"""A search, run to its end in a folder: its checkpoints, its logs and its result."""

import logging
import math
import time
from collections.abc import Mapping
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from promptopt.errors import ServerDown
from promptopt.interrupts import holding
from promptopt.predictor import Predictor
from promptopt.progress import Progress
from promptopt.runs.checkpoints import save_checkpoint
from promptopt.runs.export import Export
from promptopt.runs.folder import RunFolder, RunInterrupted
from promptopt.runs.formatting import counted
from promptopt.runs.records import CANDIDATES, Candidate, Result
from promptopt.runs.storage import to_json, write_atomically
from promptopt.runs.trackers import Tracker, open_tracker
from promptopt.search.budget import SPENT
from promptopt.search.final_evaluation import final_evaluation
from promptopt.search.loop import Search
from promptopt.search.starting import checkpoint

log = logging.getLogger(__name__)

# A run with fewer learning steps than this gets a warning, which names the budget for a short search.
FEWEST_STEPS = 3
SHORT_SEARCH = 10


class Training:
    """It drives a search, and keeps the run's folder up to date."""

    def __init__(self, search: Search, folder: RunFolder, exported: Mapping[str, Any], counts_tokens: bool) -> None:
        """`exported` holds the fields of the export that do not depend on the search."""
        self.search, self.folder, self.exported = search, folder, exported
        self.counts_tokens, self.show_progress = counts_tokens, search.problem.context.show_progress
        self._needed_queries: int | None = None
        self.settings, self.usage = search.problem.context.settings, search.budget.usage
        self.warnings = list(folder.manifest().warnings)
        self._saved_at = time.monotonic()
        folder.drop_steps_after(search.history.step)
        for warning in folder.lost_steps(search.history.step):
            self._warn(warning)

    def run(self) -> Result:
        """An interrupt is passed on, after the best prompt so far has been saved as the result."""
        tracker = open_tracker(self.settings.tracker, self.folder.path, self.settings.model_dump(mode="json"))
        result = None
        try:
            try:
                self._search(tracker)
                result = self._evaluate(*self._write_prompt())
            except KeyboardInterrupt as interrupt:
                with holding():
                    result = self._write_prompt()[0].model_copy(update={"stop_reason": "interrupted"})
                    write_atomically(self.folder.result_file, to_json(result))
                raise RunInterrupted(self.folder, interrupt) from None
            write_atomically(self.folder.result_file, to_json(result))
            return result
        finally:
            tracker.finish(result)

    def _search(self, tracker: Tracker) -> None:
        search = self.search
        tensors = {name: tensor.detach() for name, tensor in search.learner.policy.adaptor.named_parameters()}
        before, first_step = {name: tensor.clone() for name, tensor in tensors.items()}, search.history.step
        tracker.start(tensors)
        with closing(Progress("Searching", self.show_progress, self._fraction())) as progress:
            try:
                with closing(search.steps()) as steps:
                    for step in steps:
                        self.folder.append_step(step)
                        tracker.log_step(step, tensors)
                        progress.show(self._fraction(), f"reward {step.reward:.1f}, best {step.best_prompt!r:.80}")
                        if time.monotonic() - self._saved_at >= self.settings.run.checkpoint_seconds:
                            self.save()
            except (KeyboardInterrupt, ServerDown):
                self.save()
                raise
            # Selection changes nothing that is saved, so a run with a larger budget can go on from here.
            self.save()
            if search.learner.trains and search.history.step < FEWEST_STEPS and search.stop_reason in SPENT:
                self._warn_of_few_steps()
            if search.learner.trains and search.history.step >= first_step + 2:
                self._warn_of_unchanged(before, tensors)
            for _ in search.selection.run(search.stop_reason):
                progress.show(self._fraction(), f"selecting, best {search.selection.standings(1)[0].prompt.text!r:.80}")

    def _fraction(self) -> float:
        return self.search.budget.fraction_used(self.search.history.step, self.settings.search.race)

    def save(self) -> None:
        with holding():
            save_checkpoint(self.folder.checkpoints, self.search.history.step, checkpoint(self.search))
        self._saved_at = time.monotonic()

    def _warn_of_unchanged(self, before: Mapping[str, Tensor], after: Mapping[str, Tensor]) -> None:
        if names := [name for name in before if torch.equal(before[name], after[name])]:
            self._warn(
                f"These trainable tensors never changed: {', '.join(names)}. "
                "Either every prompt had the same reward, or learner.lr is too small."
            )

    def _warn_of_few_steps(self) -> None:
        search = self.search
        steps = SHORT_SEARCH * search.settings.prompts * search.problem.minibatches.size
        least = (search.budget.paced_from[0] + steps + search.selection.reserved) / (1 - search.settings.race)
        self._needed_queries = 100 * math.ceil(least / 100)
        self._warn(
            f"budget.{search.stop_reason} allowed only {counted(search.history.step, 'learning step')}, so the prompt "
            f"was sampled rather than learned. {SHORT_SEARCH} steps need about budget.queries={self._needed_queries}."
        )

    def _warn(self, message: str) -> None:
        self.warnings.append(message)
        log.warning(message)

    def _write_prompt(self) -> tuple[Result, list[Predictor]]:
        """Export the best predictor so far. Return the finalists, and a result that lacks only their scores."""
        search, problem = self.search, self.search.problem
        standings = search.selection.standings(CANDIDATES)
        listed, best = search.candidates.listed(standings), standings[0].prompt
        others = [problem.chosen.get(each.prompt) or problem.runner_up(each.prompt) for each in listed[1:]]
        finalists = [problem.chosen.get(best) or problem.predictor(best), *filter(None, others)]
        readings = [predictor.exported() if predictor else {} for predictor in [finalists[0], *others]]
        text = listed[0].prompt.text
        found = {"prompt": text, "template": best.template.text(text), "source_template": best.template.text()}
        export = Export.model_validate({**self.exported, **found, **best.exported(), **readings[0]})
        self.folder.write_prompt(export)
        candidates = [
            Candidate(
                prompt=each.prompt.text,
                reward=each.reward,
                examples=each.examples,
                words=None if reading.get("words") == export.words else reading.get("words"),
                offsets=reading.get("offsets"),
            )
            for each, reading in zip(listed, readings, strict=True)
        ]
        result = Result(
            prompt=export.prompt,
            per_input=export.policy is not None,
            queries=search.budget.queries,
            steps=search.history.step,
            seconds=search.budget.total_seconds,
            tokens=search.budget.tokens if self.counts_tokens else None,
            stop_reason=search.stop_reason,
            metrics={},
            baselines={"empty": None, "manual": None},
            manual_prompt=self.settings.task.manual,
            init_prompt=problem.init.text if problem.init else None,
            template=problem.setup.template,
            needed_queries=self._needed_queries,
            candidates=candidates,
            warnings=self.warnings,
        )
        return result, finalists

    def _evaluate(self, result: Result, finalists: list[Predictor]) -> Result:
        # The texts that were cut are counted over the whole run, and reported once.
        cut, self.usage.cut = self.usage.cut, set()
        self.usage.report(log.warning)
        self.usage.cut = cut
        result, warnings = final_evaluation(self.search.problem, finalists, result, self.folder, self.show_progress)
        saved, notes = self.search.problem.finish(finalists[0])
        if saved is not finalists[0]:
            self.folder.write_prompt(self.folder.export().model_copy(update=saved.exported()))
        for message in warnings:
            self._warn(message)
        self.usage.report(self._warn)
        tokens = None if result.tokens is None else max(0, self.usage.paid - result.tokens)
        return result.model_copy(update={"warnings": self.warnings, "notes": notes, "evaluation_tokens": tokens})
