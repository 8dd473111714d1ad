"""The search: sample prompts, score them, update the adaptor, and in the end pick the best."""

from collections.abc import Generator, Iterator, Sequence
from itertools import product

import numpy as np
import torch

from promptopt.data.examples import Example
from promptopt.interrupts import holding
from promptopt.learners import LEARNERS
from promptopt.learners.base import under, with_prefix
from promptopt.learners.schedules import learning_rate
from promptopt.policy.policy import Rollout
from promptopt.runs.checkpoints import Checkpoint
from promptopt.runs.records import StepLog
from promptopt.search.problem import Problem
from promptopt.search.sampling import generator
from promptopt.search.state import History, State
from promptopt.search.successive_halving import Standing, race
from promptopt.tasks.interface import Pair

# A policy that brings no new pair for this many steps has nothing left to offer.
IDLE_STEPS = 25
VALIDATION_EXAMPLES = 512


class Search:
    def __init__(self, problem: Problem, checkpoint: Checkpoint | None = None) -> None:
        self.settings = problem.settings
        self.budget = problem.budget()
        if checkpoint is None:
            self.setup, prior, self.scorer = problem.set_up(self.budget)
            self.problem = problem.laid_out(self.setup.template)
            self.history = History()
            self.budget.paced_from = (self.budget.queries, self.budget.seconds)
        else:
            state = State.model_validate_json(checkpoint.state)
            self.setup, self.history, prior = state.setup, state.history, checkpoint.tensors.get("prior")
            self.budget.carry_on_from(state.queries, state.seconds, state.tokens)
            self.budget.paced_from = state.paced_from
            self.problem = problem.laid_out(self.setup.template)
            self.scorer = self.problem.scorer(self.setup, self.budget)
            self.scorer.restore(state.scored_prompts, under("scorer", checkpoint.tensors))
        self.policy = problem.policy(problem.vocabulary(self.setup.pieces, prior))
        self.learner = LEARNERS[self.settings.learner.name](self.policy, self.settings.learner)
        if checkpoint is not None:
            self.learner.restore(checkpoint.tensors)
        self.selector = self.problem.selector(self.scorer)
        self.verdict = self.problem.verdict(self.selector)
        self.stop_reason = "interrupted"
        self._raced: list[Standing] = []
        self._validation = problem.dev[: min(VALIDATION_EXAMPLES, self.budget.nominal // 4)]

    def steps(self) -> Generator[StepLog]:
        """Take steps until the part of the budget that is not kept for selection runs out."""
        search, history = self.settings.search, self.history
        while True:
            if not search.race and history.step >= history.validated_step + search.validate_every:
                self._validate()
            random = generator(self.settings.seed, "step", history.step)
            examples = self.problem.minibatches[history.step]
            prompts, rollout = self._sample(examples, random)
            pairs = self._pairs(prompts, examples)
            cost = self.scorer.pair_cost(pairs)
            if reason := self._reason_to_stop(cost):
                self.stop_reason = reason
                return
            with holding():
                # The gradient boundary: text goes out, and plain floats come back.
                scores = self.scorer.pair_scores(pairs).reshape(search.prompts, len(examples), -1)
                progress = self.budget.progress(history.step, search.race)
                rewards, taught = self.problem.step_rewards(self.scorer, scores, examples, progress)
                stepped = self.budget.since_first_step(progress, search.race)
                rate = learning_rate(self.settings.learner, stepped, history.plateaus)
                self.learner.set_rate(rate)
                loss = self.learner.update(rollout, torch.tensor(taught.tolist()), progress, random)
                history.record(prompts, self._by_prompt(rewards), cost, self.settings.learner.plateau_steps)
                (best,) = self._leaders(1)
                yield StepLog(
                    step=history.step,
                    queries=self.budget.queries,
                    seconds=self.budget.seconds,
                    reward=float(rewards.mean()),
                    best_reward=best.reward,
                    best_prompt=best.prompt,
                    entropy=rollout.entropies.mean().item(),
                    distinct=len(set(prompts)),
                    loss=loss,
                    lr=rate if self.learner.trains else None,
                )

    def select(self) -> Iterator[None]:
        """Settle the standings, yielding after each round of the race."""
        if self.settings.search.race:
            yield from self._race()
        else:
            self._validate()
        standings = self.standings(None)
        best = self.verdict.decide(standings[0].prompt)
        first = next((each for each in standings if each.prompt == best), Standing(best, 0.0, 0))
        self._raced = [first, *(each for each in standings if each is not first)]

    def standings(self, count: int | None) -> list[Standing]:
        """The best prompts, by the best evidence that there is so far."""
        return self._raced[:count] or self._leaders(count)

    def _leaders(self, count: int | None) -> list[Standing]:
        history = self.history
        if history.validated:
            ranked = sorted(history.validated.items(), key=lambda item: item[1], reverse=True)[:count]
            return [Standing(prompt, reward, len(self._validation)) for prompt, (_, reward) in ranked]
        return [
            Standing(prompt, history.tallies[prompt].estimate, len(self.scorer.known(prompt)[0]))
            for prompt in history.ranking()[:count]
        ] or [Standing(self._greedy(), 0.0, 0)]

    def checkpoint(self) -> Checkpoint:
        prompts, scores = self.scorer.state()
        state = State(
            setup=self.setup,
            history=self.history,
            queries=self.budget.queries,
            seconds=self.budget.seconds,
            tokens=self.budget.tokens,
            paced_from=self.budget.paced_from,
            scored_prompts=prompts,
        )
        tensors = self.learner.state() | with_prefix("scorer", scores)
        if self.policy.vocabulary.prior is not None:
            tensors["prior"] = self.policy.vocabulary.prior
        return Checkpoint(state.model_dump_json(), tensors)

    def _sample(self, examples: Sequence[Example], random: torch.Generator) -> tuple[list[str], Rollout]:
        search = self.settings.search
        return self.policy.sample(search.prompts * (1 if search.shared else len(examples)), random)

    def _pairs(self, prompts: Sequence[str], examples: Sequence[Example]) -> list[Pair]:
        """In the order [prompts, examples]. Unless they are shared, each example has prompts of its own."""
        if self.settings.search.shared:
            return list(product(prompts, examples))
        return list(zip(prompts, [*examples] * self.settings.search.prompts, strict=True))

    def _by_prompt(self, rewards: np.ndarray) -> list[float]:
        """Each prompt's reward, with no credit for meeting an easy input."""
        if rewards.ndim > 1:
            means = rewards.mean(-1)
            rewards = means.mean(1) if self.settings.search.shared else (means - means.mean(0) + means.mean()).ravel()
        return list(rewards.tolist())

    def _entrants(self) -> list[str]:
        """Best guess first. Fresh samples matter when there were few steps or none."""
        fresh, _ = self.policy.sample(self.settings.search.prompts, generator(self.settings.seed, "race"))
        ranking, init = self.history.ranking(), self.settings.prompt.init
        seeded = self.setup.seeded if init is None else [init, *self.setup.seeded]
        return list(dict.fromkeys([*ranking[:1], self._greedy(), *seeded, *ranking, *fresh]))

    def _race(self) -> Iterator[None]:
        problem, share = self.problem, self.settings.search.race
        queries = self.budget.left() - self.verdict.cost
        if self.stop_reason not in ("queries", "minutes", "tokens"):  # a short search gets a race to match
            queries = min(queries, self.budget.queries * share / (1 - share))
        entrants, first = self._entrants(), problem.first_heat
        for standings in race(entrants, problem.train, problem.dev, self.selector, int(queries), first):
            self._raced = standings
            yield

    def _reason_to_stop(self, cost: int) -> str | None:
        limits, share = self.settings.budget, self.settings.search.race
        history, budget = self.history, self.budget
        kept = self.verdict.cost + (0 if share else len(self._validation))
        reached = {
            "steps": limits.steps and history.step >= limits.steps,
            "queries": budget.queries + cost + kept > (1 - share) * budget.max_queries,
            "minutes": budget.seconds > (1 - share) * budget.max_seconds,
            "tokens": budget.tokens + budget.tokens_for(cost + kept) > (1 - share) * budget.max_tokens,
            "patience": limits.patience and history.step - history.best_trend_step >= limits.patience,
            "exhausted": history.idle_steps >= IDLE_STEPS,
        }
        return next((reason for reason, met in reached.items() if met), None)

    def _greedy(self) -> str:
        return self.policy.sample(1, None)[0][0]

    def _validate(self) -> None:
        """The paper's selection: the greedy prompt is scored on dev."""
        prompt, examples, selector = self._greedy(), self._validation, self.selector
        room = self.budget.max_queries - self.budget.queries - self.verdict.cost
        with holding():
            if examples and prompt not in self.history.validated and selector.cost([prompt], examples) <= room:
                (scores,) = selector.scores([prompt], examples)
                merit = self.problem.merit(selector, scores, examples)
                self.history.validated[prompt] = (merit, selector.task.reward(scores, examples))
            self.history.validated_step = self.history.step
