"""From settings to a task LM, in this process, on workers or behind an endpoint.

A plan answers questions about the model without its weights, so that mistakes surface before they load.
"""

import logging
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from promptopt.errors import UserError
from promptopt.models.cache import CachedLM, open_store
from promptopt.models.endpoint.client import Client
from promptopt.models.endpoint.journal import Journal
from promptopt.models.endpoint.lm import EndpointLM, input_text
from promptopt.models.endpoint.probe import probe
from promptopt.models.endpoint.replies import PLACES
from promptopt.models.entailment import EntailmentPlan, is_classifier
from promptopt.models.interface import Abilities, Input, LMPlan, TaskLM, Usage
from promptopt.models.keys import shown_url
from promptopt.models.local.loading import ModelPlan, planned
from promptopt.models.local.precisions import check_precision, lower_precisions, rough_precisions
from promptopt.models.local.truncation import CutCounter, TruncationCounter
from promptopt.models.mentions import word_key
from promptopt.models.workers import check_workers, ray_lm
from promptopt.pretrained import find, pick_device
from promptopt.settings import CacheSettings, TaskLMSettings, WorkerSettings

log = logging.getLogger(__name__)


def plan_lm(
    settings: TaskLMSettings,
    device: str,
    cache: CacheSettings | None = None,
    workers: WorkerSettings | None = None,
    only_scores: bool = False,
    key: str | None = "task_lm.name",
    probes_thought: bool = True,
) -> LMPlan:
    """An endpoint's settings must have been through `probed`. With `only_scores`, the model will write no text."""
    picked, workers = pick_device(device), workers or WorkerSettings()
    check_workers(workers)
    if settings.url is not None:
        return EndpointPlan(settings)
    check_precision(settings.precision, picked)
    source = find(settings.name, settings.revision, key)
    if not is_classifier(source):
        return LocalPlan(settings, picked, planned(source, settings.chat, probes_thought), cache, workers, only_scores)
    if workers.name != "none":
        raise UserError("An entailment model runs in one process. Set workers=none.")
    return EntailmentPlan(settings, picked, source, cache)


def probed(settings: TaskLMSettings, scores_words: bool) -> TaskLMSettings:
    """The settings with an endpoint's route and mode decided, so that a run can store them and keep to them."""
    return settings if settings.url is None else probe(settings, scores_words)


def is_cut(plan: LMPlan, max_length: int, segments: Input) -> bool:
    """The plan tells, without weights, whether the model reads only a part of this input."""
    earlier = plan.usage.cut
    plan.usage.cut = set()
    try:
        plan.note_cuts([segments], max_length)
        return bool(plan.usage.cut)
    finally:
        plan.usage.cut = earlier


@dataclass(frozen=True)
class LocalPlan:
    """The plan of a model whose weights promptopt loads itself."""

    settings: TaskLMSettings
    device: torch.device
    model: ModelPlan
    cache: CacheSettings | None
    workers: WorkerSettings
    only_scores: bool = False
    usage: Usage = field(default_factory=Usage)

    @property
    def can(self) -> Abilities:
        kind, chat = self.model.encoder.kind, self.model.encoder.chat is not None
        width = getattr(self.model.source.config.get_text_config(), "hidden_size", 0)
        return Abilities(
            fill_masks=kind == "masked",
            generate=kind != "masked",
            score_any_word=True,
            follow_instructions=chat or kind == "seq2seq",
            encodes=kind == "seq2seq",
            chat=chat,
            lower_precisions=lower_precisions(self.device, width),
            rough_precisions=rough_precisions(self.device, width),
        )

    @property
    def revision(self) -> str:
        return self.model.source.revision

    @property
    def size(self) -> int:
        return self.model.source.size

    @property
    def width(self) -> int:
        config = self.model.source.config.get_text_config(decoder=True)
        return int(getattr(config, "embedding_size", 0) or getattr(config, "hidden_size", 1))

    def note_cuts(self, inputs: Sequence[Input], max_length: int) -> None:
        CutCounter(self.model.encoder, max_length, self.usage).note(inputs)

    def identity(self, max_length: int) -> str:
        return f"{self.settings.name}@{self.revision} {max_length} {self.device.type}{self.model.framing}"

    def word_key(self, word: str) -> Hashable:
        return self.model.encoder.word(word)

    def token_count(self, text: str) -> int:
        return len(self.model.encoder.words([text])[0])

    def input_limit(self, answer_tokens: int) -> int:
        return self.model.input_limit(self.settings.max_length, answer_tokens)

    def check_room(self, segments: Input, max_length: int) -> None:
        self.model.encoder.encode([segments], max_length)

    def exported(self) -> dict[str, Any]:
        source, kind = self.model.source, self.model.encoder.kind
        return {"kind": kind, "task_lm": source.name, "revision": source.hub_revision, "chat": self.can.chat}

    @contextmanager
    def load(self, max_length: int, journal: Path | None) -> Iterator[TaskLM]:
        settings, cache, kind = self.settings, self.cache, self.model.encoder.kind
        log.info("Loading %s (%s) on %s", settings.name, "chat" if self.can.chat else kind, self.device)
        build = partial(
            self.model.load,
            max_length=max_length,
            batch_tokens=settings.batch_tokens,
            prefix_cache_mb=settings.prefix_cache_mb,
            keep_bf16=self.only_scores,
        )
        with ExitStack() as stack:
            lm: Any
            if self.workers.name == "ray":
                lm = stack.enter_context(ray_lm(build, kind, self.workers, self.device))
            else:
                lm = build(self.device)
            if store := stack.enter_context(open_store(cache)):
                lm = CachedLM(lm, store, self.identity(max_length) + ("" if lm.allows_padding() else " unpadded"))
            yield TruncationCounter(lm, self.model.encoder, max_length, self.usage)


@dataclass(frozen=True)
class EndpointPlan:
    """The plan of a model behind an OpenAI-compatible API.

    Its scores stay out of the shared cache, since a server may change its model and keep the name.
    """

    settings: TaskLMSettings
    usage: Usage = field(default_factory=Usage)
    revision: str = "unknown"
    size: int = 0
    width: int = PLACES

    def note_cuts(self, inputs: Sequence[Input], max_length: int) -> None:
        for segments in inputs:
            input_text(segments, max_length, self.usage)

    def identity(self, max_length: int) -> None:
        return None

    @property
    def can(self) -> Abilities:
        chat = self.settings.chat is True
        return Abilities(generate=True, follow_instructions=chat, chat=chat, count_tokens=True)

    def word_key(self, word: str) -> Hashable:
        """Words that share their first token are told apart by the reply's text."""
        return word.strip() if self.settings.logprobs else word_key(word)

    def token_count(self, text: str) -> int:
        return len(text.encode()) // 3 + 2

    def input_limit(self, answer_tokens: int) -> int:
        return self.settings.max_length

    def check_room(self, segments: Input, max_length: int) -> None:
        input_text(segments, max_length)

    def exported(self) -> dict[str, Any]:
        settings = self.settings
        model = {"kind": "endpoint", "task_lm": settings.name, "revision": None, "chat": self.can.chat}
        endpoint = {"url": str(settings.url), "logprobs": int(settings.logprobs), "extra": settings.extra}
        return model | {"endpoint": endpoint}

    @contextmanager
    def load(self, max_length: int, journal: Path | None) -> Iterator[TaskLM]:
        log.info("Sending requests for %s to %s", self.settings.name, shown_url(self.settings.url))
        with closing(Client(self.settings)) as client:
            yield EndpointLM(client, Journal(journal), self.usage)
