"""Several labels a row: the search for a prompt by its head's leave-one-out score, and the reading of its result."""

from collections.abc import Sequence
from functools import cache, partial
from itertools import groupby

import numpy as np

from promptopt.data.examples import Example
from promptopt.data.sameness import text_key
from promptopt.errors import RunError
from promptopt.heads import ridge
from promptopt.heads.building import HeadBuilder
from promptopt.heads.fitting import targets_of
from promptopt.heads.reading import HeadReading
from promptopt.heads.windows import SEARCHED, excerpts
from promptopt.predictor import Predictor
from promptopt.prompts.prompt import Pair, Prompt, PromptSource
from promptopt.prompts.words import Vocabulary
from promptopt.search.context import Context
from promptopt.search.evaluator import Objective
from promptopt.search.problem import SCREENED_ON, Problem
from promptopt.search.reporting import Reporting
from promptopt.search.state import Setup
from promptopt.tasks.classification.reporting import HeadReporting
from promptopt.tasks.multilabel.predictor import Tagger

HALF = float(np.finfo(np.float16).max)


class TagReporting(Reporting):
    """A head hardly depends on its prompt, so it need only match itself under another."""

    subject, advice, equals = HeadReporting.subject, HeadReporting.advice, ("empty", "manual", "init")


class TagReading(HeadReading):
    """There are no label words, so a prompt is of use only in the head."""

    evidence = 1.0

    def __init__(self, context: Context, builder: HeadBuilder) -> None:
        super().__init__(context, builder, TagReporting(context.splits, context.settings.data))

    def wrap(self, builder: HeadBuilder, prompt: Prompt, is_final: bool, includes_test: bool = False) -> Predictor:
        fields = cache(partial(self.fields, builder.snapshot(), prompt, is_final, includes_test))
        return Tagger(prompt, builder.head, dict.fromkeys(self.panel.names.labels, builder.head.threshold), fields)

    def choose(self, winner: PromptSource) -> PromptSource:
        reader = self.panel.task_lm(Prompt(winner.text, winner.template))
        return super().choose(
            winner if winner != self.start and self.builder.is_beaten_with(reader, self.evidence) else self.start
        )


class TagProblem(Problem):
    """The search for a prompt under which the task LM's states tell which labels a row has."""

    fewest_rows = 64
    last_round_prompts = 3

    def __init__(self, reading: TagReading, setup: Setup | None) -> None:
        context, self.panel, excerpt = reading.context, reading.panel, SEARCHED
        context.search_on(excerpts(context.splits.train, excerpt), excerpts(context.splits.dev, excerpt))
        super().__init__(context, setup or Setup(), reading.template, Objective(self._features, self._reward))
        self._prior = (self.panel.state(reading.start) or self.panel.task_lm(reading.start)).prior(self.panel.names)

    def propose(self) -> Vocabulary:
        names, context = [own[0] for own in self.panel.names.words.values()], self.context
        return context.proposer.before(names, context.train[:SCREENED_ON]).vocabulary(context.width())

    def _features(self, pairs: Sequence[Pair]) -> np.ndarray:
        """In half precision, which halves the checkpoints."""
        lm, asked = self.panel.lm, self.context.settings.task_lm.precision
        if lm.plan.can.entails:
            groups = groupby(pairs, lambda pair: pair[0])
            found = np.vstack([self.panel.task_lm(prompt).features([row for _, row in own]) for prompt, own in groups])
        else:
            found = lm().states([prompt.render(row) for prompt, row in pairs], "fp32" if asked == "auto" else asked)
        if not np.isfinite(found).all():
            raise RunError(
                "The task LM gave a NaN or infinite state. Check its weights, or set task_lm.precision=fp32."
            )
        return np.asarray(found.clip(-HALF, HALF), np.float16)

    def _reward(self, states: np.ndarray, rows: Sequence[Example]) -> float:
        """The per cent of the labels' variance that a head explains on rows that it was not fitted on."""
        kept = list({text_key(row): index for index, row in enumerate(rows)}.values())
        targets = targets_of(rows, self.panel.names.labels)[kept]
        held_out = ridge.regress(states[kept].astype(np.float32), self._prior, targets).held_out
        return float(100 * (1 - np.square(held_out - targets).sum(1).mean() / max(targets.var(0).sum(), 1e-2)))
