"""Which readers a head may use, settled before any weights load."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from promptopt.data.examples import Example
from promptopt.data.remarks import listed
from promptopt.errors import UserError
from promptopt.heads.names import HYPOTHESIS, Names
from promptopt.models.embedder import EmbedderPlan, plan_embedder
from promptopt.models.interface import LMPlan
from promptopt.models.plans import plan_lm
from promptopt.pretrained import hub_revision
from promptopt.prompts.prompt import Prompt, Template
from promptopt.search.pool import stated_shares
from promptopt.settings import Settings, TaskLMSettings, TaskSettings

DEFAULT_TASK_LM = "distilbert/distilroberta-base"
DEFAULT_EMBEDDER = "sentence-transformers/all-mpnet-base-v2"
ASKED, ENTAILMENT = "google/flan-t5-base", "MoritzLaurer/deberta-v3-base-zeroshot-v2.0"
# Entailment takes a pass for each label, so `task.effort=balanced` tries it only up to this many.
ENTAILED_LABELS = 4
READER_TOKENS = 512
# A run warns if more than this share of its texts have characters that the embedder does not know.
UNKNOWN_SHARE = 0.25
CHECKED_CHARACTERS = 400
EMBEDDER_KEY, READER_KEY = "task.embedder", "task.readers:"


@dataclass(frozen=True)
class HeadPlan:
    """The models of a head beside the task LM, and the task LM's starting prompt."""

    names: Names
    start: Prompt
    embedder: EmbedderPlan | None
    # By the name that the settings give each.
    others: Mapping[str, tuple[LMPlan, Prompt]]
    # Whether those are the defaults, which a run can do without.
    by_default: bool
    shares: np.ndarray | None
    warnings: Sequence[str]

    @property
    def revisions(self) -> dict[str, str]:
        found = {READER_KEY + name: plan.revision for name, (plan, _) in self.others.items()}
        return found | ({EMBEDDER_KEY: self.embedder.source.revision} if self.embedder else {})

    def doubts(self, texts: Sequence[str]) -> list[str]:
        """Return warnings that a model is missing, or that the embedder cannot see parts of many of these texts."""
        if self.embedder is None:
            return list(self.warnings)
        source = self.embedder.source
        unknown = [pieces for text in texts if (pieces := source.unknown_pieces(text[:CHECKED_CHARACTERS]))]
        if len(unknown) <= UNKNOWN_SHARE * len(texts):
            return list(self.warnings)
        examples = list(dict.fromkeys(piece for pieces in unknown for piece in pieces))
        warning = (
            f"The embedder {source.name} cannot see some characters in {len(unknown) / len(texts):.0%} of the texts, "
            f"such as {listed(examples)}. They all look the same to it. If they matter, try task_lm=multilingual "
            "or another task.embedder."
        )
        return [*self.warnings, warning]


def plan_head(
    settings: Settings, names: Names, lm: LMPlan, template: Template, revisions: Mapping[str, str]
) -> HeadPlan:
    """`revisions` are those of a run that has begun, which gains no model."""
    task, has_begun, warnings = settings.task, "task_lm" in revisions, []
    embedder, others, named = None, {}, _reader_names(settings, names)
    if task.embedder and not (task.embedder == "auto" and has_begun and EMBEDDER_KEY not in revisions):
        try:
            name = DEFAULT_EMBEDDER if task.embedder == "auto" else task.embedder
            embedder = plan_embedder(name, _pinned(revisions, EMBEDDER_KEY))
        except UserError as error:
            if task.embedder != "auto" or EMBEDDER_KEY in revisions:
                raise
            warnings.append(f"Going on without an embedder, which may cost accuracy. {error}")
    for name in (name for name in named if not has_begun or READER_KEY + name in revisions):
        try:
            plan = plan_reader(settings.task_lm, settings.device, name, _pinned(revisions, READER_KEY + name))
        except UserError as error:
            if task.readers != "auto" or has_begun:
                raise
            warnings.append(f"Going on without the reader {name}, which may cost accuracy. {error}")
        else:
            others[name] = plan, Prompt(_opening(plan, names, task), _template_for(plan, template.slots))
    opening = _opening(lm, names, task) if settings.prompt.init is None else settings.prompt.init
    start = Prompt(opening, template)
    if task.question and not any(plan.can.follow_instructions for plan, _ in [(lm, start), *others.values()]):
        warnings.append("task.question has no effect, because no reader follows instructions. See task.readers.")
    blank = Example(dict.fromkeys(template.slots, "a"), "")
    lm.check_room(start.render(blank), lm.input_limit(1))
    for plan, prompt in others.values():
        plan.check_room(prompt.render(blank), plan.input_limit(1))
    return HeadPlan(names, start, embedder, others, task.readers == "auto", stated_shares(task, names.labels), warnings)


def plan_reader(
    like: TaskLMSettings, device: str, name: str, revision: str | None, key: str | None = "task.readers"
) -> LMPlan:
    """It shares only the task LM's batch size."""
    own = {"max_length": READER_TOKENS, "precision": "fp32", "prefix_cache_mb": 64, "batch_tokens": like.batch_tokens}
    settings = TaskLMSettings.model_validate({"name": name, "revision": revision, **own})
    return plan_lm(settings, device, only_scores=True, key=key)


def _reader_names(settings: Settings, names: Names) -> Sequence[str]:
    """A user who has chosen a task LM or an embedder, as for another language, gets no English readers beside it."""
    task = settings.task
    if task.readers != "auto":
        return task.readers or []
    is_default = settings.task_lm.name.endswith(DEFAULT_TASK_LM) and task.embedder == "auto"
    if task.effort == "fast" or (task.effort == "balanced" and (settings.data.teacher or not is_default)):
        return []
    entails = names.are_meaningful and (task.effort == "accurate" or len(names.labels) <= ENTAILED_LABELS)
    return [name for name in ([ASKED, ENTAILMENT] if entails else [ASKED]) if name != settings.task_lm.name]


def _opening(plan: LMPlan, names: Names, task: TaskSettings) -> str:
    if plan.can.entails:
        return HYPOTHESIS
    return task.question or names.question() if plan.can.follow_instructions else ""


def _template_for(plan: LMPlan, slots: Sequence[str]) -> Template:
    end = "." if plan.can.entails else " ." if plan.can.fill_masks else ""
    return Template.parse(" ".join(f"{{{slot}}}" for slot in [*slots, "prompt", "mask"]) + end)


def _pinned(revisions: Mapping[str, str], key: str) -> str | None:
    return hub_revision(revisions[key]) if key in revisions else None
