"""`promptopt eval` for the kinds of task that generate text."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from promptopt.data.examples import Example
from promptopt.data.files import matching_lines
from promptopt.data.table import ReadOptions
from promptopt.predictor import Advance, Evaluation, Predictor, ignore
from promptopt.prompts.prompt import Pair, Prompt, PromptSource
from promptopt.search.per_input import exported_prompt
from promptopt.tasks.base import EvalRequest
from promptopt.tasks.generation import GeneratingTask
from promptopt.tasks.generation.plan import plan_generation
from promptopt.tasks.generation.predictor import TextGenerator

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class ReadyMade(TextGenerator):
    """Outputs that were written elsewhere, one for each row."""

    written: list[str]

    def outputs(self, pairs: Sequence[Pair], advance: Advance) -> list[str]:
        return self.written

    def evaluate(self, rows: Sequence[Example], split: str, advance: Advance = ignore) -> Evaluation:
        return replace(super().evaluate(rows, split, advance), prompt=None)


def predictors(task: GeneratingTask, request: EvalRequest) -> Iterator[Predictor]:
    settings, written = request.settings, None
    if request.outputs:
        options = ReadOptions(encoding=settings.data.encoding)
        written = matching_lines(request.outputs, len(request.rows), f"{request.split} rows", options)
        for warning in options.remarks.warnings:
            log.warning(warning)
    plan = plan_generation(task, settings, request.splits, request.revisions, writes=written is None)
    texts = [""] if written is not None else request.prompts or [export.prompt for export in request.exports]
    prompts: list[PromptSource] = [Prompt(text, plan.template) for text in texts]
    for text in texts:
        plan.check_room(Prompt(text, plan.template), request.rows[0])
    if written is None and request.prompts is None:
        if request.exports[0].policy:
            prompts = [exported_prompt(request.exports[0], plan.device, plan.template)]
        if request.changed("task_lm", "name"):
            prompts.append(Prompt("", plan.template))
    with plan.generation() as generation:
        for prompt in prompts:
            yield TextGenerator(prompt, generation) if written is None else ReadyMade(prompt, generation, written)
            if plan.lm:
                plan.lm.usage.report(log.warning)
