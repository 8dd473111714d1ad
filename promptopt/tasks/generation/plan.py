"""From settings to a run that generates text. Everything that can be checked without weights is checked first."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch

from promptopt.data.examples import Example, Splits
from promptopt.errors import UserError
from promptopt.models.encoding import MAX_WORD_TOKENS
from promptopt.models.interface import LMPlan
from promptopt.models.plans import plan_lm
from promptopt.pretrained import pick_device
from promptopt.prompts.prompt import Template
from promptopt.runs.export import GenerationExport
from promptopt.search.context import Context
from promptopt.search.problem import Problem
from promptopt.search.reading import Reading
from promptopt.search.reporting import Reporting
from promptopt.search.stages import Course
from promptopt.search.state import Setup
from promptopt.settings import Settings
from promptopt.tasks.base import Need, Plan, Workload
from promptopt.tasks.generation import GeneratingTask
from promptopt.tasks.generation.judge import JudgePlan
from promptopt.tasks.generation.problem import GenerationProblem, GenerationReading
from promptopt.tasks.generation.question import Generation

log = logging.getLogger(__name__)

# A model that follows instructions takes them first.
INSTRUCTED_TEMPLATE = "{prompt} {text} {mask}"
INSTRUCTION_TEMPLATE = "{prompt}\n\nInput: {text}\nOutput: {mask}"
SCORED_CHARACTERS = 64


@dataclass(frozen=True)
class GenerationPlan(Plan):
    """The task LM, the template, the decoding and the judge of a run that generates text."""

    task: GeneratingTask
    settings: Settings
    device: torch.device
    judge: JudgePlan
    spec: GenerationExport

    @property
    def revisions(self) -> dict[str, str]:
        return self.judge.revisions | super().revisions

    def needs(self, splits: Splits) -> list[Need]:
        return Need.for_init(self.settings.prompt, Reporting.rows_of(splits, self.settings.data)["dev"])

    def workload(self, splits: Splits) -> Workload:
        task, rows = self.settings.task, Reporting.rows_of(splits, self.settings.data)
        baselines = 2 + (task.manual is not None) + (self.settings.prompt.init is not None)
        final = sum(map(len, rows.values())) + baselines * len(rows.get("test") or rows["dev"])
        return Workload(final, task.samples * task.groups, self.spec.max_new_tokens)

    @contextmanager
    def load(self, context: Context, journal: Path | None = None) -> Iterator[Course]:
        with self.generation(journal) as generation:

            def search(setup: Setup | None) -> tuple[Problem, Reading]:
                problem = GenerationProblem(self.task, generation, self.template, self._scorable, context, setup)
                return problem, GenerationReading(problem)

            yield Course(search, fingerprint=generation.lm.fingerprint() if generation.lm else None)

    @contextmanager
    def generation(self, journal: Path | None = None) -> Iterator[Generation]:
        judge = self.judge.load(self.device)
        with self.lm.load(self.max_length, journal) if self.lm else nullcontext() as lm:
            yield Generation(lm, self.spec, judge, self.task.first_sentence, self.settings.task.groups)

    def _scorable(self, output: str) -> str | None:
        """The start of an output, as the task LM would write it; or None if it cannot give its likelihood."""
        if not (self.lm and self.lm.can.score_any_word):
            return None
        spaced = " {mask}" in self.template.text() and not self.lm.can.chat
        text = (" " if spaced else "") + output.strip()[:SCORED_CHARACTERS]
        while self.lm.token_count(text) > MAX_WORD_TOKENS // 2:
            text = text[:-1]
        try:
            self.lm.word_key(text)
        except UserError:  # The tokenizer does not know its letters.
            return None
        return text


def plan_generation(
    task: GeneratingTask, settings: Settings, splits: Splits, revisions: Mapping[str, str], writes: bool = True
) -> GenerationPlan:
    """Without `writes`, only the judge is planned."""
    given, judge = settings.task, task.plan_judge(settings.task, splits, revisions)
    if not judge.needs_outputs:
        log.info("The reward has no `outputs` parameter, so no task LM is used.")
    writes = writes and judge.needs_outputs
    lm = plan_lm(settings.task_lm, settings.device, settings.cache, settings.workers) if writes else None
    if lm and not lm.can.generate:
        raise UserError(
            f"{settings.task_lm.name} is a masked model, which cannot generate text. "
            "Set task_lm=distilgpt2, flan-t5-small or smollm2-instruct, or another task_lm.name."
        )
    row = [*splits.train, *splits.test][0]
    source = given.template or (INSTRUCTION_TEMPLATE if settings.prompt.is_instruction else None)
    template = _template(source, task.continuing_template, lm, row)
    for slot in template.slots or (["text"] if settings.prompt.mode == "per_input" else []):
        if slot not in row.fields:
            columns = f"Its columns are {', '.join(row.fields)}." if row.fields else "Set data.train."
            raise UserError(f"The data has no column for {{{slot}}}. {columns} See data.text and task.template.")
    references, longest = task.references(splits.train), given.max_new_tokens
    if lm and references and longest is None:
        longest = 2 + 5 * max(map(lm.token_count, sorted(references, key=len)[-20:])) // 4
    # Stopping at a line break would cut short the references that hold one.
    stop = "" if template.stop == "\n" and any("\n" in each for each in references) else template.stop
    spec = GenerationExport(
        task=given.kind,
        samples=given.samples,
        top_k=given.top_k,
        stop=stop if given.stop is None else given.stop,
        max_new_tokens=longest,
        lowercase=given.lowercase,
        seed=settings.seed,
    )
    limit = settings.task_lm.max_length
    max_length = lm.input_limit(max(longest or 2 * limit, MAX_WORD_TOKENS)) if lm else limit
    return GenerationPlan(lm, template, max_length, task, settings, pick_device(settings.device), judge, spec)


def _template(given: str | None, continuing: str, lm: LMPlan | None, row: Example) -> Template:
    if lm is None:
        return Template.unchecked("{prompt}")
    if not row.fields and not given:
        return Template.unchecked("{prompt}{mask}")
    template = Template.parse(given or (INSTRUCTED_TEMPLATE if lm.can.follow_instructions else continuing), True)
    template.for_causal()  # This refuses a slot after the answer.
    return template
