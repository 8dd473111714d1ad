"""A search, run to its end in a folder: its steps with their log and checkpoints, and then its selection."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import closing

import torch
from torch import Tensor

from promptopt.errors import ServerDown
from promptopt.interrupts import holding
from promptopt.progress import Progress
from promptopt.runs.checkpoints import save_checkpoint
from promptopt.runs.folder import RunFolder
from promptopt.runs.formatting import counted
from promptopt.runs.trackers import Tracker
from promptopt.search.budget import SPENT
from promptopt.search.loop import Search
from promptopt.search.starting import checkpoint

# A run with fewer learning steps than this gets a warning, which names the budget for a short search.
FEWEST_STEPS = 3
SHORT_SEARCH = 10


class Searching:
    """It drives a search, and keeps the folder's log and checkpoints up to date."""

    def __init__(self, search: Search, folder: RunFolder, on_checkpoint: Callable[[], object]) -> None:
        self.search, self.folder, self._on_checkpoint = search, folder, on_checkpoint
        self.context, self.settings = search.problem.context, search.problem.context.settings
        # If the budget allowed hardly any steps, the queries that a short search would need.
        self.needed_queries: int | None = None
        self._saved_at = time.monotonic()
        folder.drop_steps_after(search.history.step)
        for warning in folder.lost_steps(search.history.step):
            self.context.warn(warning)

    def run(self, tracker: Tracker) -> None:
        search = self.search
        tensors = {name: tensor.detach() for name, tensor in search.learner.policy.adaptor.named_parameters()}
        before, first_step = {name: tensor.clone() for name, tensor in tensors.items()}, search.history.step
        tracker.start(tensors)
        with closing(Progress("Searching", self.context.show_progress, self._fraction())) as progress:
            try:
                with closing(search.steps()) as steps:
                    for step in steps:
                        self.folder.append_step(step)
                        tracker.log_step(step, tensors)
                        progress.show(self._fraction(), f"reward {step.reward:.1f}, best {step.best_prompt!r:.80}")
                        if time.monotonic() - self._saved_at >= self.settings.run.checkpoint_seconds:
                            self.save()
                            self._on_checkpoint()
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
            self.context.warn(
                f"These trainable tensors never changed: {', '.join(names)}. "
                "Either every prompt had the same reward, or learner.lr is too small."
            )

    def _warn_of_few_steps(self) -> None:
        search = self.search
        steps = SHORT_SEARCH * search.settings.prompts * self.context.minibatches.size
        least = (search.budget.paced_from[0] + steps + search.selection.reserved) / (1 - search.settings.race)
        self.needed_queries = 100 * math.ceil(least / 100)
        self.context.warn(
            f"budget.{search.stop_reason} allowed only {counted(search.history.step, 'learning step')}, so the prompt "
            f"was sampled rather than learned. {SHORT_SEARCH} steps need about budget.queries={self.needed_queries}."
        )
