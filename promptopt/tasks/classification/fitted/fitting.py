"""From a prompt and the user's rows to a fitted classifier."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from promptopt.data.examples import Example, Splits
from promptopt.data.splitting import text_key
from promptopt.models.embedder import Embedder
from promptopt.models.interface import TaskLM
from promptopt.prompts.prompt import PromptSource, paired
from promptopt.prompts.verbalizer import LabelWords, Verbalizer
from promptopt.prompts.words import is_plain_word
from promptopt.runs.export import EmbedderExport, HeadExport
from promptopt.search.progress import RowProgress
from promptopt.search.sampling import capped
from promptopt.tasks.classification.fitted import ridge
from promptopt.tasks.classification.fitted.distillation import MOST_WORDS, distilled_verbalizer
from promptopt.tasks.classification.fitted.features import EMBEDDING, STATE, States, label_vectors, spoken, texts_of
from promptopt.tasks.classification.fitted.predictor import HeadClassifier
from promptopt.tasks.classification.predictor import WordClassifier, measure
from promptopt.tasks.classification.rewards import softmax, truth_of
from promptopt.tasks.classification.verbalizers import VerbalizerOptions, calibrated_classifier

# A fit takes at most this many labelled and unlabelled rows. Its time grows with the cube of their sum.
LABELLED_ROWS, UNLABELLED_ROWS = 2000, 500
# The plain prompt's words come from the likeliest of the task LM's commonest words.
COMMON_WORDS, LIKELY_WORDS = 30_000, 5000
# When the plain prompt imitates true labels, this much of their probability is spread over all the labels.
LABEL_SMOOTHING = 0.1
CHUNK_ROWS = 64


class Fitter:
    """It fits a head for any prompt, on the same rows. It remembers their features, so each is computed once."""

    def __init__(
        self, lm: TaskLM, embedder: Embedder | None, options: VerbalizerOptions, splits: Splits, show_progress: bool
    ) -> None:
        self.lm, self.embedder, self.options, self.show_progress = lm, embedder, options, show_progress
        self.labels, self.words = list(options.given), spoken(options.given)
        self.labelled = at_most(LABELLED_ROWS, distinct([*splits.train, *splits.dev]))
        # `eval` may be given test rows that the run had among its unlabelled ones.
        tested = set(map(text_key, splits.test))
        self.unlabelled = [row for row in splits.unlabelled if text_key(row) not in tested][:UNLABELLED_ROWS]
        self._known: dict[tuple[PromptSource | None, tuple[str, ...]], np.ndarray] = {}

    @cached_property
    def label_states(self) -> np.ndarray:
        """[labels, width]: a state's product with these is the mean logit of each label's tokens, less its bias."""
        return label_vectors(self.lm.output_rows(_flat(self.words))[:, :-1], self.words)

    def classifier(
        self, prompt: PromptSource, more: Sequence[Example] = (), with_plain: bool = False
    ) -> HeadClassifier:
        """`more` joins the labelled rows. With `with_plain`, the plain prompt's label words are chosen too."""
        rows = at_most(LABELLED_ROWS, distinct([*self.labelled, *more]))
        truth, views = truth_of(rows, self.labels), self.views(prompt, rows)
        fits = {name: ridge.fit({name: view}, truth) for name, view in views.items()}
        best = fits[STATE]
        if EMBEDDING in views:
            fits["both"] = ridge.fit(views, truth)
            best = min(best, fits["both"], key=lambda each: each.errors.mean())
        embeds, sharpness = EMBEDDING in best.head.weights, best.sharpness(truth)
        shift = _class_shift(sharpness * best.held_out, truth)
        held_out = dict(zip(map(text_key, rows), sharpness * best.held_out + shift, strict=True))

        # Self-training: the surer half of the unlabelled rows join the fit, under the labels that it gives them.
        head, targets, added = best.head, _smoothed(truth, len(self.labels)), 0
        if self.unlabelled:
            guesses = softmax(sharpness * head.scores(self.features(prompt, embeds, self.unlabelled)) + shift)
            kept = surer_half(guesses)
            together = self.views(prompt, [*rows, *(self.unlabelled[i] for i in kept)], embeds)
            head = ridge.fit(together, np.concatenate([truth, guesses[kept].argmax(1)]), [best.penalty]).head
            targets, added = np.concatenate([targets, guesses]), len(kept)

        spec = HeadExport(
            labels=self.labels,
            template=prompt.template.text(prompt.text),
            weights=_listed(sharpness * head.weights[STATE]),
            bias=_listed(sharpness * head.bias + shift),
            embedder=self._exported_embedder(sharpness * head.weights[EMBEDDING]) if embeds else None,
            labelled_rows=len(rows),
            unlabelled_rows=added,
            held_out_accuracy={name: measure(each.held_out, truth).scores["accuracy"] for name, each in fits.items()},
        )
        fitted = HeadClassifier(prompt, self.labels, partial(self.features, prompt, embeds), spec, held_out=held_out)
        if not with_plain:
            return fitted
        if not self.options.automatic:
            return replace(fitted, plain=self._with_given_words(prompt))
        states = self.features(prompt, False, [*rows, *self.unlabelled])[STATE]
        return replace(fitted, plain=self._distilled(prompt, states, targets, MOST_WORDS))

    def plain(self, prompt: PromptSource, states: np.ndarray, rows: Sequence[Example]) -> WordClassifier:
        """A quick choice of label words for a prompt that is not the winner, from states that are known already."""
        truth = truth_of(rows, self.labels)
        if len(set(truth)) < len(self.labels) or not self.options.automatic:
            return WordClassifier.of(prompt, self.lm, Verbalizer(self.options.given))
        return self._distilled(prompt, states.astype(np.float32), _smoothed(truth, len(self.labels)), 2)

    def views(self, prompt: PromptSource, rows: Sequence[Example], embeds: bool = True) -> dict[str, ridge.View]:
        states = self._remembered(prompt, rows, lambda some: States(self.lm)(paired(prompt, some)))
        return {STATE: ridge.View(states, self.label_states)} | (self.embedded(prompt, rows) if embeds else {})

    def embedded(self, prompt: PromptSource, rows: Sequence[Example]) -> dict[str, ridge.View]:
        """The embedder's view, if there is an embedder."""
        if (embedder := self.embedder) is None:
            return {}
        found = self._remembered(None, rows, lambda some: embedder.embed(texts_of(prompt, some)))
        return {EMBEDDING: ridge.View(found, self._label_embeddings)}

    def features(self, prompt: PromptSource, embeds: bool, rows: Sequence[Example]) -> Mapping[str, np.ndarray]:
        return {name: view.features for name, view in self.views(prompt, rows, embeds).items()}

    def _remembered(
        self, prompt: PromptSource | None, rows: Sequence[Example], compute: Callable[[list[Example]], np.ndarray]
    ) -> np.ndarray:
        keys = [(prompt, tuple(row.fields.values())) for row in rows]
        missing = {key: row for key, row in zip(keys, rows, strict=True) if key not in self._known}
        # Rows of like length need less padding.
        order = sorted(missing, key=lambda key: sum(map(len, key[1])))
        with closing(
            RowProgress("Reading rows", self.show_progress and len(order) > CHUNK_ROWS, len(order))
        ) as progress:
            for chunk in (order[start : start + CHUNK_ROWS] for start in range(0, len(order), CHUNK_ROWS)):
                self._known |= zip(chunk, compute([missing[key] for key in chunk]), strict=True)
                progress.advance(len(chunk))
        return np.stack([self._known[key] for key in keys])

    @cached_property
    def _label_embeddings(self) -> np.ndarray:
        assert self.embedder is not None
        return label_vectors(self.embedder.embed([word.strip() for word in _flat(self.words)]), self.words)

    @cached_property
    def _vocabulary(self) -> tuple[Sequence[str], np.ndarray]:
        words = self.options.spell(tuple(filter(is_plain_word, self.lm.whole_words()))[:COMMON_WORDS])
        return words, self.lm.output_rows(words)

    def _with_given_words(self, prompt: PromptSource) -> WordClassifier:
        words, rows = self.options.given, self.labelled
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

    def _exported_embedder(self, weights: np.ndarray) -> EmbedderExport:
        assert self.embedder is not None
        source, limit = self.embedder.source, self.embedder.max_length
        return EmbedderExport(
            name=source.name, revision=source.hub_revision, max_length=limit, weights=_listed(weights)
        )


def distinct(rows: Sequence[Example]) -> list[Example]:
    """One row for each text and label. Leave-one-out would otherwise score a row with its copy still in the fit."""
    return list({(text_key(row), row.label): row for row in rows}.values())


def at_most(limit: int, rows: Sequence[Example]) -> list[Example]:
    """A sample in the classes' own proportions, with a row of every class."""
    sample = capped(rows, limit, 0)
    present = {row.label for row in sample}
    return [*sample, *{row.label: row for row in rows if row.label not in present}.values()]


def surer_half(probabilities: np.ndarray) -> list[int]:
    """Of the rows that each label is predicted for, the half with the highest probability."""
    ranked = np.argsort(-probabilities.max(1), kind="stable")
    groups = (ranked[probabilities[ranked].argmax(1) == label] for label in range(probabilities.shape[1]))
    return sorted(int(row) for group in groups for row in group[: len(group) // 2])


def _class_shift(scores: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Ridge regression neglects rare classes. This lifts them, if held-out accuracy plus macro-F1 gains."""
    rarity = -np.log(np.bincount(truth, minlength=scores.shape[1]).clip(1))
    shifts = (share * (rarity - rarity.mean()) for share in (0.0, 0.5, 1.0))
    return max(shifts, key=lambda shift: sum(measure(scores + shift, truth).scores.values()))


def _smoothed(truth: np.ndarray, count: int) -> np.ndarray:
    return np.asarray((1 - LABEL_SMOOTHING) * np.eye(count)[truth] + LABEL_SMOOTHING / count)


def _flat(words: LabelWords) -> list[str]:
    return [word for own in words.values() for word in own]


def _listed(values: np.ndarray) -> list:
    """With seven digits, which is all that the features have."""
    return list(np.char.mod("%.7g", values).astype(float).tolist())
