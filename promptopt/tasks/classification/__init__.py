"""`task=classify`: the prompt makes the task LM name the label of a text."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from promptopt.data.examples import Splits
from promptopt.data.loading import Loaded, load_splits, load_test
from promptopt.data.table import Table
from promptopt.errors import UserError
from promptopt.prompts.template import Template
from promptopt.runs.folder import RunFolder
from promptopt.runs.records import Export
from promptopt.settings import DataSettings, Settings, TaskSettings
from promptopt.tasks.base import EvalRequest, Plan, Task

if TYPE_CHECKING:
    import torch

    from promptopt.models.interface import TaskLM
    from promptopt.predictor import Predictor
    from promptopt.prompts.prompt import PromptSource
    from promptopt.runs.report.run_page import Section


class Classify(Task):
    """Single-label classification."""

    own_keys = ("words", "reward")
    paper_recipe = "paper"

    def check(self, settings: Settings) -> None:
        if not settings.search.shared:
            raise UserError("prompt.mode=per_input and search.shared=false are for task=style, generate and custom.")

    def check_export(self, export: Export, path: Path) -> None:
        Template.parse(export.source_template)
        if len(export.labels) < 2:
            raise UserError(f"{path} needs two `labels` or more.")

    def read(
        self, data: DataSettings, task: TaskSettings, tables: Mapping[str, Table] | None, test_is_enough: bool
    ) -> Loaded:
        slots = self.slots(task)
        return load_test(data, task, slots) if test_is_enough else load_splits(data, task, slots, tables)

    def plan(self, settings: Settings, splits: Splits, revisions: Mapping[str, str]) -> Plan:
        from promptopt.tasks.classification.plan import plan_classification

        return plan_classification(settings, splits.labels)

    def open(self, export: Export, prompt: PromptSource, lm: TaskLM | None, device: torch.device) -> Predictor:
        from promptopt.tasks.classification.predictor import exported_classifier

        assert lm is not None
        return exported_classifier(export, prompt, lm)

    def predictors(self, request: EvalRequest) -> Iterator[Predictor]:
        from promptopt.tasks.classification.evaluating import predictors

        return predictors(request)

    def report_section(self, folder: RunFolder, words: Mapping[str, Sequence[str]]) -> Section | None:
        from promptopt.tasks.classification.report import section

        return section(folder.predictions(), words)
