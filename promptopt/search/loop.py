"""The search loop: sample prompts, score them with the frozen task LM, and update the adaptor."""

from collections.abc import Generator, Sequence

import numpy as np
import torch

from promptopt.data.examples import Example
from promptopt.interrupts import holding
from promptopt.learners import Learner, learning_rate
from promptopt.runs.records import StepLog
from promptopt.search.candidates import Candidates
from promptopt.search.evaluator import Query, grid
from promptopt.search.reading import Reading
from promptopt.search.sampling import generator
from promptopt.search.selection import Selection


class Search:
    """The steps of one run. starting.py builds it, and its `selection` picks the result afterwards."""

    def __init__(self, candidates: Candidates, learner: Learner, reading: Reading) -> None:
        self.candidates, self.learner, self.selection = candidates, learner, Selection(candidates, reading)
        self.problem, self.history, self.settings = candidates.problem, candidates.history, candidates.settings
        self.evaluator, self.budget = self.problem.context.evaluator, self.problem.context.budget
        self.stop_reason = "interrupted"

    def steps(self) -> Generator[StepLog]:
        """Take steps until only the part of the budget that is kept for selection is left."""
        problem, history, budget, race = self.problem, self.history, self.budget, self.settings.race
        while True:
            self.selection.validate_if_due()

            # Sample.
            random = generator(self.candidates.seed, "step", history.step)
            rows = problem.context.minibatches[history.step]
            texts, rollout = self.candidates.sample(rows, random)
            texts += self.candidates.rivals()
            queries = self._queries(texts, rows)
            cost = self.evaluator.cost(problem.objective.question, queries)
            if reason := budget.limit_reached(history, cost + self.selection.reserved, self.selection.share):
                self.stop_reason = reason
                return

            with holding():
                # Score. This is the gradient boundary: text goes out, and plain numbers come back.
                replies = self.evaluator.ask_step(problem.objective, queries)
                progress = budget.progress(history.step, race)
                rewards = problem.step_rewards(replies.reshape(-1, len(rows), replies.shape[1]), rows, progress)

                # Update.
                rate = learning_rate(self.learner.settings, budget.since_first_step(progress, race), history.plateaus)
                self.learner.set_rate(rate)
                own = torch.tensor(rewards.shaped[: self.settings.prompts].tolist())
                loss = self.learner.update(rollout, own, progress, random)

                plateau, cheap = self.learner.settings.plateau_steps, problem.objective.is_estimate
                history.record(texts, self._by_prompt(rewards.raw), cost, plateau, cheap)
                yield self._log(texts, rewards.raw, rollout.entropies, loss, rate)

    def _queries(self, texts: Sequence[str], rows: Sequence[Example]) -> list[Query]:
        """In the order [prompts, rows]. Unless they are shared, each row has prompts of its own."""
        prompts = [self.problem.prompt(text) for text in texts]
        if self.settings.shared:
            return grid(prompts, rows)
        return list(zip(prompts, [*rows] * self.settings.prompts, strict=True))

    def _by_prompt(self, rewards: np.ndarray) -> list[float]:
        """Each prompt's reward, with no credit for having met an easy row."""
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
            queries=self.budget.queries,
            seconds=self.budget.total_seconds,
            reward=float(rewards.mean()),
            best_reward=best.reward,
            best_prompt=best.prompt.text,
            entropy=entropies.mean().item(),
            distinct=len(set(texts)),
            loss=loss,
            lr=rate if self.learner.trains else None,
        )
