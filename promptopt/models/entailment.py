"""An entailment model as a task LM. The text is the premise, and the prompt with a label's word is the hypothesis."""

import logging
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification

from promptopt import onednn
from promptopt.errors import UserError
from promptopt.models.cache import CachedLM, open_store
from promptopt.models.encoding import Encoder
from promptopt.models.fast.deberta import shorten_positions
from promptopt.models.fingerprints import PROBE, rounded
from promptopt.models.interface import Abilities, Input, Precision, Usage
from promptopt.models.local.text_model import in_batches, run_padded
from promptopt.models.local.truncation import CutCounter
from promptopt.pretrained import Pretrained
from promptopt.settings import CacheSettings, TaskLMSettings

log = logging.getLogger(__name__)


def is_classifier(source: Pretrained) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in source.config.architectures or ())


def entailment_index(source: Pretrained) -> int:
    labels = source.config.id2label
    if not (found := [index for index, label in labels.items() if str(label).lower().startswith("entail")]):
        raise UserError(
            f"{source.name} is a classifier with no entailment label. Its labels are {list(labels.values())[:5]}. "
            "Name a language model, or one that was trained for entailment, as task_lm=nli does."
        )
    return int(found[0])


def statement(segments: Input, word: str) -> tuple[str, str]:
    """The premise, which ends with the last text, and the hypothesis."""
    end = max(index for index, (role, _) in enumerate(segments) if role == "text") + 1
    if any(role == "answer" for role, _ in segments[:end]):
        raise UserError("For an entailment model, task.template needs {mask} after the text: '{text} {prompt} {mask}.'")
    hypothesis = "".join(word.strip().rstrip(".") if role == "answer" else text for role, text in segments[end:])
    return "".join(text for _, text in segments[:end]), hypothesis.strip()


class EntailmentLM(nn.Module):
    """A word's score is the log-odds that its hypothesis follows from the text."""

    kind = "entailment"

    def __init__(self, plan: "EntailmentPlan", max_length: int) -> None:
        super().__init__()
        self.model = plan.source.load(AutoModelForSequenceClassification, plan.device)
        shorten_positions(self.model)
        self.encoder, self.max_length, self._index = plan.encoder, max_length, entailment_index(plan.source)
        self._has_types = getattr(plan.source.config, "type_vocab_size", 0) > 1

    def score(self, inputs: Sequence[Input], words: Sequence[str], precision: Precision = "fp32") -> np.ndarray:
        statements = [statement(each, word) for each in inputs for word in words]
        return self.judge(statements)[:, 0].reshape(len(inputs), len(words))

    estimate = score

    def judge(self, statements: Sequence[tuple[str, str]]) -> np.ndarray:
        """[statements, 1 + width]: the log-odds, and the last state of the first token."""
        onednn.speed_up(self)
        premises, hypotheses = zip(*statements, strict=True)
        pairs = self.encoder.pairs(premises, hypotheses, self.max_length)
        return in_batches(self, self.model.device, [each.ids for each in pairs], [each.type_ids for each in pairs])

    def forward(self, ids: Tensor, mask: Tensor, types: Tensor) -> Tensor:
        more = {"token_type_ids": types} if self._has_types else {}
        output = run_padded(self.model, ids, mask, output_hidden_states=True, **more)
        logits, states = output.logits, output.get("hidden_states") or output.decoder_hidden_states
        others = [index for index in range(logits.shape[1]) if index != self._index]
        log_odds = logits[:, self._index] - logits[:, others].logsumexp(1)
        return torch.cat([log_odds[:, None], states[-1][:, 0]], 1)

    def has_states(self) -> bool:
        return True

    def fingerprint(self) -> list[float]:
        return rounded(self.judge([(PROBE, "It was late.")])[0, :16])

    def whole_words(self) -> list[str]:
        return []


@dataclass(frozen=True)
class EntailmentPlan:
    """An entailment model before its weights load."""

    settings: TaskLMSettings
    device: torch.device
    source: Pretrained
    cache: CacheSettings | None
    usage: Usage = field(default_factory=Usage)
    can: Abilities = field(default=Abilities(entails=True))

    def __post_init__(self) -> None:
        entailment_index(self.source)

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.source.tokenizer, "masked")

    @property
    def revision(self) -> str:
        return self.source.revision

    @property
    def size(self) -> int:
        return self.source.size

    @property
    def width(self) -> int:
        return 1

    def note_cuts(self, inputs: Sequence[Input], max_length: int) -> None:
        CutCounter(self.encoder, max_length, self.usage).note_whole(inputs)

    def identity(self, max_length: int) -> str:
        return f"{self.source.name}@{self.revision} {max_length} {self.device.type} entailment"

    def word_key(self, word: str) -> Hashable:
        return self.encoder.words([word])[0]

    def token_count(self, text: str) -> int:
        return len(self.encoder.words([text])[0])

    def input_limit(self, answer_tokens: int) -> int:
        return min(self.settings.max_length, self.source.positions)

    def check_room(self, segments: Input, max_length: int) -> None:
        premise, hypothesis = statement(segments, "a")
        self.encoder.pairs([premise], [hypothesis], max_length)

    def exported(self) -> dict[str, Any]:
        return {"kind": "entailment", "task_lm": self.source.name, "revision": self.source.hub_revision, "chat": False}

    @contextmanager
    def load(self, max_length: int, journal: Path | None) -> Iterator[Any]:
        log.info("Loading %s (entailment) on %s", self.source.name, self.device)
        lm: Any = EntailmentLM(self, max_length)
        with open_store(self.cache) as store:
            yield CachedLM(lm, store, self.identity(max_length)) if store else lm
