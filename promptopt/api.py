"""The Python API. `promptopt` exports these names, and nothing else in the package is public."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from promptopt.config.compose import compose
from promptopt.config.overrides import from_mapping
from promptopt.data.table import Table, table_from
from promptopt.errors import UserError
from promptopt.workflows import training
from promptopt.workflows.exports import read_export
from promptopt.workflows.predictors import Classifier, Generator
from promptopt.workflows.splits import read_splits

__all__ = ["Classifier", "Generator", "load", "optimize"]

# A Generator for generation tasks. With Any in its place, programs that classify need no isinstance check.
Learned = Classifier | Any


def optimize(
    data: Any,
    labels: Sequence[object] | None = None,
    *,
    dev: Any = None,
    test: Any = None,
    settings: Mapping[str, object] | None = None,
    progress: bool = True,
) -> Learned:
    """Learn a prompt, as `promptopt train task=classify` does. With another kind of `task`, this gives a `Generator`.

    Args:
        data: Texts to go with `labels`; or a DataFrame, a `datasets.Dataset`, a list of dicts, a dict of
            columns, a `(texts, labels)` tuple or a file's path. None, for a custom reward without data.
        labels: One label, or reference output, for each text.
        dev: Data in any of those forms; a path if `data` is one. By default it is split from `data`.
        test: The same. With neither, `data` is split 50/20/30.
        settings: Config keys, such as `{"budget.queries": 4000, "task_lm": "roberta-large"}`.
        progress: Whether to show progress on stderr.
    """
    given = {"train": data if labels is None else (data, labels), "dev": dev, "test": test}
    given = {split: each for split, each in given.items() if each is not None}
    paths = {f"data.{split}": each for split, each in given.items() if isinstance(each, str | os.PathLike)}
    if paths and len(paths) < len(given):
        raise UserError("Pass data, dev and test all as paths, or all in memory.")
    composed = compose({"task": "classify"} | from_mapping(settings or {}) | from_mapping(paths))
    tables = None if paths or not given else {split: _table(each, split) for split, each in given.items()}
    folder = training.start(composed, read_splits(composed, tables), progress)
    return load(folder.path, device=composed.device)


def load(path: str | os.PathLike[str], *, device: str = "auto", url: str | None = None) -> Learned:
    """From a run's folder or an exported JSON file. The model loads on the first prediction.

    `url` replaces the address of a run's endpoint.
    """
    kind = Generator if read_export(Path(path).expanduser()).generation else Classifier
    return kind(path, device=device, url=url)


def _table(data: Any, split: str) -> Table:
    if isinstance(data, tuple) and len(data) == 2 and not isinstance(data[0], Mapping):
        data = {"text": data[0], "label": data[1]}
    return table_from(data, split)
