"""A run from top to bottom. The best predictor so far is in its folder all along."""

import logging
import math
import shlex
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

import torch

from promptopt.data.examples import counted
from promptopt.deadline import OutOfTime, check_time
from promptopt.errors import DamagedFile, RunError, ServerDown, UserError
from promptopt.heads.pseudo_labels import PseudoLabels
from promptopt.interrupts import catching_signals, holding
from promptopt.learners import learner_class
from promptopt.models.endpoint import Drafter
from promptopt.predictor import Predictor
from promptopt.progress import Progress
from promptopt.runs.checkpoints import Checkpoint, save_checkpoint
from promptopt.runs.export import Export
from promptopt.runs.folder import RunFolder, RunInterrupted
from promptopt.runs.formatting import duration
from promptopt.runs.records import CANDIDATES, Candidate, Result
from promptopt.runs.storage import read_record, to_json, write_atomically
from promptopt.runs.trackers import Tracker
from promptopt.search.budget import SPENT
from promptopt.search.candidates import Standing
from promptopt.search.loop import Search
from promptopt.tasks.final_evaluation import final_evaluation, finalists
from promptopt.tasks.task import Task
from promptopt.workflows.checks import counts_tokens
from promptopt.workflows.teacher import beside_teacher, taught_pool
from promptopt.workflows.updating import what_changed

log = logging.getLogger(__name__)

# An export names the stage that saved it. These follow the task's own stages, and None is the end of the run.
STEPS = "the steps"
SELECTION = "selection"
LATER_STAGES = {STEPS: 1, SELECTION: 2, None: 3}
# A run with fewer learning steps than this gets a warning, which names the budget for a short search.
FEWEST_STEPS = 3
SHORT_SEARCH = 10


def train(task: Task, folder: RunFolder, saved: Checkpoint | None, started: float, spent: float = 0.0) -> None:
    """Train from the start or from a checkpoint, to the result.

    The user began to wait at `started`, by `time.monotonic`. Before that, the run had taken `spent` seconds.
    """
    task.deadline.started = started - spent
    task.deadline.repeated = spent
    run = Run(task, folder)
    try:
        with catching_signals(), closing(task), closing(run):
            try:
                run.load()
                run.label_the_pool()
                # A resume with `budget.steps=0` still selects among the prompts that the run has tried.
                if task.searches or (saved and folder.steps() and not task.stages_classify):
                    run.set_up(saved)
                    with task.deadline.attempt(None):
                        search = run.propose()
                        run.take_steps(search)
                        run.select(search)
                elif not task.stages_classify:
                    task.set_up(None)
                run.choose()
                run.save_result(run.evaluate())
            except KeyboardInterrupt as interrupt:
                with holding():
                    if not run.save_interrupted():
                        raise
                raise RunInterrupted(folder, interrupt) from None
    except (KeyboardInterrupt, RunError, UserError) as error:
        if folder.has_progress or not isinstance(error, UserError):
            log.warning("The run stopped early. To go on: promptopt resume %s", shlex.quote(str(folder.path)))
        raise


class Run:
    """It has a method for each part of `train`, and keeps the run's folder up to date."""

    def __init__(self, task: Task, folder: RunFolder) -> None:
        self.task = task
        self.folder = folder
        self.tracker = Tracker(task.settings.tracker, folder.path, task.settings.model_dump(mode="json"))
        self._search: Search | None = None
        self._standings: list[Standing] = []
        self._result: Result | None = None
        self._needed_queries: int | None = None
        self._stages_done: set[str | None] = set()
        try:
            self._saved = folder.export() if folder.export_file.is_file() else None
        except DamagedFile:
            self._saved = None

    def load(self) -> None:
        task = self.task
        folder = self.folder
        task.warnings = list(folder.manifest().warnings)
        if folder.parent_export_file.is_file():
            task.parent = read_record(folder.parent_export_file, Export)
        if task.lm:
            task.lm.journal = folder.replies_file
        if task.settings.proposer.kind != "none":
            task.drafter = Drafter(task.settings.proposer, task.settings.task_lm, folder.drafts_file, task.budget.usage)
        task.pool = PseudoLabels.load(folder.pool_file) if folder.pool_file.is_file() else taught_pool(task, folder)
        # A head's first classifier does not wait for the task LM.
        if task.lm and not task.stages_classify:
            task.lm.load()

    def label_the_pool(self) -> None:
        """Fit a head, which gives the unlabelled rows their pseudo-labels. It may also be the run's classifier."""
        task = self.task
        for title, predictor in task.stages():
            self._stages_done.add(title)
            # A chat run's first predictor is only the user's own messages.
            is_first = not (self._saved or task.parent or task.settings.task.messages)
            if predictor:
                self._offer(title, predictor)
            if predictor and is_first:
                waited = duration(task.deadline.seconds)
                log.info("The first classifier is ready after %s, and is saved. The run goes on to improve it.", waited)
        if task.pool and not self.folder.pool_file.exists():
            task.pool.save(self.folder.pool_file)
        task.budget.end_stages()

    def set_up(self, saved: Checkpoint | None) -> None:
        """Make the task's choices, or restore them and the search from a checkpoint."""
        task = self.task
        if saved:
            self._search = Search(task, learner_class(task.settings.learner.name), saved)
        else:
            with self._progress("Preparing"):
                task.set_up(None)
        step = self._search.history.step if self._search else 0
        self.folder.drop_steps_after(step)
        for warning in self.folder.lost_steps(step):
            task.warn(warning)

    def propose(self) -> Search:
        """Build the policy over a proposed vocabulary, unless it has been restored."""
        if self._search is None:
            # The policy LM must load, and then there must be time to use it.
            check_time(2 * self.task.store.last_loading_seconds)
            with self._progress("Preparing"):
                self._search = Search(self.task, learner_class(self.task.settings.learner.name))
            self._save_checkpoint(self._search)
        return self._search

    def take_steps(self, search: Search) -> None:
        tensors = {name: tensor.detach() for name, tensor in search.learner.policy.adaptor.named_parameters()}
        before = {name: tensor.clone() for name, tensor in tensors.items()}
        first_step = search.history.step
        saved_at = time.monotonic()
        self.tracker.start(tensors)
        try:
            with self._progress("Searching") as progress, closing(search.steps()) as steps:
                for step in steps:
                    self.folder.append_step(step)
                    self.tracker.log_step(step, tensors)
                    progress.show(self._fraction(), f"reward {step.reward:.1f}, best {step.best_prompt!r:.80}")
                    if time.monotonic() - saved_at >= self.task.settings.run.checkpoint_seconds:
                        self._save_checkpoint(search)
                        saved_at = time.monotonic()
                        self._offer_leader()
        except (KeyboardInterrupt, ServerDown, OutOfTime):
            self._save_checkpoint(search)
            raise
        # Selection changes nothing that is saved, so a run with a larger budget can go on from here.
        self._save_checkpoint(search)
        if search.learner.trains and search.history.step < FEWEST_STEPS and search.stop_reason in SPENT:
            self._warn_of_few_steps(search)
        unchanged = [name for name in before if torch.equal(before[name], tensors[name])]
        if search.learner.trains and search.history.step >= first_step + 2 and unchanged:
            self.task.warn(
                f"These trainable tensors never changed: {', '.join(unchanged)}. "
                "Either every prompt had the same reward, or learner.lr is too small."
            )

    def select(self, search: Search) -> None:
        with self._progress("Selecting") as progress:
            for leader in search.selection.rounds(search.stop_reason):
                progress.show(self._fraction(), f"best {leader.prompt.text!r:.80}")

    def choose(self) -> None:
        """Settle on the search's best prompt or on the starting prompt."""
        task = self.task
        search = self._search
        standings = [Standing(task.start)]
        if search and (search.history.step or search.selection.ranked or math.isinf(task.deadline.limit)):
            standings = search.selection.standings(None)
        elif task.searches:
            task.deadline.left_out.append("the search")
        if search is None:
            self.tracker.start({})
            self.folder.steps_file.touch(0o600)
        task.deadline.begin("choice")
        best = task.choose(standings[0].prompt)
        first = next((each for each in standings if each.prompt == best), Standing(best))
        self._standings = [first, *(each for each in standings if each is not first)][:CANDIDATES]

    def evaluate(self) -> Result:
        task = self.task
        folder = self.folder
        usage = task.budget.usage
        task.deadline.begin("final evaluation")
        winner = task.chosen[self._standings[0].prompt]
        listed = self._listed(self._standings)
        text = listed[0].prompt.text
        self._offer(SELECTION, winner, text)
        result = self._unscored(text)
        # The texts that were cut are counted over the whole run, and reported once.
        cut = usage.cut
        usage.cut = set()
        usage.report(log.warning)
        usage.cut = cut

        result = final_evaluation(task, winner, result, folder)
        candidates = finalists(task, winner, listed, result.metrics)
        final, notes = task.finish(winner)
        if final is not winner:
            write_atomically(folder.held_out_export_file, to_json(self._export(winner, text).with_scope(None)))
        self._offer(None, final, text)
        usage.report(task.warn)
        tokens = None if result.tokens is None else max(0, usage.paid - result.tokens)
        result = result.model_copy(update={"candidates": candidates, "notes": notes, "evaluation_tokens": tokens})
        is_update = folder.parent_predictions_file.is_file()
        with task.deadline.attempt("the comparison with the teacher"):
            return what_changed(folder, result) if is_update else beside_teacher(task, folder, result)
        return result

    def save_result(self, result: Result) -> None:
        if left_out := dict.fromkeys(self.task.deadline.left_out):
            minutes = self.task.settings.budget.minutes
            self.task.warn(f"budget.minutes={minutes:g} left no time for {'; '.join(left_out)}.")
        waited = self.task.deadline.seconds
        self._result = result.model_copy(update={"warnings": self.task.warnings, "waited_seconds": waited})
        write_atomically(self.folder.result_file, to_json(self._result))

    def save_interrupted(self) -> bool:
        """Save a result without scores, and return whether the run had come far enough to have one."""
        self._offer_leader()
        if self._saved is None:
            return False
        task = self.task
        result = self._unscored(self._saved.prompt)
        if self._search and self._saved.unfinished == STEPS and not task.stages_classify:
            standings = self._standings or self._search.selection.standings(CANDIDATES)
            leader = task.chosen.get(standings[0].prompt) or task.predictor(standings[0].prompt)
            result = result.model_copy(update={"candidates": finalists(task, leader, self._listed(standings), {})})
        self.save_result(result.model_copy(update={"stop_reason": "interrupted"}))
        return True

    def close(self) -> None:
        self.tracker.finish(self._result)

    def _listed(self, standings: list[Standing]) -> list[Standing]:
        return self._search.candidates.listed(standings) if self._search else standings

    def _unscored(self, prompt: str) -> Result:
        task = self.task
        search = self._search
        return Result(
            prompt=prompt,
            per_input=bool(self._saved and self._saved.policy),
            queries=task.budget.queries,
            steps=search.history.step if search else len(self.folder.steps()),
            seconds=task.deadline.seconds,
            tokens=task.budget.stage_tokens + task.budget.tokens if counts_tokens(task) else None,
            stop_reason=search.stop_reason if search else "minutes" if task.searches else "steps",
            metrics={},
            baselines={"empty": None, "manual": None},
            manual_prompt=task.settings.task.manual,
            init_prompt=task.init.text if task.init else None,
            template=task.template.text() if task.settings.search.layouts else None,
            needed_queries=self._needed_queries,
            candidates=[Candidate(prompt=prompt, reward=0.0, examples=0)],
        )

    def _export(self, predictor: Predictor, text: str | None = None) -> Export:
        """`text` names a prompt that varies from row to row."""
        prompt = predictor.prompt
        text = prompt.text if text is None else text
        fields = {"task": self.task.settings.task.kind, "columns": self.folder.manifest().columns, "prompt": text}
        fields |= {"template": prompt.template.text(text), "source_template": prompt.template.text()}
        return Export.model_validate(fields | prompt.exported() | self.task.exported(predictor))

    def _offer(self, stage: str | None, predictor: Predictor, text: str | None = None) -> None:
        """Save a predictor as prompt.json. A resumed run repeats its stages, and keeps what a later one had saved."""
        if self._saved and self._saved.unfinished not in self._stages_done:
            rank = LATER_STAGES.get(stage, 0)
            if rank == 0 or rank < LATER_STAGES.get(self._saved.unfinished, 0):
                return
        export = self._export(predictor, text).model_copy(update={"unfinished": stage})
        with holding():
            self.folder.write_prompt(export)
            self._saved = export

    def _offer_leader(self) -> None:
        """The steps' best guess is saved only in a run whose stages gave no classifier."""
        if self._search and not self.task.stages_classify:
            standings = self._standings or self._search.selection.standings(1)
            best = standings[0].prompt
            text = self._listed(standings)[0].prompt.text
            self._offer(STEPS, self.task.chosen.get(best) or self.task.predictor(best), text)

    def _save_checkpoint(self, search: Search) -> None:
        with holding():
            save_checkpoint(self.folder.checkpoints, search.history.step, search.checkpoint())

    @contextmanager
    def _progress(self, title: str) -> Iterator[Progress]:
        """Before there is a search to report on, the progress follows the queries."""
        budget = self.task.budget
        progress = Progress(title, self.task.show_progress, self._fraction(), quiet_at_first=not self._search)
        budget.on_spend = None if self._search else lambda: progress.show(self._fraction())
        try:
            yield progress
        finally:
            budget.on_spend = None
            progress.close()

    def _fraction(self) -> float:
        return self.task.budget.fraction_used(self._search.history.step if self._search else 0)

    def _warn_of_few_steps(self, search: Search) -> None:
        steps = SHORT_SEARCH * search.settings.prompts * self.task.minibatches.size
        least = (self.task.budget.paced_from[0] + steps + search.selection.reserved) / (1 - search.settings.race)
        self._needed_queries = 100 * math.ceil(least / 100)
        self.task.warn(
            f"budget.{search.stop_reason} allowed only {counted(search.history.step, 'learning step')}, so the prompt "
            f"was sampled rather than learned. {SHORT_SEARCH} steps need about budget.queries={self._needed_queries}."
        )
