"""`prompt.mode=per_input`: the policy reads each input, so the candidates are adaptors from several steps."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from promptopt.data.examples import Example
from promptopt.policy.backbone import Backbone, find_backbone
from promptopt.policy.policy import Rollout, WordPolicy
from promptopt.prompts.prompt import Prompt, PromptSource, Template
from promptopt.runs.export import Export
from promptopt.runs.records import CANDIDATES
from promptopt.search.candidates import Candidates
from promptopt.search.successive_halving import Standing
from promptopt.tensors import under, with_prefix

# Beside the newest and the best on dev, at most this many adaptors are kept, evenly spread over the run.
SNAPSHOTS = 4
WRITING_BATCH = 32
# The result lists the prompts that are written for this many dev rows.
SHOWN_INPUTS = 32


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
    template, stored = template or Template.unchecked(export.source_template), export.policy
    if stored is None:
        return Prompt(export.prompt, template)
    backbone = Backbone(find_backbone(stored.policy_lm.name, stored.policy_lm.revision), device)
    return PerInputPrompt(export.prompt, template, WordPolicy.from_export(backbone, **dict(stored)))


class Snapshots(Candidates):
    """The candidates of a per-input run: copies of the policy as it was at several steps."""

    policy: WordPolicy

    @cached_property
    def _kept(self) -> dict[int, PerInputPrompt]:
        return {}

    def sample(self, rows: Sequence[Example], random: torch.Generator) -> tuple[list[str], Rollout]:
        self.greedy()
        return self.policy.sample(self.settings.prompts, random, _inputs(rows, self.problem.template))

    def greedy(self) -> PromptSource:
        """Keep the adaptor as it is now, and drop those that are no longer needed."""
        step, stride, validated = self.history.step, self.settings.validate_every, self.history.validated
        while step // stride >= SNAPSHOTS:
            stride *= 2
        best = max(validated, key=validated.__getitem__, default=None)
        for old in [old for old, each in self._kept.items() if old % stride and each.text != best]:
            del self._kept[old]
        return self._keep(step, self.policy.weights())

    def named(self, text: str) -> PromptSource:
        return next((each for each in self._kept.values() if each.text == text), super().named(text))

    def entrants(self) -> list[PromptSource]:
        newest, older = self.greedy(), [self._kept[step] for step in sorted(self._kept, reverse=True)]
        return list(dict.fromkeys([newest, *older, *filter(None, [self.problem.init])]))

    def unranked(self, count: int | None) -> list[Standing]:
        return [Standing(self.greedy(), self.history.trend, 0)]

    def listed(self, standings: Sequence[Standing]) -> list[Standing]:
        """The prompts that the best adaptor writes most often, each with the number of its rows."""
        best = standings[0]
        if best.prompt == self.problem.init:
            return [best]
        written = Counter(best.prompt.for_rows(self.problem.context.dev[:SHOWN_INPUTS]))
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
        self._kept[step] = PerInputPrompt(name, self.problem.template, self.policy.with_weights(weights))
        return self._kept[step]


def _inputs(rows: Sequence[Example], template: Template) -> list[str]:
    return [row.text(template.slots or ["text"]) for row in rows]
