"""What a kind of task implements.

Settings and data are checked before torch is imported, so a `Task` imports the rest of its folder only when needed.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from promptopt.errors import UserError
from promptopt.prompts.prompt import Template
from promptopt.prompts.words import is_shredded

if TYPE_CHECKING:
    import torch

    from promptopt.data.examples import Example, Splits
    from promptopt.data.loading import Loaded
    from promptopt.data.table import Table
    from promptopt.heads.frozen import FrozenLM
    from promptopt.heads.plan import HeadPlan
    from promptopt.models.interface import LMPlan
    from promptopt.predictor import Predictor
    from promptopt.prompts.prompt import Prompt, PromptSource
    from promptopt.runs.export import Export
    from promptopt.search.context import Context
    from promptopt.search.pool import Pool
    from promptopt.search.stages import Course
    from promptopt.settings import BudgetSettings, DataSettings, PromptSettings, Settings, TaskSettings


SAMPLED_ROWS = 100


class Need(NamedTuple):
    """The fewest queries that a stage of a run can work with, and how to do without the stage."""

    stage: str
    queries: int
    fix: str

    @staticmethod
    def for_init(prompt: PromptSettings, dev: Sequence[Example]) -> list[Need]:
        stage = f"comparing with prompt.init on {len(dev):,} dev rows"
        return [] if prompt.init is None else [Need(stage, 4 * len(dev), "use fewer dev rows")]


class Workload(NamedTuple):
    """What a run asks of the task LM, as far as the kind of task decides it."""

    # The queries of the final evaluation, which the budget does not count.
    final_queries: int
    requests_a_query: int = 1
    # At most, in each reply. None stands for about as many as the input has.
    output_tokens: int | None = 1


@dataclass(frozen=True)
class Plan(ABC):
    """All that is known about a run's task before any weights load."""

    # None where the task needs no task LM.
    lm: LMPlan | None
    template: Template
    # The most tokens that an input may have.
    max_length: int
    # The run's classifier or, where it has another kind, what labels its unlabelled rows.
    head: HeadPlan | None = field(default=None, kw_only=True)

    @property
    def revisions(self) -> dict[str, str]:
        """Those of the models that the task uses, by their keys."""
        return ({"task_lm": self.lm.revision} if self.lm else {}) | (self.head.revisions if self.head else {})

    def needs(self, splits: Splits) -> list[Need]:
        return []

    def doubts(self, splits: Splits) -> list[str]:
        """Warnings that a model is missing, or may not suit the texts."""
        rows = [*splits.train[:SAMPLED_ROWS], *splits.unlabelled[:SAMPLED_ROWS]]
        texts = [text for row in rows for text in row.fields.values()]
        found = self.head.doubts(texts) if self.head else []
        if self.lm and is_shredded(texts, self.lm.token_count):
            found.append(
                "The task LM's tokenizer cuts these texts into far smaller pieces than English, so it may not know "
                "their language. To classify them, try task_lm=multilingual."
            )
        return found

    def sized(self, settings: Settings, splits: Splits) -> BudgetSettings:
        """The budget, with `auto` decided where that depends on the task LM."""
        return settings.budget

    def workload(self, splits: Splits) -> Workload:
        return Workload(2 * (len(splits.dev) + len(splits.test)))

    def check_room(self, prompt: Prompt, row: Example) -> None:
        if self.lm:
            self.lm.check_room(prompt.render(row), self.max_length)

    def exported(self) -> dict[str, Any]:
        """The fields of an export that name the task LM."""
        model = self.lm.exported() if self.lm else {"kind": "none", "task_lm": "", "revision": None}
        return model | {"max_length": self.max_length}

    @abstractmethod
    def load(self, context: Context, journal: Path | None = None) -> AbstractContextManager[Course]:
        """Load the models. `journal` is where an endpoint keeps its replies."""


@dataclass(frozen=True)
class EvalRequest:
    """What `promptopt eval` was asked to score, and on which rows."""

    # After a change in one of these keys of the task, a run's labels and their words no longer apply.
    LABEL_KEYS = ("name", "labels", "words", "word_space")
    READING_KEYS = ("template", "masked_template", "calibrate", "descriptions", "embedder", "readers", "shares")

    settings: Settings
    splits: Splits
    # None stands for the prompts of the run.
    prompts: Sequence[str] | None
    # A file of outputs that are ready-made.
    outputs: Path | None = None
    # The run, if one was named: its settings, its best exports, and the revisions of the models that it keeps.
    trained: Settings | None = None
    exports: Sequence[Export] = ()
    revisions: Mapping[str, str] = field(default_factory=dict)
    # The rows that the run itself was tested on.
    trained_test: Sequence[Example] = ()
    # The run's export from before those rows joined its fit, and the rows that its teacher labelled.
    held_out: Export | None = None
    taught: Pool | None = None
    # The labels' shares that the run's calibration allowed for, so that other prompts are read as its own is.
    shares: Mapping[str, float] | None = None
    # Whether another model also scores the manual prompt.
    with_manual: bool = False
    # The run's best prompts with their label words, even where the best has a head.
    alone: Sequence[Export] = ()

    @property
    def split(self) -> str:
        return "test" if self.splits.test else "dev"

    @property
    def rows(self) -> Sequence[Example]:
        return self.splits.test or self.splits.dev

    def changed(self, section: str, *keys: str) -> bool:
        """Whether any of these settings differs from the run's."""
        now, then = getattr(self.settings, section), getattr(self.trained or self.settings, section)
        return any(getattr(now, key) != getattr(then, key) for key in keys)

    @property
    def has_new_model(self) -> bool:
        return self.changed("task_lm", "name", "revision", "chat", "logprobs")

    def reading_applies(self, revisions: Mapping[str, str]) -> bool:
        """Whether what the run fitted still holds, for models of these revisions."""
        same_files = all(self.revisions.get(key, revision) == revision for key, revision in revisions.items())
        changed = self.changed("task", *self.LABEL_KEYS, *self.READING_KEYS)
        return bool(self.exports) and same_files and not (changed or self.has_new_model)


class OnnxRequest(NamedTuple):
    """What is to be written as ONNX, and what the file is checked against."""

    export: Export
    predictor: Predictor
    lm: LMPlan | None
    # For int8: the texts on which it must agree with the predictor.
    int8_texts: Sequence[str] = ()


class ToScore(NamedTuple):
    """A predictor for `eval`, and whether its reading was fitted anew."""

    predictor: Predictor
    refitted: bool = False


class Task(ABC):
    """A kind of task: its settings, its data, its plan for a run, and its predictors."""

    # The keys of `task` that only some kinds use, and this one does.
    own_keys: tuple[str, ...] = ()
    # Whether it asks the task LM to write text. If not, it asks for the scores of words.
    generates = False
    # Whether `prompt.style=instruction` suits it.
    takes_instructions = False

    def check(self, settings: Settings) -> None:
        """Refuse settings that do not suit this kind."""
        if settings.search.layouts:
            raise UserError("search.layouts is for classification. Set task.template instead.")

    def check_export(self, export: Export, path: Path) -> None:  # noqa: B027
        """Refuse an export that lacks what this kind needs. Users may edit exports."""

    def slots(self, settings: TaskSettings) -> list[str]:
        """The template's slots that the data must fill."""
        return Template.parse(settings.template, self.generates).slots if settings.template else ["text"]

    @abstractmethod
    def read(
        self, data: DataSettings, task: TaskSettings, tables: Mapping[str, Table] | None, test_is_enough: bool
    ) -> Loaded:
        """The splits. `tables` replaces any source that the settings name."""

    @abstractmethod
    def plan(self, settings: Settings, splits: Splits, revisions: Mapping[str, str]) -> Plan:
        """`revisions` pins the models of a run that has begun."""

    @abstractmethod
    def open(self, export: Export, prompt: PromptSource, lm: FrozenLM | None, device: torch.device) -> Predictor:
        """The predictor that an export describes."""

    @abstractmethod
    def predictors(self, request: EvalRequest) -> Iterator[ToScore]:
        """Those that `promptopt eval` scores. Their models stay loaded until the iterator ends."""

    def onnx_writer(self, export: Export) -> Callable[[OnnxRequest, Path], None] | None:
        """What writes this export into a folder as ONNX, if it can be."""
        return None
