"""The search loop: sample prompts, score them with the frozen task LM, and update the adaptor."""

from collections.abc import Generator, Sequence
from itertools import product
from typing import TYPE_CHECKING

import numpy as np
import torch

from promptopt.interrupts import holding
from promptopt.learners import Learner, learning_rate
from promptopt.policy.instruction_policy import InstructionPolicy
from promptopt.prompts.words import Vocabulary
from promptopt.runs.checkpoints import Checkpoint
from promptopt.runs.records import StepLog
from promptopt.search.candidates import Candidates, Snapshots
from promptopt.search.instructions import Instructions
from promptopt.search.sampling import generator
from promptopt.search.selection import Selection
from promptopt.search.state import History, State
from promptopt.tensors import under, with_prefix

if TYPE_CHECKING:
    from promptopt.tasks.task import Task

# Checkpoints hold the evaluator's replies under this prefix.
REPLIES = "replies"


class Search:
    """It takes the steps of one run, and its `selection` picks the result afterwards."""

    def __init__(self, task: "Task", learner: type[Learner], saved: Checkpoint | None = None) -> None:
        """Without a checkpoint, the task has been set up, and now proposes a vocabulary."""
        self.task = task
        self.settings = task.settings.search
        self.history = History()
        vocabulary = self._restore_task(saved) if saved else self._propose()
        self.candidates = self._candidates(vocabulary, learner.needs_values)
        self.learner = learner(self.candidates.policy, task.settings.learner)
        self.selection = Selection(self.candidates)
        self.stop_reason = "minutes"
        if saved:
            self.learner.restore(saved.tensors)
            self.candidates.restore(saved.tensors)
        else:
            task.budget.restart_pace()

    def steps(self) -> Generator[StepLog]:
        """Take steps until only the part of the budget that is kept for selection is left."""
        task = self.task
        history = self.history
        while True:
            self.selection.validate_if_due()

            # Sample.
            random = generator(task.settings.seed, "step", history.step)
            rows = task.minibatches[history.step]
            texts, rollout = self.candidates.sample(rows, random)
            texts += self.candidates.rivals()
            prompts = [task.prompt(text) for text in texts]
            if self.settings.shared:
                queries = list(product(prompts, rows))
            else:
                queries = list(zip(prompts, rows * self.settings.prompts, strict=True))
            cost = task.evaluator.cost(task.objective.question, queries)
            if reason := task.budget.limit_reached(history, cost + self.selection.reserved):
                self.stop_reason = reason
                return

            with holding():
                # Score. This is the gradient boundary: text goes out, and plain numbers come back.
                replies = task.evaluator.ask_step(task.objective, queries)
                progress = task.budget.progress(history.step)
                rewards, shaped = task.rewards(replies.reshape(-1, len(rows), replies.shape[1]), rows, progress)

                # Update.
                elapsed = task.budget.since_first_step(progress)
                rate = learning_rate(self.learner.settings, elapsed, history.plateaus)
                self.learner.set_rate(rate)
                own = torch.tensor(shaped[: self.settings.prompts].tolist())
                loss = self.learner.update(rollout, own, progress, random)

                plateau = self.learner.settings.plateau_steps
                history.record(texts, self._by_prompt(rewards), cost, plateau, task.objective.is_estimate)
                yield self._log(texts, rewards, rollout.entropies, loss, rate)

    def checkpoint(self) -> Checkpoint:
        budget = self.task.budget
        prompts, replies = self.task.evaluator.state(self.task.objective.question)
        state = State(
            choices=self.task.choices,
            history=self.history,
            queries=budget.queries,
            seconds=budget.deadline.seconds,
            tokens=budget.tokens,
            paced_from=budget.paced_from,
            scored_prompts=[prompt.text for prompt in prompts],
        )
        tensors = self.learner.state() | self.candidates.policy.constants() | self.candidates.state()
        return Checkpoint(state.model_dump_json(), tensors | with_prefix(REPLIES, replies))

    def _propose(self) -> Vocabulary | None:
        task = self.task
        prompt = task.settings.prompt
        if prompt.is_instruction:
            return None
        task.budget.restart_pace()
        vocabulary = task.propose() if self.settings.propose and not prompt.fluent else task.shortlist.vocabulary()
        if (prompt.init or prompt.required) and not prompt.fluent:
            vocabulary = task.shortlist.favouring(vocabulary, prompt.init or "")
        task.choices.pieces = list(vocabulary.pieces)
        return vocabulary

    def _restore_task(self, saved: Checkpoint) -> Vocabulary | None:
        task = self.task
        state = State.model_validate_json(saved.state)
        self.history = state.history
        task.budget.restore(state)
        task.set_up(state.choices)
        if prompts := [task.prompt(text) for text in state.scored_prompts]:
            task.evaluator.restore(task.objective.question, prompts, under(REPLIES, saved.tensors))
        if task.settings.prompt.is_instruction:
            return None
        return task.shortlist.vocabulary(state.choices.pieces, saved.tensors.get("prior"))

    def _candidates(self, vocabulary: Vocabulary | None, value_head: bool) -> Candidates:
        """Build the policy. Without a vocabulary, it writes instructions."""
        task = self.task
        settings = task.settings
        if vocabulary is None:
            random = generator(settings.seed, "init")
            backbone = task.shortlist.backbone
            policy = InstructionPolicy(backbone, task.parts(), settings.policy_lm, settings.prompt, random, value_head)
            return Instructions(task, policy, self.history)
        kind = Snapshots if settings.prompt.mode == "per_input" else Candidates
        return kind(task, task.shortlist.policy(vocabulary, value_head), self.history)

    def _by_prompt(self, rewards: np.ndarray) -> list[float]:
        """Return each prompt's reward, with no credit for having met an easy row."""
        if rewards.ndim > 1:
            means = rewards.mean(-1)
            rewards = means.mean(1) if self.settings.shared else (means - means.mean(0) + means.mean()).ravel()
        return list(rewards.tolist())

    def _log(
        self, texts: Sequence[str], rewards: np.ndarray, entropies: torch.Tensor, loss: float | None, rate: float
    ) -> StepLog:
        best = self.selection.leader()
        return StepLog(
            step=self.history.step,
            queries=self.task.budget.queries,
            seconds=self.task.deadline.seconds,
            reward=float(rewards.mean()),
            best_reward=best.reward,
            best_prompt=best.prompt.text,
            entropy=entropies.mean().item(),
            distinct=len(set(texts)),
            loss=loss,
            lr=rate if self.learner.trains else None,
        )
