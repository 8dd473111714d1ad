"""From settings to a generation task. Everything that can be checked without weights is checked first."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from promptopt.data.examples import Example, Splits
from promptopt.errors import UserError
from promptopt.models.encoding import MAX_WORD_TOKENS
from promptopt.models.interface import Decoding, LMPlan, TaskLM
from promptopt.models.plans import plan_lm
from promptopt.pretrained import pick_device
from promptopt.prompts.template import Template
from promptopt.runs.records import GenerationExport
from promptopt.settings import Settings, TaskSettings
from promptopt.tasks.custom.reward import CustomReward
from promptopt.tasks.generation.overlap import OverlapReward
from promptopt.tasks.generation.question import Generation, Reward, Writer
from promptopt.tasks.interface import fill_in
from promptopt.tasks.style.plan import StylePlan, plan_style

log = logging.getLogger(__name__)

# A model that only continues text is led to rewrite it by the quotes (Deng et al. 2022), and to answer by the
# prompt. One that follows instructions takes them first.
CONTINUING_STYLE, CONTINUING = '{prompt} "{text}" "{mask}"', "{text} {prompt} {mask}"
INSTRUCTED = "{prompt} {text} {mask}"
SCORED_CHARACTERS = 64


@dataclass(frozen=True)
class GenerationPlan:
    settings: Settings
    device: torch.device
    # None for a custom reward that takes no outputs, and for outputs that are ready-made.
    lm: LMPlan | None
    template: Template
    reward: StylePlan | Reward
    spec: GenerationExport
    max_length: int

    @property
    def revisions(self) -> dict[str, str]:
        judges = self.reward.revisions if isinstance(self.reward, StylePlan) else {}
        return judges | ({"task_lm": self.lm.revision} if self.lm else {})

    def check_room(self, prompt: str, example: Example) -> None:
        if self.lm:
            self.lm.check_room(fill_in(self.template, prompt, example), self.max_length)

    def scorable(self, output: str) -> str | None:
        """The start of an output, as the task LM would write it; or None if it cannot give its likelihood."""
        if not (self.lm and self.lm.can.score_any_word):
            return None
        spaced = " {mask}" in self.template.text() and not self.lm.can.chat
        text = " " * spaced + output.strip()[:SCORED_CHARACTERS]
        while self.lm.token_count(text) > MAX_WORD_TOKENS // 2:
            text = text[:-1]
        try:
            self.lm.word_key(text)
        except UserError:  # the tokenizer does not know its letters
            return None
        return text

    def exported(self, task: Generation) -> dict[str, Any]:
        """The export's fields, but for the prompt."""
        model = self.lm.exported() if self.lm else {"kind": "none", "task_lm": "", "revision": None}
        style = self.reward.exported(task.judge) if isinstance(self.reward, StylePlan) else None
        found = {"generation": self.spec.model_copy(update={"style": style}), "source_template": self.template.text()}
        return model | found | {"max_length": self.max_length}

    @contextmanager
    def load(self, journal: Path | None = None) -> Iterator[Generation]:
        judge = self.reward.load(self.device) if isinstance(self.reward, StylePlan) else self.reward
        with ExitStack() as stack:
            lm = stack.enter_context(self.lm.load(self.max_length, journal)) if self.lm else None
            writer = writer_for(lm, self.template, self.spec) if lm else None
            yield Generation(writer, judge, self.spec.samples, self.settings.task.groups)


def writer_for(lm: TaskLM, template: Template, spec: GenerationExport) -> Writer:
    decoding = Decoding(spec.top_k, spec.stop, spec.max_new_tokens, first_sentence=spec.task == "style")
    return Writer(lm, template.for_causal(), decoding, spec.lowercase, spec.seed)


def plan_generation(
    settings: Settings, splits: Splits, revisions: Mapping[str, str], writes: bool = True
) -> GenerationPlan:
    """`revisions` pins the judges that a run used. Without `writes`, only the judges are planned."""
    task = settings.task
    assert task.kind != "classify"
    reward = _reward(task, splits, revisions)
    if isinstance(reward, CustomReward) and not reward.needs_outputs:
        log.info("The reward has no `outputs` parameter, so no task LM is used.")
        writes = False
    lm = plan_lm(settings.task_lm, settings.device, settings.cache, settings.workers) if writes else None
    example = [*splits.train, *splits.test][0]
    template = _template(task, lm, has_data=bool(example.fields))
    _check_slots(settings, template, example)
    references = [each.reference for each in splits.train] if task.kind == "generate" else []
    longest = task.max_new_tokens
    if lm and references and longest is None:
        longest = 2 + 5 * max(map(lm.token_count, sorted(references, key=len)[-20:])) // 4
    stop = template.stop if task.stop is None else task.stop
    spec = GenerationExport(
        task=task.kind,
        samples=task.samples,
        top_k=task.top_k,
        # A stop that the wanted outputs hold would cut them short.
        stop="" if task.stop is None and stop == "\n" and any(stop in each for each in references) else stop,
        max_new_tokens=longest,
        lowercase=task.lowercase,
        seed=settings.seed,
    )
    limit = settings.task_lm.max_length
    max_length = lm.input_limit(max(longest or 2 * limit, MAX_WORD_TOKENS)) if lm else limit
    return GenerationPlan(settings, pick_device(settings.device), lm, template, reward, spec, max_length)


def _reward(task: TaskSettings, splits: Splits, revisions: Mapping[str, str]) -> StylePlan | Reward:
    if task.kind == "style":
        return plan_style(task, splits.styles, revisions)
    return OverlapReward(task.metric) if task.kind == "generate" else CustomReward(str(task.reward))


def _template(task: TaskSettings, lm: LMPlan | None, has_data: bool) -> Template:
    if lm is None:
        return Template.unchecked("{prompt}")
    if not lm.can.generate:
        raise UserError(
            f"{lm.exported()['task_lm']} is a masked model, which cannot generate text. "
            "Set task_lm=distilgpt2, flan-t5-small or smollm2-instruct, or another task_lm.name."
        )
    if not has_data and not task.template:
        return Template.unchecked("{prompt}{mask}")
    continuing = CONTINUING_STYLE if task.kind == "style" else CONTINUING
    template = Template.parse(task.template or (INSTRUCTED if lm.can.follow_instructions else continuing), True)
    template.for_causal()
    return template


def _check_slots(settings: Settings, template: Template, example: Example) -> None:
    per_input = settings.prompt.mode == "per_input"
    for slot in template.slots or ["text"] * per_input:
        if slot not in example.fields:
            columns = f"Its columns are {', '.join(example.fields)}." if example.fields else "Set data.train."
            raise UserError(f"The data has no column for {{{slot}}}. {columns} See data.text and task.template.")
