"""`task=multilabel`: each text has any number of the labels."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from promptopt.data.examples import Splits
from promptopt.data.loading import Loaded
from promptopt.data.table import Table
from promptopt.errors import UserError
from promptopt.models.checks import gives_states
from promptopt.runs.export import Export
from promptopt.settings import DataSettings, Settings, TaskSettings
from promptopt.tasks.base import EvalRequest, Plan, Task, ToScore
from promptopt.tasks.classification.checks import check_head, check_head_settings
from promptopt.tasks.multilabel.data import load

if TYPE_CHECKING:
    import torch

    from promptopt.heads.frozen import FrozenLM
    from promptopt.predictor import Predictor
    from promptopt.prompts.prompt import PromptSource


class MultiLabel(Task):
    """Multi-label classification, always with a fitted head."""

    own_keys = ("descriptions", "question")

    def check(self, settings: Settings) -> None:
        super().check(settings)
        check_head_settings(settings)
        if not gives_states(settings.task_lm.url) or settings.task.verbalizer != "fitted" or not settings.search.shared:
            raise UserError(
                "task=multilabel needs a local task LM, task.verbalizer=fitted and one prompt for all rows."
            )

    def check_export(self, export: Export, path: Path) -> None:
        check_head(export, path)
        if export.head is None or set(export.thresholds or ()) != set(export.labels):
            raise UserError(f"{path} needs a `head`, and `thresholds` for each of its `labels`.")
        if wrong := [least for least in (export.thresholds or {}).values() if not 0 <= least <= 1]:
            raise UserError(
                f"In {path}, `thresholds` has {wrong[0]:g}. Each is a probability from 0 to 1, such as 0.5."
            )

    def read(
        self, data: DataSettings, task: TaskSettings, tables: Mapping[str, Table] | None, test_is_enough: bool
    ) -> Loaded:
        return load(data, task, self.slots(task), tables, test_is_enough)

    def plan(self, settings: Settings, splits: Splits, revisions: Mapping[str, str]) -> Plan:
        from promptopt.tasks.multilabel.plan import plan_multilabel

        return plan_multilabel(settings, splits.labels, revisions)

    def open(self, export: Export, prompt: PromptSource, lm: FrozenLM | None, device: torch.device) -> Predictor:
        from promptopt.heads.exporting import open_head
        from promptopt.prompts.prompt import Prompt
        from promptopt.tasks.multilabel.predictor import Tagger

        assert lm is not None and export.thresholds is not None
        head = open_head(export, Prompt(prompt.text, prompt.template), lm, device)
        return Tagger(prompt, head, {label: export.thresholds[label] for label in export.labels})

    def predictors(self, request: EvalRequest) -> Iterator[ToScore]:
        from promptopt.tasks.multilabel.plan import predictors

        return predictors(request)
