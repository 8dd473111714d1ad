"""A learned prompt in use: `Classifier` and `Generator`."""

import logging
import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

from promptopt.config.compose import compose
from promptopt.config.overrides import from_mapping
from promptopt.data.examples import Example
from promptopt.errors import UserError
from promptopt.models.interface import LMPlan, TaskLM
from promptopt.models.plans import plan_lm
from promptopt.policy.backbone import Backbone, find_backbone
from promptopt.policy.packing import unpack
from promptopt.policy.policy import Policy
from promptopt.pretrained import pick_device
from promptopt.prompts.template import Template
from promptopt.runs.folder import RunFolder
from promptopt.runs.records import BySplit, Export
from promptopt.runs.storage import to_json, write_atomically
from promptopt.tasks.classification.answers import Answer
from promptopt.tasks.classification.evaluation import probabilities
from promptopt.tasks.classification.question import Classification
from promptopt.tasks.generation.evaluation import produce
from promptopt.tasks.generation.overlap import OverlapReward
from promptopt.tasks.generation.plan import writer_for
from promptopt.tasks.generation.question import Generation
from promptopt.tasks.style.plan import exported_reward
from promptopt.workflows.exports import read_export

log = logging.getLogger(__name__)

Scores = dict[str, dict[str, float]]
Texts = Iterable[str] | Iterable[Mapping[str, str]]


class _Predictor:
    def __init__(self, path: str | os.PathLike[str], *, device: str = "auto", url: str | None = None) -> None:
        path = Path(path).expanduser()
        self._export: Export = read_export(path)
        if (self._export.generation is None) != isinstance(self, Classifier):
            raise UserError(f"{path} is not a {type(self).__name__}. Open it with promptopt.load.")
        if url is not None and self._export.endpoint is None:
            raise UserError(f"{path} uses a local model, so an endpoint's URL does not apply.")
        given = {"device": device} | ({"task_lm.url": url, "task_lm.name": self._export.task_lm} if url else {})
        self._settings = self._export.task_lm_settings(compose(from_mapping(given)).task_lm)
        self._device = pick_device(device)
        self._template = Template.unchecked(self._export.source_template)
        self.prompt: str = self._export.prompt
        self.template: str = self._export.template
        self.run_dir: Path | None = path if path.is_dir() else None
        result = RunFolder(path).finished_result()
        self.metrics: Scores = _plain(result.metrics) if result else {}
        self.baselines: dict[str, Scores] = {
            name: _plain(scores) for name, scores in (result.baselines if result else {}).items() if scores
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the JSON that `load` and `promptopt predict` read."""
        write_atomically(Path(path).expanduser(), to_json(self._export))

    @cached_property
    def _plan(self) -> LMPlan:
        return plan_lm(self._settings, str(self._device))

    def _load(self, answer_tokens: int) -> TaskLM:
        stack = ExitStack()
        weakref.finalize(self, stack.close)
        return stack.enter_context(self._plan.load(self._plan.input_limit(answer_tokens), None))

    def _examples(self, texts: Texts, slots: Sequence[str]) -> list[Example]:
        if isinstance(texts, str | Mapping):
            raise UserError("Pass a list of texts, even for one: predict([text]).")
        rows = texts.to_dict("records") if hasattr(texts, "columns") and hasattr(texts, "to_dict") else texts
        examples = []
        for number, row in enumerate(rows):
            cells: Any = {slots[0]: row} if isinstance(row, str) else row if isinstance(row, Mapping) else {}
            fields = {slot: cells.get(slot, cells.get(self._export.columns.get(slot))) for slot in slots}
            if not all(isinstance(text, str) for text in fields.values()):
                wanted = "a string" if len(slots) == 1 else f"a dict with a string for each of {slots}"
                raise UserError(f"Item {number} is {row!r:.80}, but each item must be {wanted}.")
            examples.append(Example(fields, label=""))
        return examples


class Classifier(_Predictor):
    """A learned prompt, with its model, template and label words. Get one from `optimize` or `load`.

    Attributes:
        prompt: The learned text.
        template: The model's whole input, with slots for the text and the answer.
        labels: The labels, always as strings.
        run_dir: The run's folder, or None for an exported file.
        metrics: By split, `accuracy`, `macro_f1` and `examples`. Empty for an exported file.
        baselines: The same for `empty`, `majority` and any other baseline.
    """

    @property
    def labels(self) -> list[str]:
        return list(self._export.labels)

    def __repr__(self) -> str:
        return f"Classifier(prompt={self.prompt!r}, task_lm={self._export.task_lm!r}, labels={self.labels!r})"

    def predict(self, texts: Texts) -> list[str]:
        """A label for each text. Where the template has several slots, pass a dict for each row."""
        return [max(row, key=row.__getitem__) for row in self.predict_proba(texts)]

    def predict_proba(self, texts: Texts) -> list[dict[str, float]]:
        """For each text, the probability of each label."""
        examples = self._examples(texts, self._template.slots)
        found = probabilities(self._task, self.prompt, Answer(self._task.words, self._export.offsets), examples)
        self._plan.usage.report(log.warning)
        return [dict(zip(self.labels, row, strict=True)) for row in found.tolist()]

    @cached_property
    def _task(self) -> Classification:
        words = {label: self._export.words[label] for label in self.labels}
        longest = max(self._plan.token_count(word) for each in words.values() for word in each)
        return Classification(self._load(longest), self._template, words)


class Generator(_Predictor):
    """A learned prompt for `task=style`, `generate` or `custom`. Its attributes are a `Classifier`'s, less `labels`."""

    def __repr__(self) -> str:
        return f"Generator(prompt={self.prompt!r}, task_lm={self._export.task_lm!r})"

    def prompts(self, texts: Texts) -> list[str]:
        """The prompt for each text. They differ only after `prompt.mode=per_input`."""
        return self._prompts(self._examples(texts, self._slots))

    def predict(self, texts: Texts) -> list[str]:
        """An output for each text: for style transfer, the best of `task.samples`."""
        examples = self._examples(texts, self._slots)
        return produce(self._task, list(zip(self._prompts(examples), examples, strict=True)))

    @property
    def _slots(self) -> list[str]:
        return self._template.slots or ["text"]

    def _prompts(self, examples: Sequence[Example]) -> list[str]:
        if self._policy is None:
            return [self.prompt] * len(examples)
        return self._policy.write([example.text(self._slots) for example in examples])

    @cached_property
    def _policy(self) -> Policy | None:
        if (stored := self._export.policy) is None:
            return None
        backbone = Backbone(find_backbone(stored.policy_lm.name, stored.policy_lm.revision), self._device)
        return unpack(stored.tensors, stored.pieces, backbone, stored.policy_lm, stored.prompt)

    @cached_property
    def _task(self) -> Generation:
        spec = self._export.generation
        if spec is None or self._export.kind == "none":
            raise UserError("This run had no task LM, so there is nothing to generate with. Use its prompt.")
        # Only a style reward chooses among outputs. The others are not needed in use, and are never called.
        judge = exported_reward(spec.style, self._device) if spec.style else OverlapReward("exact_match")
        return Generation(writer_for(self._load(1), self._template, spec), judge, spec.samples)


def _plain(scores: BySplit) -> Scores:
    return {split: metrics.model_dump() for split, metrics in scores.items()}
