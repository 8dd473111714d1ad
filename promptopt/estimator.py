"""promptopt as a scikit-learn estimator."""

import re
import tempfile
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from itertools import chain, count
from numbers import Real
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from promptopt.api import Classifier, load, optimize
from promptopt.config.overrides import from_mapping, parse, split, unquote
from promptopt.data.labels import label_key
from promptopt.data.table import cell_text, is_nested
from promptopt.errors import UserError
from promptopt.runs.folder import LOCK


class PromptClassifier(ClassifierMixin, BaseEstimator):
    """A text classifier that works with `clone`, `Pipeline`, cross-validation and grid searches.

    Args:
        settings: Config keys, as for `optimize`. Unless they name a `run.dir`, no run folder is kept. A grid
            search sets a single one as in `settings__task.effort` or `settings__task__effort`.
        progress: Whether to show progress on stderr.

    Attributes:
        classes_: The labels as they were given, in the order of the columns of `predict_proba`.
        classifier_: The fitted `Classifier`, with its prompt and its scores.
    """

    def __init__(self, settings: Mapping[str, object] | None = None, progress: bool = False) -> None:
        self.settings = settings
        self.progress = progress

    def set_params(self, **params: Any) -> Self:
        single = {key: params.pop(key) for key in list(params) if key.startswith("settings__") or "." in key}
        super().set_params(**params)
        if single:
            changes = {key.removeprefix("settings__").replace("__", "."): value for key, value in single.items()}
            self.settings = {key: each for key, each in (self.settings or {}).items() if key not in changes} | changes
        return self

    def fit(self, X: Any, y: Any) -> Self:
        """`X` is a list, an array, a Series or a one-column table of texts.

        A label may be of any hashable type. None, NaN, `pd.NA` and -1 mark a row that has none. For several labels
        a row, `y` is a matrix of 0 and 1, or holds a list or a set for each row.
        """
        given = dict(self.settings or {})
        texts = _column(X, "X")
        typed = from_mapping(given)
        listed = parse(typed["task.labels"]) if typed.get("task.labels", "null") != "null" else []
        wanted = [each.strip() for each in split(listed, ",")] if isinstance(listed, str) else [*map(str, listed)]
        rows, classes, self._form = _rows_of(y, wanted)
        columns = list(getattr(y, "columns", ())) if self._form == "matrix" else []
        names = dict(zip(classes, _names(columns or classes, wanted), strict=True))
        cells = [[names[label] for label in row] for row in rows]
        own: dict[str, object] = {"task.labels": wanted or list(names.values())}
        own |= {} if self._form == "one" else {"task": "multilabel"}
        with tempfile.TemporaryDirectory() as scratch:
            keeps = typed.get("run.dir", "null") != "null"
            own["run.dir"] = _free(Path(unquote(typed["run.dir"])).expanduser()) if keeps else scratch
            labels = ["".join(each) for each in cells] if self._form == "one" else cells
            learned = optimize(texts, labels, settings=given | own, progress=self.progress)
            if not keeps:
                learned.save(saved := Path(scratch, "saved.json"))
                learned = load(saved, device=str(given.get("device", "auto")))
        self.classifier_: Classifier = learned
        self.classes_ = np.array(classes) if _are_alike(classes) else np.fromiter(classes, object)
        self._labels = list(names.values())
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """[texts, classes]."""
        check_is_fitted(self)
        found = self.classifier_.predict_proba(_column(X, "X"))
        return np.array([[row[label] for label in self._labels] for row in found]).reshape(-1, len(self.classes_))

    def predict(self, X: Any) -> Any:
        """The labels have the form that `y` had. A row with no prediction, such as an empty text, gets none."""
        check_is_fitted(self)
        found = self.classifier_.predict(_column(X, "X"))
        if self._form == "one":
            classes = np.append(self.classes_.astype(object), [None]) if None in found else self.classes_
            return classes[[-1 if label is None else self._labels.index(label) for label in found]]
        given = [[label in (own or ()) for label in self._labels] for own in found]
        return np.array(given, int) if self._form == "matrix" else [self.classes_[row].tolist() for row in given]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The score is the accuracy, in which a row with no prediction is wrong."""
        check_is_fitted(self)
        if self._form != "one":
            return super().score(X, y, sample_weight)
        right = [found == label for found, label in zip(self.predict(X), _column(y, "y"), strict=True)]
        return float(np.average(right, weights=sample_weight))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = True
        tags.input_tags.one_d_array = True
        tags.classifier_tags.multi_label = True
        return tags


def _column(values: Any, name: str) -> list[Any]:
    shape = getattr(values, "shape", (0,))
    if isinstance(values, str) or shape[1:] not in ((), (1,)):
        raise UserError(f"{name} must be a list, an array, a Series or a table with one column.")
    return list(np.asarray(values, object).ravel().tolist()) if hasattr(values, "shape") else list(values)


def _rows_of(y: Any, wanted: Sequence[str]) -> tuple[list[list[Any]], list[Any], str]:
    """Each row's labels, the classes in scikit-learn's order, and whether `y` has `one`, `lists` or a `matrix`."""
    y = y.toarray() if hasattr(y, "toarray") else y
    cells = np.asarray(y).tolist() if getattr(y, "shape", (0,))[1:] > (1,) else _column(y, "y")
    # A tuple can be one class, since it is hashable.
    if cells and all(is_nested(cell) and not isinstance(cell, tuple) for cell in cells):
        form = "lists"
        rows = list(map(list, cells))
        if len(set(map(len, rows))) == 1 and len(rows[0]) > 1 and {x for row in rows for x in row} <= {0, 1}:
            return [np.flatnonzero(row).tolist() for row in rows], list(range(len(rows[0]))), "matrix"
    else:
        form = "one"
        rows = [[cell] if isinstance(cell, str) or cell_text(cell) else [] for cell in cells]
    classes = list(dict.fromkeys(label for row in rows for label in row))
    # In a scale, or beside only one other class, -1 is a class too.
    is_scale = len(classes) == 2 or set(classes) <= {-1, 0, 1} or -2 in classes
    is_class = "-1" in wanted or (len(classes) == len(wanted) if wanted else is_scale)
    if form == "one" and -1 in classes and not is_class:
        rows = [[] if row == [-1] else row for row in rows]
        classes.remove(-1)
    return rows, sorted(classes, key=None if _are_alike(classes) else repr), form


def _are_alike(classes: Sequence[Any]) -> bool:
    return len(set(map(type, classes))) == 1 and isinstance(classes[0], str | int | float | np.generic)


def _names(classes: Sequence[Hashable], wanted: Sequence[str]) -> list[str]:
    """The model reads the labels' names, so each stays as it prints, unless two would then count as one."""
    names = [" ".join(str(getattr(label, "name", label)).split()) for label in classes]
    keys = [label_key(name) for name in names]
    by_key = {label_key(name): name for name in wanted}
    if not wanted:
        return [
            name if key and keys.count(key) == 1 else f"{name} {index}".strip()
            for index, (name, key) in enumerate(zip(names, keys, strict=True))
        ]
    # With more labels than two, a 0 and a 1 may stand for any two groups of them.
    if set(keys) <= set(by_key) and not (keys == ["0", "1"] and len(wanted) > 2):
        return [name if name in wanted else by_key[key] for name, key in zip(names, keys, strict=True)]
    _check_numbering(classes, wanted)
    return list(wanted)


def _check_numbering(classes: Sequence[Hashable], wanted: Sequence[str]) -> None:
    """Numbers take the names of `task.labels` in turn, unless a wrapper could have meant others by them."""
    if len(classes) != len(wanted) or not all(isinstance(each, Real) for each in classes):
        raise UserError(
            f"task.labels is {list(wanted)}, but y has the classes {list(classes)}. Pass those names in y. "
            "Under OneVsRestClassifier or OneVsOneClassifier, drop the wrapper: this estimator takes any number of "
            "classes, and several labels a row."
        )
    # scikit-learn's wrappers and encoders number the sorted labels from 0. Numerals sort as text or by value.
    by_value = sorted(wanted, key=float) if all(re.fullmatch(r"-?\d+(\.\d+)?", name) for name in wanted) else wanted
    if list(classes) == list(range(len(classes))) and not list(wanted) == sorted(wanted) == list(by_value):
        raise UserError(
            f"y holds numbers, and it is unclear whether they follow task.labels, {list(wanted)}, or the sorted "
            "names, as those of scikit-learn's wrappers and encoders do. If the numbers are your own, pass the names "
            "in y instead. If a wrapper made them from names, list task.labels in sorted order, and task.words to "
            "match. If it made them from numerals, leave out task.labels."
        )


def _free(folder: Path) -> Path:
    """Each fit keeps its own run, so that those of a cross-validation lie in `run`, `run-2` and so on."""
    for path in chain([folder], (folder.with_name(f"{folder.name}-{number}") for number in count(2))):
        # Of the fits that run at once, only one can make this file.
        with suppress(FileExistsError):
            path.mkdir(parents=True, exist_ok=True)
            if not any(path.iterdir()):
                (path / LOCK).touch(exist_ok=False)
                break
    return path
