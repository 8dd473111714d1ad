"""From a prompt and the user's rows to a fitted classifier."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from statistics import median_low

import numpy as np

from promptopt.data.examples import Example, Splits
from promptopt.data.splitting import text_key
from promptopt.models.embedder import Embedder
from promptopt.models.interface import TaskLM
from promptopt.progress import RowProgress
from promptopt.prompts.prompt import PromptSource
from promptopt.prompts.verbalizer import Verbalizer
from promptopt.prompts.words import is_plain_word
from promptopt.search.sampling import capped
from promptopt.tasks.classification.fitted import ridge
from promptopt.tasks.classification.fitted.distillation import MOST_WORDS, distilled_verbalizer
from promptopt.tasks.classification.fitted.features import EMBEDDING, STATE
from promptopt.tasks.classification.fitted.predictor import HeadClassifier
from promptopt.tasks.classification.fitted.views import Views
from promptopt.tasks.classification.fitted.zero_shot import surer_half, zero_shot_head
from promptopt.tasks.classification.predictor import WordClassifier, measure
from promptopt.tasks.classification.rewards import softmax, truth_of
from promptopt.tasks.classification.verbalizers import VerbalizerOptions, calibrated_classifier

# A fit takes at most this many labelled and unlabelled rows. Its time grows with the cube of their sum.
LABELLED_ROWS, UNLABELLED_ROWS = 2000, 500
# The plain prompt's words come from the likeliest of the task LM's commonest words.
COMMON_WORDS, LIKELY_WORDS = 30_000, 5000
# When the plain prompt imitates true labels, this much of their probability is spread over all the labels.
LABEL_SMOOTHING = 0.1
# A label without examples gets at least this many unlabelled rows in their place.
FEWEST_STAND_INS = 2


class Fitter(Views):
    """It fits a head for any prompt, on the same rows."""

    def __init__(
        self, lm: TaskLM, embedder: Embedder | None, options: VerbalizerOptions, splits: Splits, show_progress: bool
    ) -> None:
        super().__init__(lm, embedder, options.given, options.descriptions, show_progress)
        self.options = options
        self.labelled = at_most(LABELLED_ROWS, distinct([*splits.train, *splits.dev]))
        # `eval` may be given test rows that the run had among its unlabelled ones.
        tested = set(map(text_key, splits.test))
        self.unlabelled = [row for row in splits.unlabelled if text_key(row) not in tested][:UNLABELLED_ROWS]

    def classifier(
        self, prompt: PromptSource, more: Sequence[Example] = (), with_plain: bool = False
    ) -> HeadClassifier:
        """`more` joins the labelled rows. With `with_plain`, the plain prompt's label words are chosen too."""
        rows = at_most(LABELLED_ROWS, distinct([*self.labelled, *more]))
        fitted = self._from_labels(prompt, rows) if rows else self._from_names(prompt)
        if not with_plain:
            return fitted
        if not self.options.automatic:
            return replace(fitted, plain=self._with_given_words(prompt))
        targets = [_smoothed(truth_of(rows, self.labels), len(self.labels)), fitted.probabilities(self.unlabelled)]
        states = self.features(prompt, False, [*rows, *self.unlabelled])[STATE]
        return replace(fitted, plain=self._distilled(prompt, states, np.concatenate(targets), MOST_WORDS))

    def stand_ins(self, prompt: PromptSource) -> list[Example]:
        """For each label without examples, the unlabelled rows that are most like it, under that label."""
        sizes = Counter(row.label for row in self.labelled)
        if len(sizes) == len(self.labels) or not self.unlabelled:
            return []
        guesses, found = self._from_names(prompt).probabilities(self.unlabelled), dict[int, str]()
        missing = [(index, label) for index, label in enumerate(self.labels) if label not in sizes]
        for index, label in missing:
            free = (row for row in np.argsort(-guesses[:, index], kind="stable").tolist() if row not in found)
            found |= dict.fromkeys(islice(free, FEWEST_STAND_INS), label)
        for index, label in missing:
            more = median_low(sizes.values()) if sizes else len(guesses)
            surer = sorted(surer_half(guesses), key=lambda row: -guesses[row, index])
            found = dict.fromkeys([row for row in surer if guesses[row].argmax() == index][:more], label) | found
        return [replace(self.unlabelled[row], label=label) for row, label in found.items()]

    def _from_labels(self, prompt: PromptSource, labelled: Sequence[Example]) -> HeadClassifier:
        rows = [*labelled, *self.stand_ins(prompt)]
        truth, views = truth_of(rows, self.labels), self.views(prompt, rows)
        fits = {name: ridge.fit({name: view}, truth) for name, view in views.items()}
        best = fits[STATE]
        if EMBEDDING in views:
            fits["both"] = ridge.fit(views, truth)
            best = min(best, fits["both"], key=lambda each: each.errors.mean())
        embeds, sharpness = EMBEDDING in best.head.weights, best.sharpness(truth)
        shift = _class_shift(sharpness * best.held_out, truth, self.options.metric)

        # Self-training: the surer half of the unlabelled rows join the fit, under the labels that it gives them.
        head, kept, held_out = best.head, [], sharpness * best.held_out + shift
        if self.unlabelled:
            features = self.features(prompt, embeds, self.unlabelled)
            guesses = softmax(sharpness * head.scores(features) + shift)
            kept = surer_half(guesses)
            together = self.views(prompt, [*rows, *(self.unlabelled[i] for i in kept)], embeds)
            head = ridge.fit(together, np.concatenate([truth, guesses[kept].argmax(1)]), [best.penalty]).head
            sharpness = _as_sure_as(guesses, head.scores(features), shift, sharpness)

        head = ridge.Head(
            {name: sharpness * each for name, each in head.weights.items()}, sharpness * head.bias + shift
        )
        accuracy = {name: measure(each.held_out, truth).scores["accuracy"] for name, each in fits.items()}
        by_text = dict(zip(map(text_key, labelled), held_out, strict=False))
        return replace(self._classifier(prompt, head, len(labelled), len(kept), accuracy), held_out=by_text)

    def _from_names(self, prompt: PromptSource) -> HeadClassifier:
        return self._classifier(
            prompt, zero_shot_head(self.views(prompt, self.unlabelled)), 0, len(self.unlabelled), {}
        )

    def _classifier(
        self, prompt: PromptSource, head: ridge.Head, labelled: int, unlabelled: int, accuracy: dict[str, float]
    ) -> HeadClassifier:
        counts = {"labelled_rows": labelled, "unlabelled_rows": unlabelled, "held_out_accuracy": accuracy}
        spec = self.exported(prompt, head).model_copy(update=counts)
        return HeadClassifier(prompt, self.labels, partial(self.features, prompt, bool(spec.embedder)), spec)

    def plain(self, prompt: PromptSource, states: np.ndarray, rows: Sequence[Example]) -> WordClassifier:
        """A quick choice of label words for a prompt that is not the winner, from states that are known already."""
        truth = truth_of(rows, self.labels)
        if len(set(truth)) < len(self.labels) or not self.options.automatic:
            return WordClassifier.of(prompt, self.lm, Verbalizer(self.options.given))
        return self._distilled(prompt, states.astype(np.float32), _smoothed(truth, len(self.labels)), 2)

    @cached_property
    def _vocabulary(self) -> tuple[Sequence[str], np.ndarray]:
        words = self.options.spell(tuple(filter(is_plain_word, self.lm.whole_words()))[:COMMON_WORDS])
        return words, self.lm.output_rows(words)

    def _with_given_words(self, prompt: PromptSource) -> WordClassifier:
        words, rows = self.options.given, self.labelled + self.stand_ins(prompt)
        if not any(self.options.calibrate):
            return WordClassifier.of(prompt, self.lm, Verbalizer(words))
        return calibrated_classifier(prompt, self.lm, words, rows)

    def _distilled(self, prompt: PromptSource, states: np.ndarray, targets: np.ndarray, most: int) -> WordClassifier:
        words, rows = self._vocabulary
        if len(words) < len(self.labels):
            return WordClassifier.of(prompt, self.lm, Verbalizer(self.options.given))
        likely = np.argsort(-(rows[:, :-1] @ states.mean(0) + rows[:, -1]), kind="stable")[:LIKELY_WORDS]
        logits = states @ rows[likely, :-1].T + rows[likely, -1]
        with closing(RowProgress("Choosing label words", self.show_progress and most == MOST_WORDS, most)) as progress:
            verbalizer = distilled_verbalizer(
                logits, targets, self.labels, [words[i] for i in likely], most, progress.advance
            )
        return WordClassifier.of(prompt, self.lm, verbalizer)


def distinct(rows: Sequence[Example]) -> list[Example]:
    """One row for each text and label. Leave-one-out would otherwise score a row with its copy still in the fit."""
    return list({(text_key(row), row.label): row for row in rows}.values())


def at_most(limit: int, rows: Sequence[Example]) -> list[Example]:
    """A sample in the classes' own proportions, with a row of every class."""
    sample = capped(rows, limit, 0)
    present = {row.label for row in sample}
    return [*sample, *{row.label: row for row in rows if row.label not in present}.values()]


def _as_sure_as(probabilities: np.ndarray, scores: np.ndarray, shift: np.ndarray, most: float) -> float:
    """The factor for the scores that gives the same mean confidence. Self-training raises that more than accuracy."""
    wanted = probabilities.max(1).mean()
    return min(
        np.linspace(most, most / 10, 46), key=lambda each: abs(softmax(each * scores + shift).max(1).mean() - wanted)
    )


def _class_shift(scores: np.ndarray, truth: np.ndarray, metric: str) -> np.ndarray:
    """Ridge regression neglects rare classes. This lifts them as far as the metric gains on held-out rows.

    Unless the metric is one of accuracy and macro-F1, it is their sum.
    """

    def score(shift: np.ndarray) -> float:
        found = measure(scores + shift, truth).scores
        return found.get(metric, sum(found.values()))

    rarity = -np.log(np.bincount(truth, minlength=scores.shape[1]).clip(1))
    return max((share * (rarity - rarity.mean()) for share in (0.0, 0.5, 1.0, 1.5)), key=score)


def _smoothed(truth: np.ndarray, count: int) -> np.ndarray:
    return np.asarray((1 - LABEL_SMOOTHING) * np.eye(count)[truth] + LABEL_SMOOTHING / count)
