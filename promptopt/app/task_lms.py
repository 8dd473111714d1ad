"""From settings to a task LM of any kind: in this process, on workers or behind an endpoint."""

import logging
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from promptopt.models.cache import CachedLM, ScoreStore, default_folder
from promptopt.models.endpoint.client import Client
from promptopt.models.endpoint.journal import Journal
from promptopt.models.endpoint.lm import EndpointLM, input_text
from promptopt.models.endpoint.probe import probe
from promptopt.models.interface import Input, Kind, TaskLM, Usage
from promptopt.models.loading import ModelPlan, plan_model
from promptopt.models.workers import check_workers, ray_lm
from promptopt.pretrained import pick_device
from promptopt.runs.records import EndpointExport, Export
from promptopt.settings import Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LocalPlan:
    settings: Settings
    device: torch.device
    model: ModelPlan
    usage: Usage = field(default_factory=Usage)

    @property
    def kind(self) -> Kind:
        return self.model.encoder.kind

    @property
    def chat(self) -> bool:
        return self.model.encoder.chat is not None

    @property
    def revision(self) -> str:
        return self.model.source.revision

    def word_key(self, word: str) -> Hashable:
        """Label words with the same key cannot be told apart."""
        return self.model.encoder.word(word)

    def token_count(self, text: str) -> int:
        return len(self.model.encoder.words([text])[0])

    def input_limit(self, answer_tokens: int) -> int:
        return self.model.input_limit(self.settings.task_lm.max_length, answer_tokens)

    def check_room(self, segments: Input, max_length: int) -> None:
        self.model.encoder.encode([segments], max_length)

    def exported(self) -> dict[str, Any]:
        source = self.model.source
        return {"kind": self.kind, "task_lm": source.name, "revision": source.hub_revision, "chat": self.chat}

    @contextmanager
    def load(self, max_length: int, journal: Path | None) -> Iterator[TaskLM]:
        chosen, cache = self.settings.task_lm, self.settings.cache
        log.info("Loading %s (%s) on %s", chosen.name, "chat" if self.chat else self.kind, self.device)
        build = partial(
            self.model.load,
            max_length=max_length,
            batch_tokens=chosen.batch_tokens,
            prefix_cache_mb=chosen.prefix_cache_mb,
        )
        with ExitStack() as stack:
            workers = self.settings.workers
            on_ray = workers.name == "ray"
            lm: TaskLM = (
                stack.enter_context(ray_lm(build, self.kind, workers, self.device)) if on_ray else build(self.device)
            )
            if cache.enabled:
                folder = Path(cache.dir).expanduser() if cache.dir else default_folder()
                store = stack.enter_context(closing(ScoreStore(folder, int(cache.max_mb * 2**20))))
                identity = f"{chosen.name}@{self.revision} {max_length} {self.device.type}"
                lm = CachedLM(lm, store, identity + "".join(self.model.encoder.chat or ()))
            yield lm


@dataclass(frozen=True)
class EndpointPlan:
    """Its scores stay out of the shared cache, since a server may change its model and keep the name."""

    settings: Settings
    device: torch.device
    usage: Usage = field(default_factory=Usage)
    kind: Kind = "endpoint"
    revision: str = "unknown"

    @property
    def chat(self) -> bool:
        return self.settings.task_lm.chat is True

    def word_key(self, word: str) -> Hashable:
        """Log-probabilities are read at the first token only."""
        return word.split()[0] if self.settings.task_lm.logprobs else word.strip().casefold()

    def token_count(self, text: str) -> int:
        return len(text.encode()) // 3 + 2

    def input_limit(self, answer_tokens: int) -> int:
        return self.settings.task_lm.max_length

    def check_room(self, segments: Input, max_length: int) -> None:
        input_text(segments, max_length)

    def exported(self) -> dict[str, Any]:
        chosen = self.settings.task_lm
        endpoint = EndpointExport(url=str(chosen.url), logprobs=int(chosen.logprobs))
        return {"kind": self.kind, "task_lm": chosen.name, "revision": None, "chat": self.chat, "endpoint": endpoint}

    @contextmanager
    def load(self, max_length: int, journal: Path | None) -> Iterator[TaskLM]:
        log.info("Sending requests for %s to %s", self.settings.task_lm.name, self.settings.task_lm.url)
        with closing(Client(self.settings.task_lm)) as client:
            yield EndpointLM(client, Journal(journal), self.usage)


LMPlan = LocalPlan | EndpointPlan


def plan_lm(settings: Settings) -> LMPlan:
    """An endpoint's settings must have been `probed`."""
    chosen, device = settings.task_lm, pick_device(settings.device)
    check_workers(settings.workers)
    if chosen.url is not None:
        return EndpointPlan(settings, device)
    return LocalPlan(settings, device, plan_model(chosen.name, chosen.revision, chosen.chat))


def probed(settings: Settings) -> Settings:
    """With an endpoint's mode decided, so that a run can store it and keep to it."""
    if settings.task_lm.url is None:
        return settings
    return settings.model_copy(update={"task_lm": probe(settings.task_lm, settings.task.kind == "classify")})


def as_exported(settings: Settings, export: Export) -> Settings:
    """With the task LM that an export names. Only where its server is, and how it is treated, may differ."""
    found = {"name": export.task_lm, "revision": export.revision, "max_length": export.max_length, "chat": export.chat}
    if export.endpoint:
        found |= {"url": settings.task_lm.url or export.endpoint.url, "logprobs": export.endpoint.logprobs}
    task_lm = settings.task_lm.model_copy(update=found | {"prefix_cache_mb": 64})
    cache = settings.cache.model_copy(update={"enabled": False})
    return settings.model_copy(update={"task_lm": task_lm, "cache": cache})
