"""Fitting a multi-label head, its probabilities and its threshold, all from leave-one-out scores."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from sklearn.linear_model import LogisticRegression

from promptopt.data.examples import Example
from promptopt.data.splitting import text_key
from promptopt.models.ngrams import ngram_vectors
from promptopt.prompts.prompt import PromptSource
from promptopt.search.sampling import capped
from promptopt.tasks.classification.fitted import ridge
from promptopt.tasks.classification.fitted.features import NGRAMS, texts_of
from promptopt.tasks.classification.fitted.fitting import LABELLED_ROWS
from promptopt.tasks.classification.fitted.predictor import HeadClassifier
from promptopt.tasks.classification.fitted.views import Views
from promptopt.tasks.multilabel.predictor import Tagger, truth_of

# Ridge regression shrinks a rare label's scores most, so they are divided by this power of their deviation.
RESCALING = 0.25
THRESHOLDS = np.linspace(0.9, 0.05, 35)


def fitted_tagger(views: Views, prompt: PromptSource, given: Sequence[Example], metric: str) -> Tagger:
    """The embedding of a whole text blurs its single words, on which a label often turns. N-grams keep them."""
    rows = capped(list({text_key(row): row for row in given}.values()), LABELLED_ROWS, 0)
    names = [" ".join(own) for own in views.words.values()]
    ngrams = ridge.View(ngram_vectors(texts_of(prompt, rows)), ngram_vectors(names))
    truth = truth_of(rows, views.labels)
    fit = ridge.regress(views.views(prompt, rows) | {NGRAMS: ngrams}, truth)
    scale = (fit.held_out.std(0) + 1e-3) ** -RESCALING
    # Platt scaling. The two added points keep it finite where the held-out scores make no mistake.
    scores, wanted = np.append(fit.held_out * scale, [scale.mean(), 0]), np.append(truth, [0, 1])
    platt = LogisticRegression(C=1e3).fit(scores[:, None], wanted)
    slopes, bias = platt.coef_.item() * scale, platt.intercept_.item()
    head = ridge.Head(
        {name: slopes[:, None] * each for name, each in fit.head.weights.items()}, slopes * fit.head.bias + bias
    )
    log_odds = slopes * fit.held_out + bias
    threshold = max(THRESHOLDS, key=lambda least: _f1(truth, log_odds >= np.log(least / (1 - least)), metric))
    spec = views.exported(prompt, head).model_copy(update={"labelled_rows": len(rows)})
    classifier = HeadClassifier(prompt, views.labels, partial(views.features, prompt, True), spec)
    thresholds = dict.fromkeys(views.labels, round(float(threshold), 3))
    return Tagger(prompt, classifier, thresholds, dict(zip(map(text_key, rows), log_odds, strict=True)))


def _f1(truth: np.ndarray, given: np.ndarray, metric: str) -> float:
    axis = 0 if metric == "macro_f1" else None
    return float(np.mean(2 * (truth * given).sum(axis) / np.maximum((truth + given).sum(axis), 1)))
