"""The models that judge style transfer: from settings for a run, and from an export for predictions."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING

from promptopt.data.examples import Example
from promptopt.data.labels import label_key
from promptopt.errors import UserError
from promptopt.pretrained import Pretrained, find, hub_revision
from promptopt.runs.export import StyleExport
from promptopt.settings import TaskSettings
from promptopt.tasks.generation.judge import JudgePlan
from promptopt.tasks.style.content import Content
from promptopt.tasks.style.fluency import Fluency
from promptopt.tasks.style.judges import FittedJudge, PretrainedJudge, fit_judge, label_index
from promptopt.tasks.style.reward import StyleReward

log = logging.getLogger(__name__)

# CoLA's class for acceptable sentences.
ACCEPTABLE = "1"
WEAK_JUDGE = 0.7


@dataclass(frozen=True)
class StylePlan(JudgePlan):
    """The models and the examples that a style reward is built from."""

    # By their keys, such as task.judge.
    models: Mapping[str, Pretrained]
    # Without task.judge: the examples that one is fitted and tested on, and their styles in order.
    examples: Mapping[str, Sequence[Example]]
    styles: Sequence[str]
    target: int
    acceptable: int

    @property
    def revisions(self) -> dict[str, str]:
        return {key: source.revision for key, source in self.models.items()}

    def load(self, device: torch.device) -> StyleReward:
        models = self.models
        content = Content(models["task.content_model"], device)
        fluency = Fluency(models["task.perplexity_model"], models.get("task.fluency_model"), self.acceptable, device)
        source, named = models["task.content_model"], models.get("task.judge")
        spec = StyleExport(
            content_model=source.name,
            content_revision=source.hub_revision,
            judge=named.name if named else None,
            judge_revision=named.hub_revision if named else None,
            target=self.target,
        )
        if named:
            return StyleReward(content, PretrainedJudge(named, device), spec, fluency)
        train, dev = self.examples["train"], self.examples["dev"]
        judge = fit_judge(content, train, dev, self.styles)
        said = f"The style judge, fitted on {len(train):,} examples, has a held-out accuracy of "
        said += f"{judge.held_out_accuracy:.1%} on {len(dev):,} dev rows."
        if judge.held_out_accuracy < WEAK_JUDGE:
            log.warning("%s Its scores mean little. Add examples, or set task.judge.", said)
        else:
            log.info(said)
        fitted = {"weights": judge.weights.tolist(), "held_out_accuracy": judge.held_out_accuracy}
        return StyleReward(content, judge, spec.model_copy(update=fitted), fluency)


def plan_style(
    task: TaskSettings, examples: Mapping[str, Sequence[Example]], revisions: Mapping[str, str]
) -> StylePlan:
    names = {
        f"task.{key}": getattr(task, key) for key in ("judge", "content_model", "fluency_model", "perplexity_model")
    }
    models = {
        key: find(name, hub_revision(revisions[key]) if key in revisions else None, key)
        for key, name in names.items()
        if name
    }
    for key, kinds, example in (
        ("task.content_model", MODEL_FOR_MASKED_LM_MAPPING, "an encoder, such as RoBERTa"),
        ("task.perplexity_model", MODEL_FOR_CAUSAL_LM_MAPPING, "a causal model, such as GPT-2"),
    ):
        config = models[key].config
        masked = type(config) in MODEL_FOR_MASKED_LM_MAPPING
        if type(config) not in kinds or config.is_encoder_decoder or masked != (key == "task.content_model"):
            raise UserError(f"{key} must be {example}, but {names[key]} is a {config.model_type} model.")
    styles, acceptable = sorted({example.label for example in examples.get("train", ())}), 0
    if task.judge:
        target = label_index(models["task.judge"], task.judge_label or str(task.target), "task.judge_label")
    elif (key := label_key(str(task.target))) in styles:
        target = styles.index(key)
    else:
        raise UserError(f"There are no examples of {task.target!r} to fit a judge on. Set data.train or task.judge.")
    if task.fluency_model:
        acceptable = label_index(models["task.fluency_model"], task.fluency_label or ACCEPTABLE, "task.fluency_label")
    return StylePlan(models, examples, styles, target, acceptable)


def exported_reward(style: StyleExport, device: torch.device) -> StyleReward:
    content = Content(find(style.content_model, style.content_revision, "content_model"), device)
    if style.judge is not None:
        judge = PretrainedJudge(find(style.judge, style.judge_revision, "judge"), device)
        return StyleReward(content, judge, style)
    return StyleReward(content, FittedJudge(np.array(style.weights), style.held_out_accuracy or 0.0), style)
