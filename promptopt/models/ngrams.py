"""A text as the set of its character n-grams, which needs no model and works in any script."""

from collections import Counter
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

# Exports hold weights for these features, so they must not change. docs/reference/formats.md states them.
CHARACTERS = 2000
# An n-gram is common if this many texts have it.
FEWEST_TEXTS = 3


def ngram_vectors(texts: Sequence[str], kept: Container[str] | None = None) -> np.ndarray:
    """Return [texts, 4096], each of length 1. With `kept`, any other n-gram is left out."""
    vectorizer = _vectorizer()
    if kept is not None:
        # An analyzer follows its vectorizer's settings, so this one needs a vectorizer of its own.
        ngrams = _vectorizer().build_analyzer()
        vectorizer.set_params(analyzer=lambda text: [each for each in ngrams(text) if each in kept], ngram_range=(1, 1))
    return np.asarray(vectorizer.transform([text[:CHARACTERS] for text in texts]).toarray())


def common_ngrams(texts: Sequence[str]) -> frozenset[str]:
    ngrams = _vectorizer().build_analyzer()
    counts = Counter(each for text in texts for each in set(ngrams(text)))
    return frozenset(each for each, count in counts.items() if count >= FEWEST_TEXTS)


def _vectorizer() -> Any:
    from sklearn.feature_extraction.text import HashingVectorizer

    return HashingVectorizer(
        analyzer="char_wb", ngram_range=(3, 4), n_features=4096, binary=True, alternate_sign=False, dtype=np.float32
    )
