"""What the search samples at each step, and what it chooses among in the end."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from promptopt.data.examples import Example
from promptopt.policy.backbone import Backbone, find_backbone
from promptopt.policy.policy import Policy, Rollout, WordPolicy
from promptopt.prompts.prompt import Prompt, PromptSource, Template
from promptopt.runs.export import Export
from promptopt.runs.records import CANDIDATES
from promptopt.search.sampling import generator
from promptopt.search.state import History
from promptopt.tensors import under, with_prefix

if TYPE_CHECKING:
    from promptopt.tasks.task import Task

# Beside the newest and the best on dev, at most this many adaptors are kept, evenly spread over the run.
SNAPSHOTS = 4
WRITING_BATCH = 32
# With a prompt for each input, the result lists those of this many dev rows.
SHOWN_INPUTS = 32


@dataclass(frozen=True)
class Standing:
    """A prompt has this reward, measured on this many rows."""

    prompt: PromptSource
    reward: float = 0.0
    examples: int = 0


class Candidates:
    """These are the prompts of a run that learns one prompt for all inputs."""

    def __init__(self, task: "Task", policy: Policy, history: History) -> None:
        self.task = task
        self.policy = policy
        self.history = history
        self.settings = task.settings.search
        self.seed = task.settings.seed

    def sample(self, rows: Sequence[Example], random: torch.Generator) -> tuple[list[str], Rollout]:
        """Unless prompts are shared, each row gets its own."""
        return self.policy.sample(self.settings.prompts * (1 if self.settings.shared else len(rows)), random)

    def rivals(self) -> list[str]:
        """Return prompts that the policy did not write. This step scores them, and the learner never sees them."""
        return []

    def greedy(self) -> PromptSource:
        return self.task.prompt(self.policy.sample(1, None)[0][0])

    def named(self, text: str) -> PromptSource:
        """Return the candidate that the history stores under this text."""
        return self.task.prompt(text)

    def entrants(self) -> list[PromptSource]:
        """Return those of successive halving, best guess first. Fresh samples matter after few steps or none."""
        fresh, _ = self.policy.sample(self.settings.prompts, generator(self.seed, "race"))
        ranking = self.history.ranking()
        init = [self.task.init.text] if self.task.init else []
        texts = [*ranking[:1], self.greedy().text, *init, *self.task.choices.seeded, *ranking, *fresh]
        return [self.named(text) for text in dict.fromkeys(texts)]

    def by_steps(self, count: int | None) -> list[Standing]:
        """Return the sampled prompts that did best in their steps."""
        standings = []
        for prompt in map(self.task.prompt, self.history.ranking(count)):
            rows, _ = self.task.evaluator.known(self.task.objective.question, prompt)
            standings.append(Standing(prompt, self.history.tallies[prompt.text].estimate, len(rows)))
        return standings

    def unranked(self, count: int | None) -> list[Standing]:
        """Return the best guess at the result before any selection."""
        return self.by_steps(count) or [Standing(self.greedy())]

    def listed(self, standings: list[Standing]) -> list[Standing]:
        """Return the prompts that the result lists."""
        return standings

    def state(self) -> dict[str, Tensor]:
        return {}

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        return None


@dataclass(frozen=True)
class PerInputPrompt:
    """A `PromptSource` that gives each row the greedy prompt of a policy that has read it."""

    text: str
    template: Template
    policy: WordPolicy = field(compare=False)

    def for_rows(self, rows: Sequence[Example]) -> list[Prompt]:
        inputs = _inputs(rows, self.template)
        batches = (inputs[start : start + WRITING_BATCH] for start in range(0, len(inputs), WRITING_BATCH))
        return [Prompt(text, self.template) for batch in batches for text in self.policy.sample(1, None, batch)[0]]

    def exported(self) -> dict[str, Any]:
        return {"policy": self.policy.exported()}


def exported_prompt(export: Export, device: torch.device, template: Template | None = None) -> PromptSource:
    """The prompt that an export holds, or the policy that writes its prompts. `template` replaces its own."""
    template = template or Template.unchecked(export.source_template)
    stored = export.policy
    if stored is None:
        return Prompt(export.prompt, template)
    backbone = Backbone(find_backbone(stored.policy_lm.name, stored.policy_lm.revision), device)
    return PerInputPrompt(export.prompt, template, WordPolicy.from_export(backbone, **dict(stored)))


class Snapshots(Candidates):
    """With `prompt.mode=per_input`, the candidates are copies of the policy as it was at several steps."""

    policy: WordPolicy

    @cached_property
    def _kept(self) -> dict[int, PerInputPrompt]:
        return {}

    def sample(self, rows: Sequence[Example], random: torch.Generator) -> tuple[list[str], Rollout]:
        self.greedy()
        return self.policy.sample(self.settings.prompts, random, _inputs(rows, self.task.template))

    def greedy(self) -> PromptSource:
        """Keep the adaptor as it is now, and drop those that are no longer needed."""
        step = self.history.step
        stride = self.settings.validate_every
        validated = self.history.validated
        while step // stride >= SNAPSHOTS:
            stride *= 2
        best = max(validated, key=validated.__getitem__, default=None)
        for old in [old for old, each in self._kept.items() if old % stride and each.text != best]:
            del self._kept[old]
        return self._keep(step, self.policy.weights())

    def named(self, text: str) -> PromptSource:
        return next((each for each in self._kept.values() if each.text == text), super().named(text))

    def entrants(self) -> list[PromptSource]:
        newest = self.greedy()
        older = [self._kept[step] for step in sorted(self._kept, reverse=True)]
        return list(dict.fromkeys([newest, *older, *filter(None, [self.task.init])]))

    def unranked(self, count: int | None) -> list[Standing]:
        return [Standing(self.greedy(), self.history.trend, 0)]

    def listed(self, standings: list[Standing]) -> list[Standing]:
        """The prompts that the best adaptor writes most often, each with the number of its rows."""
        best = standings[0]
        if best.prompt == self.task.init:
            return [best]
        written = Counter(best.prompt.for_rows(self.task.dev[:SHOWN_INPUTS]))
        return [Standing(prompt, best.reward, count) for prompt, count in written.most_common(CANDIDATES)]

    def state(self) -> dict[str, Tensor]:
        groups = (with_prefix(f"snapshots.{step}", each.policy.weights()) for step, each in self._kept.items())
        return {name: tensor for group in groups for name, tensor in group.items()}

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        saved = under("snapshots", tensors)
        for step in sorted({int(name.partition(".")[0]) for name in saved}):
            self._keep(step, under(str(step), saved))

    def _keep(self, step: int, weights: Mapping[str, Tensor]) -> PerInputPrompt:
        name = f"(the adaptor of step {step})"
        self._kept[step] = PerInputPrompt(name, self.task.template, self.policy.with_weights(weights))
        return self._kept[step]


def _inputs(rows: Sequence[Example], template: Template) -> list[str]:
    return [row.text(template.slots or ["text"]) for row in rows]
