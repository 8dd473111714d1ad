"""`task=generate`, and what it shares with the other kinds of task that judge generated text."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from promptopt.data.examples import Example, Splits
from promptopt.data.loading import Loaded
from promptopt.data.table import Table
from promptopt.errors import UserError
from promptopt.runs.export import Export, GenerationExport
from promptopt.settings import DataSettings, Settings, TaskSettings
from promptopt.tasks.base import EvalRequest, Plan, Task, ToScore
from promptopt.tasks.generation.data import load

if TYPE_CHECKING:
    import torch

    from promptopt.heads.frozen import FrozenLM
    from promptopt.predictor import Predictor
    from promptopt.prompts.prompt import PromptSource
    from promptopt.tasks.generation.judge import Judge, JudgePlan


class GeneratingTask(Task):
    """A kind of task in which the task LM writes an output for each row, and a judge scores it."""

    generates = True
    # The `load` of the kind's own data.py.
    load_rows = staticmethod(load)
    # The default template for a model that only continues text.
    continuing_template = "{text} {prompt} {mask}"
    # Whether an output ends with its first sentence.
    first_sentence = False
    # The budget's entry for the queries that climbing may take, if the task climbs.
    climbing: str | None = None
    # Whether a run goes on when the judge fails on a baseline.
    excuses_baselines = False

    def read(
        self, data: DataSettings, task: TaskSettings, tables: Mapping[str, Table] | None, test_is_enough: bool
    ) -> Loaded:
        return self.load_rows(data, task, self.slots(task), tables, test_is_enough)

    @abstractmethod
    def plan_judge(self, settings: TaskSettings, splits: Splits, revisions: Mapping[str, str]) -> JudgePlan: ...

    def open_judge(self, spec: GenerationExport, device: torch.device) -> Judge:
        """The judge that an exported predictor needs to pick the best of several outputs. By default it picks none."""
        from promptopt.tasks.generation.judge import Judge

        return Judge()

    def references(self, rows: Sequence[Example]) -> list[str]:
        """Outputs like those that the task LM should write, from which their length and their end are set."""
        return []

    def wanted_start(self, row: Example) -> str:
        """The text that climbing makes the task LM likely to write."""
        return row.reference

    def plan(self, settings: Settings, splits: Splits, revisions: Mapping[str, str]) -> Plan:
        from promptopt.tasks.generation.plan import plan_generation

        return plan_generation(self, settings, splits, revisions)

    def check_export(self, export: Export, path: Path) -> None:
        if export.generation is None:
            raise UserError(f"{path} needs `generation`, which says how outputs are written.")

    def open(self, export: Export, prompt: PromptSource, lm: FrozenLM | None, device: torch.device) -> Predictor:
        from promptopt.tasks.generation.predictor import TextGenerator
        from promptopt.tasks.generation.question import Generation

        spec = export.generation
        assert spec is not None
        return TextGenerator(
            prompt, Generation(lm() if lm else None, spec, self.open_judge(spec, device), self.first_sentence)
        )

    def predictors(self, request: EvalRequest) -> Iterator[ToScore]:
        from promptopt.tasks.generation.evaluating import predictors

        return map(ToScore, predictors(self, request))


class Generate(GeneratingTask):
    """Writing outputs that are compared with references, such as the answers to questions."""

    climbing = "climbing to an answer"
    takes_instructions = True

    def check(self, settings: Settings) -> None:
        super().check(settings)
        if settings.task.metric in ("accuracy", "macro_f1"):
            raise UserError(f"task.metric={settings.task.metric} is for classification. Try exact_match.")

    def slots(self, settings: TaskSettings) -> list[str]:
        if not (slots := super().slots(settings)):
            raise UserError("task.template needs {text}, or another column's name, for the input.")
        return slots

    def plan_judge(self, settings: TaskSettings, splits: Splits, revisions: Mapping[str, str]) -> JudgePlan:
        from promptopt.tasks.generation.overlap import OverlapJudge

        return OverlapJudge(settings.metric)

    def references(self, rows: Sequence[Example]) -> list[str]:
        return [row.reference for row in rows]
