"""`task=classify`: the prompt makes the task LM name the label of a text."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from promptopt.data.examples import Splits
from promptopt.data.loading import Loaded
from promptopt.data.table import Table
from promptopt.errors import UserError
from promptopt.prompts.prompt import Template
from promptopt.runs.export import Export
from promptopt.settings import DataSettings, Settings, TaskSettings
from promptopt.tasks.base import EvalRequest, OnnxRequest, Plan, Task, ToScore
from promptopt.tasks.classification.checks import check_head, check_head_settings
from promptopt.tasks.classification.data import load

if TYPE_CHECKING:
    import torch

    from promptopt.heads.frozen import FrozenLM
    from promptopt.predictor import Predictor
    from promptopt.prompts.prompt import PromptSource


class Classify(Task):
    """Single-label classification."""

    own_keys = ("words", "reward", "descriptions", "question")
    takes_instructions = True

    def check(self, settings: Settings) -> None:
        if not settings.search.shared:
            raise UserError("prompt.mode=per_input and search.shared=false are for task=style, generate and custom.")
        if settings.task.verbalizer == "fitted" and (settings.task.reward or settings.search.layouts):
            raise UserError("task.reward and search.layouts are for task.verbalizer=words, and not `fitted`.")
        check_head_settings(settings)

    def check_export(self, export: Export, path: Path) -> None:
        check_head(export, path)

    def read(
        self, data: DataSettings, task: TaskSettings, tables: Mapping[str, Table] | None, test_is_enough: bool
    ) -> Loaded:
        return load(data, task, self.slots(task), tables, test_is_enough)

    def plan(self, settings: Settings, splits: Splits, revisions: Mapping[str, str]) -> Plan:
        from promptopt.tasks.classification.instructed.plan import plan_instructed
        from promptopt.tasks.classification.plan import plan_classification

        if settings.prompt.is_instruction:
            return plan_instructed(settings, splits.labels, revisions)
        return plan_classification(settings, splits.labels, revisions=revisions)

    def open(self, export: Export, prompt: PromptSource, lm: FrozenLM | None, device: torch.device) -> Predictor:
        from promptopt.heads.exporting import open_head
        from promptopt.prompts.prompt import Prompt
        from promptopt.tasks.classification.fitted.classifier import HeadClassifier
        from promptopt.tasks.classification.instructed.predictor import ReplyClassifier, SaidLabel
        from promptopt.tasks.classification.predictor import exported_words

        assert lm is not None
        if export.reply:
            words = {label: export.words[label] for label in export.labels}
            return ReplyClassifier.of(prompt, SaidLabel(lm(), words, export.reply.max_new_tokens, lm.plan.usage))
        if export.head:
            own = Prompt(prompt.text, prompt.template)
            return HeadClassifier(own, export.labels, open_head(export, own, lm, device))
        return exported_words(export, prompt, lm())

    def predictors(self, request: EvalRequest) -> Iterator[ToScore]:
        from promptopt.tasks.classification.evaluating import predictors
        from promptopt.tasks.classification.instructed.plan import reply_classifiers

        return (
            map(ToScore, reply_classifiers(request)) if request.settings.prompt.is_instruction else predictors(request)
        )

    def onnx_writer(self, export: Export) -> Callable[[OnnxRequest, Path], None] | None:
        from promptopt.tasks.classification.onnx_export import write_onnx

        slots = [part for part in Template.unchecked(export.source_template).parts if part.is_slot]
        return write_onnx if len(slots) == 3 and not (export.reply or export.endpoint) else None
