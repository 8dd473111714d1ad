"""A search, run to its end in a folder: checkpoints, logs, the closing evaluation and the result."""

import logging
import time
from collections.abc import Mapping
from contextlib import closing

import torch
from torch import Tensor

from promptopt.interrupts import holding
from promptopt.runs.checkpoints import load_checkpoint, save_checkpoint
from promptopt.runs.folder import RunFolder, RunInterrupted
from promptopt.runs.records import Candidate, Export, Result
from promptopt.runs.storage import to_json, write_atomically
from promptopt.runs.trackers import Tracker, open_tracker
from promptopt.search.answers import Answer, fit_offsets
from promptopt.search.evaluation import Closing, row_count, shortfalls
from promptopt.search.loop import Search
from promptopt.search.problem import Problem
from promptopt.search.progress import Progress, RowProgress

log = logging.getLogger(__name__)

CANDIDATES = 20
CANDIDATES_ON_DEV = 5


class Training:
    def __init__(self, problem: Problem, folder: RunFolder, blank: Export, show_progress: bool) -> None:
        """`blank` is the export, but for what the search finds."""
        self.problem = problem
        self.settings = problem.settings
        self.folder = folder
        self.blank = blank
        self.show_progress = show_progress
        self.warnings = list(folder.manifest().warnings)
        checkpoint = load_checkpoint(folder.checkpoints)
        self.search = Search(problem, checkpoint)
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
            except KeyboardInterrupt:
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

    def _searched_answer(self, prompt: str) -> Answer:
        """The answer that a prompt was searched with, from scores that are already known."""
        task = self.search.scorer.task
        examples, scores = self.search.scorer.known(prompt)
        if not task.calibrate or not examples:
            return Answer(task.words)
        return Answer(task.words, fit_offsets(task.words, scores, task.truth(examples)))

    def _write_prompt(self) -> Result:
        """Save the best prompt so far, and return a result that lacks only the closing evaluation."""
        search = self.search
        standings = search.standings(CANDIDATES)
        answers = [search.answers.get(each.prompt) or self._searched_answer(each.prompt) for each in standings]
        words = [{label: list(synonyms) for label, synonyms in answer.words.items()} for answer in answers]
        candidates = [
            Candidate(**vars(standing), words=None if own == words[0] else own, offsets=answer.offsets)
            for standing, answer, own in zip(standings, answers, words, strict=True)
        ]
        prompt = candidates[0].prompt
        found = {"prompt": prompt, "words": words[0], "offsets": answers[0].offsets}
        template = search.problem.task.template
        layout = {"template": template.text(prompt), "source_template": template.text()}
        self.folder.write_prompt(self.blank.model_copy(update=found | layout))
        return Result(
            prompt=prompt,
            queries=search.budget.queries,
            steps=search.history.step,
            seconds=search.budget.seconds,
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
        best = self.search.answers[result.prompt]
        with closing(RowProgress("Evaluating", self.show_progress, row_count(self.problem))) as progress:
            evaluation = Closing(self.search.problem, progress.advance)
            metrics, predictions = evaluation.evaluate(result.prompt, best)
            self.folder.write_predictions(predictions)
            baselines = Closing(self.problem, progress.advance).baselines(evaluation, self.search.answers)
            candidates = list(result.candidates)
            for index, each in enumerate(candidates[:CANDIDATES_ON_DEV]):
                answer = Answer(each.words or best.words, each.offsets)
                dev = evaluation.on_dev(each.prompt, answer) if index else metrics["dev"]
                candidates[index] = each.model_copy(update={"dev": dev})
        for message in shortfalls(metrics, baselines, evaluation.reported):
            self._warn(message)
        found = {
            "metrics": metrics,
            "baselines": baselines,
            "candidates": candidates,
            "warnings": self.warnings,
        }
        return result.model_copy(update=found)
