"""A text as the set of its character n-grams, which needs no model and works in any script."""

from collections.abc import Sequence

import numpy as np

# Exports hold weights for these features, so they must not change. docs/reference/formats.md states them.
CHARACTERS = 2000


def ngram_vectors(texts: Sequence[str]) -> np.ndarray:
    """[texts, 4096], each of length 1."""
    from sklearn.feature_extraction.text import HashingVectorizer

    vectorizer = HashingVectorizer(
        analyzer="char_wb", ngram_range=(3, 4), n_features=4096, binary=True, alternate_sign=False, dtype=np.float32
    )
    return np.asarray(vectorizer.transform([text[:CHARACTERS] for text in texts]).toarray())
