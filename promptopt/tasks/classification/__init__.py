"""`task=classify`: the prompt makes the task LM name the label of a text."""

from __future__ import annotations

import logging
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from promptopt.data.examples import Splits
from promptopt.data.loading import Loaded, load_splits
from promptopt.data.table import Table
from promptopt.errors import UserError
from promptopt.models.checks import gives_states
from promptopt.prompts.template import Template
from promptopt.runs.export import Export
from promptopt.runs.folder import RunFolder
from promptopt.settings import DataSettings, Settings, TaskSettings
from promptopt.tasks.base import EvalRequest, Plan, Task

if TYPE_CHECKING:
    import torch

    from promptopt.models.interface import TaskLM
    from promptopt.predictor import Predictor
    from promptopt.prompts.prompt import PromptSource
    from promptopt.runs.report.run_page import Section

log = logging.getLogger(__name__)

# A run keeps a sample of at most this many unlabelled rows.
KEPT_UNLABELLED = 2000
FEWEST_EXAMPLES = 6


class Classify(Task):
    """Single-label classification."""

    own_keys = ("words", "reward")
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
            if not gives_states(settings.task_lm.url):
                raise UserError("task.verbalizer=fitted needs a local model's hidden states. Set it to `words`.")
            if settings.task.reward or settings.search.layouts:
                raise UserError("task.reward and search.layouts are for task.verbalizer=words, and not `fitted`.")
            if _too_few(settings.search.examples):
                raise UserError(f"Leave-one-out needs search.examples={FEWEST_EXAMPLES} or more.")

    def check_export(self, export: Export, path: Path) -> None:
        Template.parse(export.source_template)
        if len(export.labels) < 2:
            raise UserError(f"{path} needs two `labels` or more.")
        if head := export.head:
            if (head.labels, head.template) != (export.labels, export.template):
                raise UserError(
                    f"In {path}, `head` was fitted for another prompt or other `labels`. "
                    "Undo the edit, or remove `head` to use the label words alone."
                )
            for matrix in (head.weights, head.embedder.weights if head.embedder else head.weights):
                if not len(matrix) == len(head.bias) == len(export.labels) or len(set(map(len, matrix))) > 1:
                    raise UserError(f"In {path}, `head` needs a bias and a row of weights for each of the `labels`.")

    def read(
        self, data: DataSettings, task: TaskSettings, tables: Mapping[str, Table] | None, test_is_enough: bool
    ) -> Loaded:
        slots = self.slots(task)
        if task.verbalizer == "words" and data.unlabelled and not test_is_enough:
            log.warning("data.unlabelled has no effect, because only task.verbalizer=fitted uses it.")
        wanted = data if task.verbalizer == "fitted" else data.model_copy(update={"unlabelled": None})
        loaded = load_splits(wanted, task, slots, tables, test_is_enough)
        rows = loaded.splits.unlabelled if task.verbalizer == "fitted" else ()
        kept = random.Random(data.seed).sample(list(rows), min(len(rows), KEPT_UNLABELLED))
        return replace(loaded, splits=replace(loaded.splits, unlabelled=kept))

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

    def report_section(self, folder: RunFolder, words: Mapping[str, Sequence[str]]) -> Section | None:
        from promptopt.tasks.classification.report import section

        return section(folder.predictions(), words)


def _too_few(examples: object) -> bool:
    return examples in range(FEWEST_EXAMPLES)
