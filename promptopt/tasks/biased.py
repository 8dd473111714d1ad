"""Under a logit bias, a chat model may reply only with one token for each label. This file finds those tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from promptopt.data.examples import Example
from promptopt.heads import ridge
from promptopt.models.chat import ChatLM
from promptopt.prompts.messages import ChatPrompt
from promptopt.prompts.prompt import LabelWords
from promptopt.prompts.words import is_plain_word
from promptopt.tasks.classifiers import WordClassifier
from promptopt.tasks.rewards import truth_of
from promptopt.tasks.verbalizers import calibrated

STARTS = 8
SWEEPS = 3
# The regression that smooths the labels reads about this many of the words.
SMOOTHING_WORDS = 2000
# A server's rounding may move a logit by this much, so words that hardly differ from row to row are of no use.
NOISE = 0.3


@dataclass(frozen=True, eq=False)
class BiasedReply(WordClassifier):
    """Its verbalizer has one token for each label, and its offsets are the request's logit bias."""

    prompt: ChatPrompt
    lm: ChatLM
    # Each label's token has this id.
    ids: Mapping[str, int] = field(kw_only=True)

    @staticmethod
    def fitted(
        lm: ChatLM, prompt: ChatPrompt, words: LabelWords, rows: Sequence[Example], priors: Mapping[str, float] | None
    ) -> "BiasedReply":
        """The bias takes out the model's liking for a token, and then favours the commoner labels."""
        scores = lm.score([prompt.render(row) for row in rows], [token for (token,) in words.values()])
        ids = {label: lm.token_id(token) for label, (token,) in words.items()}
        return BiasedReply(prompt, list(words), calibrated(words, scores, rows, priors), lm, ids=ids)

    @property
    def reading(self) -> str:
        return "reply under a logit bias"

    def scores(self, rows: Sequence[Example]) -> np.ndarray:
        offsets = self.verbalizer.offsets or {}
        bias = {token: offsets[label] for label, (token,) in self.verbalizer.words.items()}
        return self.lm.under_bias([self.prompt.render(row) for row in rows], bias, [self.ids[x] for x in self.labels])


def first_tokens(lm: ChatLM, names: Mapping[str, str], space: str) -> LabelWords | None:
    """Return the first token of each label's name, if those all differ."""
    tokens = [token for name in names.values() if (token := lm.first_token(space + name))]
    return (
        {label: [token] for label, token in zip(names, tokens, strict=True)} if len(set(tokens)) == len(names) else None
    )


def telling_tokens(lm: ChatLM, prompt: ChatPrompt, rows: Sequence[Example], labels: Sequence[str]) -> LabelWords | None:
    """Return a word for each label, such that their scores together best tell the labels apart.

    Among thousands of words, some would fit the labels by chance. So the words imitate a ridge regression instead.
    """
    words, scores = lm.next_words([prompt.render(row) for row in rows], is_plain_word)
    if len(words) < len(labels):
        return None
    scores = scores - scores.mean(1, keepdims=True)
    scores -= scores.mean(0)
    features = scores[:, :: max(1, len(words) // SMOOTHING_WORDS)]
    targets = np.eye(len(labels))[truth_of(rows, labels)]
    fit = ridge.regress(features, np.zeros((len(labels), features.shape[1])), targets)
    chosen = most_alike(np.ascontiguousarray(scores.T), (features @ fit.weights.T).astype(scores.dtype))
    return {label: [words[index]] for label, index in zip(labels, chosen, strict=True)}


def most_alike(scores: np.ndarray, wanted: np.ndarray) -> list[int]:
    """From `scores` [words, rows], pick a word for each column of `wanted` [rows, labels], by coordinate ascent.

    It maximises their cosine. Only differences between labels decide a reply, so both lose their mean over the labels.
    """
    rows, labels = wanted.shape
    products = scores @ (wanted - wanted.mean(1, keepdims=True))
    squares = np.square(scores).sum(1)
    random = np.random.default_rng(0)
    found = []
    for _ in range(STARTS):
        chosen = random.permutation(len(scores))[:labels]
        for label in list(range(labels)) * SWEEPS:
            others = np.delete(chosen, label)
            total = scores[others].sum(0)
            spread = squares[others].sum() + squares - (total @ total + 2 * (scores @ total) + squares) / labels
            agreement = products[others, np.delete(np.arange(labels), label)].sum() + products[:, label]
            cosines = agreement / np.sqrt(spread.clip(0) + NOISE**2 * rows * (labels - 1))
            cosines[others] = -np.inf
            chosen[label] = cosines.argmax()
        found.append((cosines.max(), chosen.tolist()))
    return list(max(found)[1])
