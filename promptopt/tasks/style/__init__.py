"""`task=style`: the prompt makes the task LM rewrite a text in another style."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from promptopt.data.examples import Example, Splits
from promptopt.errors import UserError
from promptopt.runs.export import GenerationExport
from promptopt.settings import Settings, TaskSettings
from promptopt.tasks.generation import GeneratingTask
from promptopt.tasks.style.data import load

if TYPE_CHECKING:
    import torch

    from promptopt.tasks.generation.judge import Judge, JudgePlan

START_WORDS = 3


class Style(GeneratingTask):
    """Style transfer without parallel data (Deng et al. 2022)."""

    load_rows = staticmethod(load)
    own_keys = ("target", "source", "judge")
    # The quotes lead a model that only continues text to rewrite it.
    continuing_template = '{prompt} "{text}" "{mask}"'
    first_sentence = True
    # Beside sampling and judging, a likelihood costs next to nothing.
    climbing = "climbing to a rewrite"

    def check(self, settings: Settings) -> None:
        super().check(settings)
        task = settings.task
        if not task.target:
            raise UserError("task=style needs task.target: the wanted style, as the data or task.judge labels it.")
        if task.source == task.target:
            raise UserError(f"task.source and task.target are both {task.target!r}, so there is nothing to change.")

    def slots(self, settings: TaskSettings) -> list[str]:
        if (slots := super().slots(settings)) != ["text"]:
            raise UserError("For style transfer, {text} must be the only slot for data in task.template.")
        return slots

    def plan_judge(self, settings: TaskSettings, splits: Splits, revisions: Mapping[str, str]) -> JudgePlan:
        from promptopt.tasks.style.plan import plan_style

        return plan_style(settings, splits.styles, revisions)

    def open_judge(self, spec: GenerationExport, device: torch.device) -> Judge:
        from promptopt.tasks.style.plan import exported_reward

        return exported_reward(spec.style, device) if spec.style else super().open_judge(spec, device)

    def wanted_start(self, row: Example) -> str:
        """A rewrite that starts as its input does tends to keep the content."""
        return " ".join(row.fields["text"].split()[:START_WORDS])
