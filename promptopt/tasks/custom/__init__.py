"""`task=custom`: the reward is a function that the user wrote."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from promptopt.data.examples import Splits
from promptopt.errors import UserError
from promptopt.settings import Settings, TaskSettings
from promptopt.tasks.custom.data import load
from promptopt.tasks.generation import GeneratingTask

if TYPE_CHECKING:
    from promptopt.tasks.generation.judge import JudgePlan


class Custom(GeneratingTask):
    """Any reward of the prompt, the row and, if it asks for it, the task LM's output."""

    load_rows = staticmethod(load)
    own_keys = ("reward",)
    # The user's function may well fail on an empty prompt, which should not cost them the run.
    excuses_baselines = True

    def check(self, settings: Settings) -> None:
        super().check(settings)
        if not settings.task.reward:
            raise UserError("task=custom needs task.reward=file.py:function.")

    def plan_judge(self, settings: TaskSettings, splits: Splits, revisions: Mapping[str, str]) -> JudgePlan:
        from promptopt.tasks.custom.reward import CustomReward

        return CustomReward(str(settings.reward))
