"""The reading of a classification run with a head, which also gives the learned text its own label words."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import cache, cached_property, partial

import numpy as np

from promptopt.data.examples import Example
from promptopt.heads.building import HeadBuilder
from promptopt.heads.fitting import targets_of
from promptopt.heads.readers import JUDGED_LABELS, StateReader
from promptopt.heads.reading import HeadReading
from promptopt.heads.windows import SEARCHED, excerpts
from promptopt.predictor import Predictor
from promptopt.progress import RowProgress
from promptopt.prompts.prompt import LabelWords, Prompt, PromptSource, Verbalizer
from promptopt.prompts.words import is_plain_word
from promptopt.search.context import Context
from promptopt.search.reading import Baseline
from promptopt.search.sampling import balanced
from promptopt.tasks.classification.fitted.classifier import HeadClassifier, TextPrompt
from promptopt.tasks.classification.fitted.distillation import MOST_WORDS, distilled_verbalizer
from promptopt.tasks.classification.predictor import Majority
from promptopt.tasks.classification.problem import WordProblem
from promptopt.tasks.classification.reporting import HeadReporting
from promptopt.tasks.classification.verbalizers import VerbalizerOptions, calibrated

# The words come from the likeliest of the task LM's commonest words.
COMMON_WORDS, LIKELY_WORDS = 30_000, 5000
# They are fitted on at most this many labelled rows, with this much of each label's probability spread over all.
DISTILLED_ROWS, LABEL_SMOOTHING = 1000, 0.1
SEARCHED_WORDS, CALIBRATED_ON = 2, 256


class FittedReading(HeadReading):
    """One label a row."""

    def __init__(self, context: Context, builder: HeadBuilder, options: VerbalizerOptions) -> None:
        super().__init__(context, builder, HeadReporting(context.splits, context.settings.data))
        self.options, self.lm = options, self.panel.lm
        # Once there is a search, it knows the runners-up.
        self.problem: WordProblem | None = None
        self._alone = cache(self._fit_words)

    def wrap(self, builder: HeadBuilder, prompt: Prompt, is_final: bool, includes_test: bool = False) -> Predictor:
        if is_final and self._scores_words:
            alone = self._alone(prompt)
        else:
            alone = TextPrompt.of(prompt, self.lm, Verbalizer(self._given, dict.fromkeys(self._given, 0.0)))
        # The builder moves on, so what the export needs of it is taken now.
        fields = cache(partial(self.fields, builder.snapshot(), prompt, is_final, includes_test))
        return HeadClassifier(prompt, self.panel.names.labels, builder.head, alone, fields)

    def runner_up(self, prompt: PromptSource) -> Predictor | None:
        verbalizer = self.problem.known_verbalizer(prompt) if self.problem else None
        return TextPrompt.of(Prompt(prompt.text, prompt.template), self.lm, verbalizer) if verbalizer else None

    def search_words(self) -> LabelWords:
        """The user's words or the names, unless those say nothing or would each take several tokens."""
        plan, options = self.lm.plan, self.options
        are_short = all(plan.token_count(own[0]) == 1 for own in options.given.values())
        if options.automatic and not (options.ready and are_short and self.panel.names.are_meaningful):
            return self._distilled(self.start, SEARCHED_WORDS).words
        return self._given

    def baselines(self, winner: Predictor) -> Mapping[str, Baseline | None]:
        assert isinstance(winner, HeadClassifier) and winner.alone is not None
        found, splits, alone = dict(super().baselines(winner)), self.context.splits, winner.alone
        empty = Prompt("", self.template)
        found["majority"] = partial(Majority, empty, splits.labels, splits.train) if splits.train else None
        if not self._scores_words:
            return found
        if self.options.ready:
            found["empty_tuned"] = found["empty"]
            found["empty"] = partial(TextPrompt.of, empty, self.lm, Verbalizer(self._given))
        compares = alone.prompt.text
        return {"plain": lambda: alone, "plain_empty": partial(self._alone, empty) if compares else None, **found}

    @property
    def _scores_words(self) -> bool:
        """An entailment model would take a pass for each of very many labels. An update refits only the head."""
        is_slow = self.lm.plan.can.entails and len(self._given) > JUDGED_LABELS
        return self.reads_task_lm and not (is_slow or self.context.parent)

    @cached_property
    def _given(self) -> LabelWords:
        names = self.panel.names
        if self.lm.plan.can.entails and self.context.settings.task.words is None:
            return {label: [claim] for label, claim in zip(names.labels, names.claims(), strict=True)}
        return self.options.given

    def _fit_words(self, prompt: Prompt) -> TextPrompt:
        if self.options.automatic:
            return TextPrompt.of(prompt, self.lm, self._distilled(prompt, MOST_WORDS))
        plain = TextPrompt.of(prompt, self.lm, Verbalizer(self._given))
        if not any(self.options.calibrate):
            return plain
        guessed = self.context.pool.surer(1.0) if self.context.pool else []
        rows = [*balanced(self.builder.fitter.rows, 0), *guessed][:CALIBRATED_ON]
        return TextPrompt.of(prompt, self.lm, calibrated(self._given, plain.scores(rows), rows, self.context.shares))

    def _distilled(self, prompt: Prompt, most: int) -> Verbalizer:
        (words, rows), labels, pool = self._vocabulary, self.panel.names.labels, self.context.pool
        if len(words) < len(labels):
            return Verbalizer(self.options.given)
        examples: list[Example] = balanced(self.builder.fitter.rows, 0)[:DISTILLED_ROWS]
        targets = (1 - LABEL_SMOOTHING) * targets_of(examples, labels) + LABEL_SMOOTHING / len(labels)
        if pool:
            examples, targets = [*examples, *pool.rows], np.vstack([targets, pool.probabilities])
        states = StateReader(self.lm, prompt).features(excerpts(examples, SEARCHED))
        likely = np.argsort(-(rows[:, :-1] @ states.mean(0) + rows[:, -1]), kind="stable")[:LIKELY_WORDS]
        logits, shown = states @ rows[likely, :-1].T + rows[likely, -1], self.context.show_progress
        with closing(RowProgress("Choosing label words", shown and most == MOST_WORDS, most)) as progress:
            return distilled_verbalizer(logits, targets, labels, [words[i] for i in likely], most, progress.advance)

    @cached_property
    def _vocabulary(self) -> tuple[Sequence[str], np.ndarray]:
        words = self.options.spell(tuple(filter(is_plain_word, self.lm().whole_words()))[:COMMON_WORDS])
        return words, self.lm().output_rows(words)
