"""promptopt as a scikit-learn estimator."""

import tempfile
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from promptopt.api import Classifier, load, optimize
from promptopt.config.overrides import from_mapping
from promptopt.data.labels import label_key
from promptopt.errors import UserError


class PromptClassifier(ClassifierMixin, BaseEstimator):
    """A text classifier that works with `clone`, `Pipeline` and `cross_val_score`.

    Args:
        settings: Config keys, as for `optimize`. Unless they name a `run.dir`, no run folder is kept.
        progress: Whether to show progress on stderr.

    Attributes:
        classes_: The labels as they were given, in the order of the columns of `predict_proba`.
        classifier_: The fitted `Classifier`, with its prompt and its scores.
    """

    def __init__(self, settings: Mapping[str, object] | None = None, progress: bool = False) -> None:
        self.settings, self.progress = settings, progress

    def fit(self, X: Any, y: Any) -> Self:
        """`X` is a list, an array, a Series or a one-column table of texts. The labels may be of any hashable type."""
        texts, labels = _column(X, "X"), _column(y, "y")
        classes = list(dict.fromkeys(labels))
        if any(label is None or label != label for label in classes):
            raise UserError("y has a missing label. Leave those rows out.")
        alike = len(set(map(type, classes))) == 1 and isinstance(classes[0], str | int | float | np.generic)
        classes.sort(key=None if alike else repr)
        names = _names(classes)
        given = dict(self.settings or {})
        with tempfile.TemporaryDirectory() as folder:
            own = {"task.labels": list(names.values())}
            scratch = {} if "run.dir" in from_mapping(given) else {"run.dir": folder}
            learned = optimize(
                texts, [names[each] for each in labels], settings=given | own | scratch, progress=self.progress
            )
            if scratch:
                learned.save(saved := Path(folder, "saved.json"))
                learned = load(saved, device=str(given.get("device", "auto")))
        self.classifier_: Classifier = learned
        self.classes_ = np.array(classes) if alike else np.fromiter(classes, object)
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """[texts, classes]."""
        check_is_fitted(self)
        found = self.classifier_.predict_proba(_column(X, "X"))
        return np.array([list(row.values()) for row in found]).reshape(len(found), len(self.classes_))

    def predict(self, X: Any) -> np.ndarray:
        best = self.predict_proba(X).argmax(1)
        return np.asarray(self.classes_[best])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string, tags.input_tags.one_d_array = True, True
        return tags


def _column(values: Any, name: str) -> list[Any]:
    shape = getattr(values, "shape", (0,))
    if isinstance(values, str) or shape[1:] not in ((), (1,)):
        raise UserError(f"{name} must be a list, an array, a Series or a table with one column.")
    return list(np.asarray(values).ravel().tolist()) if hasattr(values, "shape") else list(values)


def _names(classes: Sequence[Hashable]) -> dict[Hashable, str]:
    """The model reads the labels' names, so each stays as it prints, unless two would then count as one."""
    names = [" ".join(str(getattr(label, "name", label)).split()) for label in classes]
    keys = [label_key(name) for name in names]
    return {
        label: name if key and keys.count(key) == 1 else f"{name} {index}".strip()
        for index, (label, name, key) in enumerate(zip(classes, names, keys, strict=True))
    }
