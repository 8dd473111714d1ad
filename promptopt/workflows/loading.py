"""From a run's folder or an exported file to its predictor."""

import logging
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from promptopt.config.compose import compose
from promptopt.config.overrides import from_mapping
from promptopt.data.examples import Example
from promptopt.errors import UserError
from promptopt.models.interface import LMPlan
from promptopt.models.plans import plan_lm
from promptopt.predictor import Predictor
from promptopt.pretrained import pick_device
from promptopt.prompts.prompt import PromptSource
from promptopt.runs.export import Export
from promptopt.search.per_input import exported_prompt
from promptopt.settings import CacheSettings
from promptopt.tasks import task_of

log = logging.getLogger(__name__)


class SavedPredictor:
    """An export in use. Its models load when they are first needed, and stay until it is dropped."""

    def __init__(
        self, path: Path, export: Export, device: str, url: str | None, cache: CacheSettings | None = None
    ) -> None:
        if url is not None and export.endpoint is None:
            raise UserError(f"{path} uses a local model, so an endpoint's URL does not apply.")
        given = {"device": device} | ({"task_lm.url": url, "task_lm.name": export.task_lm} if url else {})
        self.export, self._settings = export, export.task_lm_settings(compose(from_mapping(given)).task_lm)
        self._device_name, self._cache = device, cache
        self._device = pick_device(device)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds no model, and picks its device again where it is opened."""
        return {name: vars(self)[name] for name in ("export", "_settings", "_device_name", "_cache")}

    @cached_property
    def _device(self) -> torch.device:
        return pick_device(self._device_name)

    @cached_property
    def prompt(self) -> PromptSource:
        return exported_prompt(self.export, self._device)

    @cached_property
    def predictor(self) -> Predictor:
        lm, plan = None, self._plan
        if plan:
            stack = ExitStack()
            weakref.finalize(self, stack.close)
            longest = max((plan.token_count(word) for each in self.export.words.values() for word in each), default=1)
            lm = stack.enter_context(plan.load(plan.input_limit(longest), None))
        return task_of(self.export.task_kind).open(self.export, self.prompt, lm, self._device)

    def predict(self, rows: Sequence[Example]) -> list[dict[str, Any]]:
        return self.predictor.predict(rows)

    def warn(self) -> None:
        """Report what went wrong with the inputs since the last call."""
        if self._plan:
            self._plan.usage.report(log.warning)

    @cached_property
    def _plan(self) -> LMPlan | None:
        return plan_lm(self._settings, str(self._device), self._cache) if self.export.task_lm else None
