"""What all classification tasks share: a head labels their pool, and a majority baseline stands beside the result."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property, partial

from promptopt.config.recipes import has_head
from promptopt.data.examples import Example
from promptopt.data.labels import descriptions
from promptopt.heads.building import HeadBuilder
from promptopt.heads.models import HeadModels
from promptopt.heads.names import Names
from promptopt.heads.readers import Reader
from promptopt.heads.stages import HeadStages
from promptopt.models.mentions import LEAD_TOKENS
from promptopt.models.model import TaskLM
from promptopt.predictor import Evaluation, Predictor
from promptopt.prompts.prompt import LabelWords
from promptopt.runs.formatting import percent
from promptopt.runs.intervals import leads
from promptopt.settings import DEFAULT_TASK_LM
from promptopt.tasks.classifiers import Majority, SaidLabel
from promptopt.tasks.task import Baselines, Task

# This fraction of the pool, the surest rows first, rewards the steps.
TAUGHT_FRACTION = 0.8
FEWEST_JUDGED = 20


class LabelTask(Task):
    """Its subclasses differ in how they read a label from the task LM."""

    lm: TaskLM
    # These are the user's label words, or else the labels' names.
    given: LabelWords
    # The stages set this, in a run that has a head.
    builder: HeadBuilder

    @cached_property
    def models(self) -> HeadModels:
        names = Names(self.given, descriptions(self.settings.task, self.splits.labels))
        models = HeadModels(self.settings, names, self.lm, self.template, self.store, self.pins)
        self.warnings += models.warnings
        return models

    @property
    def revisions(self) -> dict[str, str]:
        models = self.models.by_key if has_head(self.settings) else {}
        return super().revisions | {key: model.revision for key, model in models.items()}

    @property
    def has_states(self) -> bool:
        """Only an unusual model has none, so the first classifier does not wait for the default one to load."""
        return self.lm.name.endswith(DEFAULT_TASK_LM) or self.lm.has_states()

    def stages(self) -> Iterator[tuple[str, Predictor | None]]:
        if self.pool or not (self.splits.unlabelled and has_head(self.settings)):
            return
        if self.settings.prompt.style != "words" or self.lm.can.count_tokens or not self.has_states:
            self.models.start = None
        if self.models.embedder or self.models.start:
            yield from ((title, None) for title, _ in self.build_head())
        else:
            self.warn("data.unlabelled has no effect, because no model here can label it. Set task.embedder.")

    def build_head(self, inherited: Sequence[Reader] = ()) -> Iterator[tuple[str, bool]]:
        """Yield each stage's title, and whether it made a better head. The last head labels the pool."""
        stages = HeadStages(self.models, self.splits, self.pool, self.deadline, self.warn)
        for stage in stages.run(inherited):
            self.builder = stages.builder
            yield stage
        builder = self.builder
        if builder.unlabelled and not (self.pool or builder.several):
            self.pool = builder.pseudo_labels(builder.head)
        self.models.close_others()

    def pseudo_labelled(self) -> list[Example]:
        return (self.pool.surer(TAUGHT_FRACTION) or self.pool.surer(1.0)) if self.pool else []

    def reply_question(self) -> SaidLabel:
        """Return the question that reads a label from the task LM's reply, and leave room for that reply."""
        longest = max(self.lm.token_count(word) for own in self.given.values() for word in own)
        question = SaidLabel(self.lm, self.given, self.settings.task.max_new_tokens or LEAD_TOKENS + longest)
        self.lm.leave_room(question.max_new_tokens)
        return question

    def baselines(self, winner: Predictor) -> Baselines:
        majority = partial(Majority, self.prompt(""), self.splits.labels, self.splits.train)
        return super().baselines(winner) | {"majority": majority if self.splits.train else None}

    def doubts(self, evaluation: Evaluation) -> list[str]:
        split = evaluation.split
        said = {dict(record)["prediction"] for record in evaluation.records}
        counts = Counter(row.label for row in self.reported_rows[split])
        # The few rows that a time limit left may well be alike by chance.
        is_too_few = counts.total() < min(FEWEST_JUDGED, len(self.splits.test))
        if len(counts) < 2 or is_too_few or evaluation.row_scores is None:
            return []
        if len(said) == 1 and "" not in said:
            return [f"{self.subject.capitalize()} predicts {said.pop()!r} for every {split} row. {self.advice}"]
        label, count = counts.most_common(1)[0]
        if not leads(count / counts.total() - evaluation.row_scores, 2):
            return []
        return [
            f"Always answering {label!r} would be right on {percent(count / counts.total())}% of the {split} rows, so "
            f"{self.subject} lost to that. If some classes are far commoner in use than among your labelled rows, "
            "set data.unlabelled or task.shares."
        ]
