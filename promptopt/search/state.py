"""All of a search's state that is not a tensor. It is stored in checkpoints."""

import heapq

from pydantic import BaseModel

from promptopt.models.model import Precision

# How fast the trend follows the steps' rewards. Cheap steps have so few rows that it must be slower.
TREND_RATE = 0.15
CHEAP_TREND_RATE = 0.04
# A run of cheap steps keeps the tallies of only this many prompts.
KEPT_TALLIES = 256


class Choices(BaseModel):
    """These were settled before the first step."""

    words: dict[str, list[str]] = {}
    calibrate: bool = False
    precision: Precision = "fp32"
    # That of the steps' estimates, where it is lower.
    estimate_precision: Precision | None = None
    # The vocabulary, which replay refers to by position. None stands for every token that the settings allow.
    pieces: list[str] | None = None
    # Prompts that have a place in successive halving, however the search goes.
    seeded: list[str] = []
    # The template, if the search chose it.
    template: str | None = None
    # Whether the steps of an instruction are rewarded by the labels' probabilities, and not by the reply.
    by_probabilities: bool = False


class Tally(BaseModel):
    """How a prompt did against the others in its steps, and how those were doing at the time."""

    lead: float = 0.0
    steps: int = 0
    level: float = 0.0

    @property
    def estimate(self) -> float:
        # One minibatch is largely luck, so a lead is shrunk towards none.
        return self.level + self.lead / (self.steps + 1)


class History(BaseModel):
    """What the steps so far have found. Prompts are stored by their text."""

    step: int = 0
    tallies: dict[str, Tally] = {}
    # The running mean of the steps' rewards.
    trend: float = 0.0
    best_trend: float | None = None
    best_trend_step: int = 0
    # How often the trend has gone `learner.plateau_steps` steps without a new best.
    plateaus: int = 0
    idle_steps: int = 0
    # Without successive halving: each greedy prompt's validation score and reward on dev.
    validated: dict[str, tuple[float, float]] = {}
    validated_step: int = 0

    def record(
        self, prompts: list[str], rewards: list[float], new_pairs: int, plateau_steps: int, cheap: bool = False
    ) -> None:
        rate = CHEAP_TREND_RATE if cheap else TREND_RATE
        self.step += 1
        self.idle_steps = 0 if new_pairs else self.idle_steps + 1
        mean = sum(rewards) / len(rewards)
        self.trend += max(rate, 1 / self.step) * (mean - self.trend)
        # The first steps' trend is too noisy to be a mark to beat.
        if self.best_trend is None or self.trend > self.best_trend or self.step * rate < 1:
            self.best_trend = self.trend
            self.best_trend_step = self.step
        elif (self.step - self.best_trend_step) % plateau_steps == 0:
            self.plateaus += 1
        for prompt, reward in dict(zip(prompts, rewards, strict=True)).items():
            tally = self.tallies.setdefault(prompt, Tally())
            tally.lead += reward - mean
            tally.steps += 1
            tally.level = self.trend
        if cheap:
            self.tallies = {prompt: self.tallies[prompt] for prompt in self.ranking(KEPT_TALLIES)}

    def ranking(self, count: int | None = None) -> list[str]:
        """The best prompts, best first."""
        return heapq.nlargest(count or len(self.tallies), self.tallies, lambda prompt: self.tallies[prompt].estimate)


class State(BaseModel):
    """The JSON part of a checkpoint."""

    choices: Choices
    history: History
    queries: int
    seconds: float
    tokens: int = 0
    paced_from: tuple[int, float] = (0, 0.0)
    scored_prompts: list[str]
