"""`task=classify`: the prompt makes the task LM name the label of a text."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from promptopt.data.examples import Splits
from promptopt.data.loading import Loaded
from promptopt.data.table import Table
from promptopt.errors import UserError
from promptopt.models.checks import gives_states
from promptopt.prompts.template import Template
from promptopt.runs.export import Export
from promptopt.runs.folder import RunFolder
from promptopt.settings import DataSettings, Settings, TaskSettings
from promptopt.tasks.base import EvalRequest, Plan, Task
from promptopt.tasks.classification.checks import check_head
from promptopt.tasks.classification.data import load

if TYPE_CHECKING:
    import torch

    from promptopt.models.interface import TaskLM
    from promptopt.predictor import Predictor
    from promptopt.prompts.prompt import PromptSource
    from promptopt.runs.report.run_page import Section


FEWEST_EXAMPLES = 6


class Classify(Task):
    """Single-label classification."""

    own_keys = ("words", "reward", "descriptions")
    takes_instructions = True

    def implied(self, content: Mapping[str, Any], experiment: str | None) -> dict[str, str]:
        """`task.verbalizer=auto` fits a head, unless the task LM or another setting calls for label words."""
        task, local = content["task"], gives_states(content["task_lm"]["url"])
        if task["verbalizer"] == "auto":
            search = content["search"]
            for_words = (
                task["calibrate"] != "auto" or task["reward"] or search["layouts"] or _too_few(search["examples"])
            )
            for_words = for_words or search["objective"] != "brier" or not search["lenient_start"]
            paper = experiment in ("paper", "paper_style")
            for_words = for_words or content["prompt"]["style"] == "instruction"
            return {"task.verbalizer": "fitted" if local and not (for_words or paper) else "words"}
        return {"experiment": "fitted"} if task["verbalizer"] == "fitted" and experiment is None else {}

    def check(self, settings: Settings) -> None:
        if not settings.search.shared:
            raise UserError("prompt.mode=per_input and search.shared=false are for task=style, generate and custom.")
        if settings.task.verbalizer == "fitted":
            if settings.task.reward or settings.search.layouts:
                raise UserError("task.reward and search.layouts are for task.verbalizer=words, and not `fitted`.")
            if _too_few(settings.search.examples):
                raise UserError(f"Leave-one-out needs search.examples={FEWEST_EXAMPLES} or more.")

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
            return plan_instructed(settings, splits.labels)
        return plan_classification(settings, splits.labels, revisions=revisions)

    def open(self, export: Export, prompt: PromptSource, lm: TaskLM | None, device: torch.device) -> Predictor:
        from promptopt.tasks.classification.fitted.predictor import exported_head
        from promptopt.tasks.classification.instructed.predictor import ReplyClassifier, SaidLabel
        from promptopt.tasks.classification.predictor import exported_words

        assert lm is not None
        if export.reply:
            words = {label: export.words[label] for label in export.labels}
            return ReplyClassifier.of(prompt, SaidLabel(lm, words, export.reply.max_new_tokens))
        return exported_head(export, prompt, lm, device) if export.head else exported_words(export, prompt, lm)

    def predictors(self, request: EvalRequest) -> Iterator[Predictor]:
        from promptopt.tasks.classification.evaluating import predictors
        from promptopt.tasks.classification.instructed.plan import reply_classifiers

        return reply_classifiers(request) if request.settings.prompt.is_instruction else predictors(request)

    def onnx_writer(self, export: Export) -> Callable[[Export, Predictor, Path], None] | None:
        from promptopt.tasks.classification.onnx_export import write_onnx

        slots = [part for part in Template.unchecked(export.source_template).parts if part.is_slot]
        return write_onnx if len(slots) == 3 and not (export.reply or export.endpoint) else None

    def report_section(self, folder: RunFolder, words: Mapping[str, Sequence[str]]) -> Section | None:
        from promptopt.tasks.classification.report import section

        return section(folder.predictions(), folder.predictions(folder.training_predictions_file), words)


def _too_few(examples: object) -> bool:
    return examples in range(FEWEST_EXAMPLES)
