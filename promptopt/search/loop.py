"""The search: sample prompts, score them, update the adaptor, and in the end pick the best."""

from collections.abc import Generator, Iterator

import torch

from promptopt.interrupts import holding
from promptopt.learners import LEARNERS
from promptopt.learners.base import under, with_prefix
from promptopt.learners.schedules import learning_rate
from promptopt.runs.checkpoints import Checkpoint
from promptopt.runs.records import StepLog
from promptopt.search.answers import Answer
from promptopt.search.layout import choose_layout
from promptopt.search.problem import Problem
from promptopt.search.race import Standing, race
from promptopt.search.sampling import generator
from promptopt.search.state import History, State
from promptopt.search.verdict import Verdict
from promptopt.tasks.metrics import accuracy

# A policy that brings no new pair for this many steps has nothing left to offer.
IDLE_STEPS = 25
VALIDATION_EXAMPLES = 512


class Search:
    def __init__(self, problem: Problem, checkpoint: Checkpoint | None = None) -> None:
        self.settings = problem.settings
        self.budget = problem.budget()
        if checkpoint is None:
            template = choose_layout(problem, self.budget) if self.settings.search.layouts else None
            self.problem = problem.laid_out(template)
            self.setup, prior, self.scorer = self.problem.set_up(self.budget)
            self.setup.template = template
            self.history = History()
        else:
            state = State.model_validate_json(checkpoint.state)
            self.setup, self.history, prior = state.setup, state.history, checkpoint.tensors.get("prior")
            self.budget.carry_on_from(state.queries, state.seconds)
            self.problem = problem.laid_out(self.setup.template)
            self.scorer = self.problem.scorer(self.setup, self.budget)
            self.scorer.restore(state.scored_prompts, under("scorer", checkpoint.tensors))
        self.policy = problem.policy(problem.vocabulary(self.setup.pieces, prior))
        self.learner = LEARNERS[self.settings.learner.name](self.policy, self.settings.learner)
        if checkpoint is not None:
            self.learner.restore(checkpoint.tensors)
        self.verdict = Verdict(self.problem, self.scorer)
        # The answers that the verdict chose, by prompt.
        self.answers: dict[str, Answer] = {}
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
            prompts, rollout = self.policy.sample(search.prompts, random)
            examples = self.problem.minibatches[history.step]
            cost = self.scorer.cost(prompts, examples)
            if reason := self._reason_to_stop(cost):
                self.stop_reason = reason
                return
            with holding():
                # The gradient boundary: text goes out, and plain floats come back.
                rewards = self.scorer.rewards(prompts, examples).tolist()
                progress = min(1.0, self.budget.fraction_used(history.step, search.race) / (1 - search.race))
                rate = learning_rate(self.settings.learner, progress, history.plateaus)
                self.learner.set_rate(rate)
                loss = self.learner.update(rollout, torch.tensor(rewards), progress, random)
                history.record(prompts, rewards, cost, self.settings.learner.plateau_steps)
                (best,) = self.standings(1)
                yield StepLog(
                    step=history.step,
                    queries=self.budget.queries,
                    seconds=self.budget.seconds,
                    reward=sum(rewards) / len(rewards),
                    best_reward=best.reward,
                    best_prompt=best.prompt,
                    entropy=rollout.entropies.mean().item(),
                    distinct=len(set(prompts)),
                    loss=loss,
                    lr=rate if self.learner.trains else None,
                )

    def select(self) -> Iterator[None]:
        """Settle the standings and the best prompt's answer, yielding after each round of the race."""
        if self.settings.search.race:
            yield from self._race()
        else:
            self._validate()
        standings = self.standings(None)
        answers = self.verdict.decide(standings[0].prompt)
        best = next(iter(answers))
        first = next((each for each in standings if each.prompt == best), Standing(best, 0.0, 0))
        self._raced, self.answers = [first, *(each for each in standings if each is not first)], answers

    def standings(self, count: int | None) -> list[Standing]:
        """The best prompts, by the best evidence that there is so far."""
        history = self.history
        if self._raced:
            return self._raced[:count]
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
            scored_prompts=prompts,
        )
        tensors = self.learner.state() | with_prefix("scorer", scores)
        if self.policy.vocabulary.prior is not None:
            tensors["prior"] = self.policy.vocabulary.prior
        return Checkpoint(state.model_dump_json(), tensors)

    def _race(self) -> Iterator[None]:
        share, init = self.settings.search.race, self.settings.prompt.init
        queries = self.budget.left() - self.verdict.cost
        if self.stop_reason not in ("queries", "minutes"):  # a short search gets a race to match
            queries = min(queries, self.budget.queries * share / (1 - share))
        # Fresh samples matter when there were few steps or none.
        fresh, _ = self.policy.sample(self.settings.search.prompts, generator(self.settings.seed, "race"))
        ranking = self.history.ranking()
        seeded = self.setup.seeded if init is None else [init, *self.setup.seeded]
        entrants = list(dict.fromkeys([*ranking[:1], self._greedy(), *seeded, *ranking, *fresh]))
        first = 2 * min(self.problem.minibatches.size, 24)
        for standings in race(entrants, self.problem.train, self.problem.dev, self.scorer, int(queries), first):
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
            "patience": limits.patience and history.step - history.best_trend_step >= limits.patience,
            "exhausted": history.idle_steps >= IDLE_STEPS,
        }
        return next((reason for reason, met in reached.items() if met), None)

    def _greedy(self) -> str:
        return self.policy.sample(1, None)[0][0]

    def _validate(self) -> None:
        """The paper's selection: the greedy prompt is scored on dev."""
        prompt, examples, task = self._greedy(), self._validation, self.scorer.task
        room = self.budget.max_queries - self.budget.queries - self.verdict.cost
        with holding():
            if examples and self.scorer.cost([prompt], examples) <= room:
                (scores,) = self.scorer.scores([prompt], examples)
                right = accuracy(task.calibrated(scores, examples).argmax(1), task.truth(examples))
                self.history.validated[prompt] = (right, task.reward(scores, examples))
            self.history.validated_step = self.history.step
