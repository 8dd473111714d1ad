"""A run from its first stage to its result. The best predictor so far is in its folder all along."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from promptopt.interrupts import holding
from promptopt.learners import Learner
from promptopt.predictor import Predictor
from promptopt.runs.checkpoints import Checkpoint
from promptopt.runs.folder import RunFolder, RunInterrupted
from promptopt.runs.formatting import duration
from promptopt.runs.records import CANDIDATES, Candidate, Result
from promptopt.runs.storage import to_json, write_atomically
from promptopt.runs.trackers import Tracker, open_tracker
from promptopt.search.context import Context
from promptopt.search.final_evaluation import final_evaluation
from promptopt.search.reading import Reading
from promptopt.search.searching import Searching
from promptopt.search.stages import SELECTION, STEPS, Course, Keeper
from promptopt.search.starting import new_search, restored_search
from promptopt.search.successive_halving import Standing

log = logging.getLogger(__name__)


class Training:
    """It runs the stages, the search and the final evaluation."""

    def __init__(
        self, context: Context, course: Course, folder: RunFolder, exported: Mapping[str, Any], started: float
    ) -> None:
        """`started` is when the user began to wait, by `time.monotonic`."""
        self.context, self.course, self.folder, self._started = context, course, folder, started
        self.keeper = Keeper(folder, {**exported, "fingerprint": course.fingerprint}, course.stages)
        self.counts_tokens = False
        # It may add to the result, once that has its scores.
        self.amend: Callable[[Result], Result] = lambda result: result
        self._searching: Searching | None = None

    def run(self, learner: type[Learner], saved: Checkpoint | None, spent: float) -> Result:
        """An interrupt is passed on, after the result has been written. `spent` is the run's time before a resume."""
        settings = self.context.settings
        tracker, result = open_tracker(settings.tracker, self.folder.path, settings.model_dump(mode="json")), None
        try:
            try:
                self._run_stages()
                if saved or settings.budget.steps != 0:
                    reading = self._search(learner, saved, spent, tracker)
                else:
                    tracker.start({})
                    self.folder.drop_steps_after(0)
                    reading = self.course.reading or self.course.search(None)[1]
                    reading.choose(reading.start)
                result = self._evaluate(reading)
            except KeyboardInterrupt as interrupt:
                with holding():
                    if not (result := self._interrupted()):
                        raise
                    write_atomically(self.folder.result_file, to_json(result))
                raise RunInterrupted(self.folder, interrupt) from None
            write_atomically(self.folder.result_file, to_json(result))
            return result
        finally:
            tracker.finish(result)

    def _run_stages(self) -> None:
        for stage in self.course.stages:
            had_one, predictor = self.keeper.saved is not None, stage.run()
            if self.context.pool and not self.folder.pool_file.exists():
                self.context.pool.save(self.folder.pool_file)
            if predictor:
                self.keeper.offer(stage.title, predictor)
            if predictor and not (had_one or self.context.parent):
                waited = duration(time.monotonic() - self._started)
                log.info("The first classifier is ready after %s, and is saved. The run goes on to improve it.", waited)
        # An endpoint's tokens count towards the budget from here on.
        self.context.budget.carry_on_from(0, self.context.budget.seconds, 0)

    def _search(self, learner: type[Learner], saved: Checkpoint | None, spent: float, tracker: Tracker) -> Reading:
        parts = (self.context, self.course, learner)
        search = restored_search(*parts, saved) if saved else new_search(*parts)
        self.context.budget.add_lost_time(spent)
        self._searching = Searching(search, self.folder, self._offer_leader)
        if saved is None:
            self._searching.save()
        self._searching.run(tracker)
        return search.selection.reading

    def _offer_leader(self) -> None:
        """The steps' best guess is saved only in a run whose stages gave no classifier."""
        if self._searching and not self.course.reading:
            reading = self._searching.search.selection.reading
            (best,), listed = self._standings(reading, 1)
            self.keeper.offer(
                STEPS, reading.chosen.get(best.prompt) or reading.predictor(best.prompt), listed[0].prompt.text
            )

    def _standings(self, reading: Reading, count: int) -> tuple[Sequence[Standing], Sequence[Standing]]:
        """The best candidates, and the prompts that the result lists for them."""
        if self._searching is None:
            return ([Standing(reading.start, 0.0, 0)],) * 2
        standings = self._searching.search.selection.standings(count)
        return standings, self._searching.search.candidates.listed(standings)

    def _interrupted(self) -> Result | None:
        self._offer_leader()
        if (export := self.keeper.saved) is None:
            return None
        reading, found = self._searching.search.selection.reading if self._searching else None, []
        if reading and export.unfinished == STEPS:
            found = self._finalists(reading)[1]
        result = self._result(reading, found or [Candidate(prompt=export.prompt, reward=0.0, examples=0)])
        return result.model_copy(update={"stop_reason": "interrupted"})

    def _finalists(self, reading: Reading) -> tuple[list[Predictor], list[Candidate]]:
        standings, listed = self._standings(reading, CANDIDATES)
        best = reading.chosen.get(standings[0].prompt) or reading.predictor(standings[0].prompt)
        others = [reading.chosen.get(each.prompt) or reading.runner_up(each.prompt) for each in listed[1:]]
        shared = best.exported().get("words")
        fields = [getattr(each, "alone", each).exported() if each else {} for each in [best, *others]]
        candidates = [
            Candidate(
                prompt=each.prompt.text,
                reward=each.reward,
                examples=each.examples,
                words=None if own.get("words") == shared else own.get("words"),
                offsets=own.get("offsets"),
            )
            for each, own in zip(listed, fields, strict=True)
        ]
        return [best, *filter(None, others)], candidates

    def _result(self, reading: Reading | None, candidates: list[Candidate]) -> Result:
        """One that lacks only its scores."""
        context, search = self.context, self._searching.search if self._searching else None
        return Result(
            prompt=candidates[0].prompt,
            per_input=bool(self.keeper.saved and self.keeper.saved.policy),
            queries=context.budget.queries,
            steps=search.history.step if search else len(self.folder.steps()),
            seconds=context.budget.total_seconds,
            waited_seconds=time.monotonic() - self._started,
            tokens=context.budget.tokens if self.counts_tokens else None,
            stop_reason=search.stop_reason if search else "steps",
            metrics={},
            baselines={"empty": None, "manual": None},
            manual_prompt=context.settings.task.manual,
            init_prompt=reading.init.text if reading and reading.init else None,
            template=reading.template.text() if reading and context.settings.search.layouts else None,
            needed_queries=self._searching.needed_queries if self._searching else None,
            candidates=candidates,
            warnings=context.warnings,
        )

    def _evaluate(self, reading: Reading) -> Result:
        context, usage, (finalists, candidates) = self.context, self.context.budget.usage, self._finalists(reading)
        winner, text = finalists[0], candidates[0].prompt
        self.keeper.offer(SELECTION, winner, text)
        result = self._result(reading, candidates)
        # The texts that were cut are counted over the whole run, and reported once.
        cut, usage.cut = usage.cut, set()
        usage.report(log.warning)
        usage.cut = cut
        result = final_evaluation(reading, finalists, result, self.folder)
        final, notes = reading.finish(winner)
        if final is not winner:
            write_atomically(
                self.folder.held_out_export_file, to_json(self.keeper.export(winner, text).with_scope(None))
            )
        self.keeper.offer(None, final, text)
        usage.report(context.warn)
        tokens = None if result.tokens is None else max(0, usage.paid - result.tokens)
        result = self.amend(result.model_copy(update={"notes": notes, "evaluation_tokens": tokens}))
        waited = time.monotonic() - self._started
        return result.model_copy(update={"warnings": context.warnings, "waited_seconds": waited})
