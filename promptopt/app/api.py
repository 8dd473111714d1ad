"""The Python API. `promptopt` exports these names, and nothing else in the package is public."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from promptopt.app import training
from promptopt.app.config import compose
from promptopt.app.exports import read_export
from promptopt.app.overrides import from_mapping
from promptopt.app.splits import read_splits
from promptopt.data.examples import Example
from promptopt.data.table import Table, table_from
from promptopt.data.template import Template
from promptopt.errors import UserError
from promptopt.models.loading import plan_model
from promptopt.pretrained import pick_device
from promptopt.runs.folder import RunFolder
from promptopt.runs.records import BySplit, Export
from promptopt.runs.storage import to_json, write_atomically
from promptopt.search.answers import Answer
from promptopt.search.evaluation import probabilities
from promptopt.tasks.classification import Classification

Scores = dict[str, dict[str, float]]
Texts = Iterable[str] | Iterable[Mapping[str, str]]


class Classifier:
    """A learned prompt, with its model, template and label words. Get one from `optimize` or `load`.

    Attributes:
        prompt: The learned text.
        template: The model's whole input, with slots for the text and the answer.
        labels: The labels, always as strings.
        run_dir: The run's folder, or None for an exported file.
        metrics: By split, `accuracy`, `macro_f1` and `examples`. Empty for an exported file.
        baselines: The same for `empty`, `majority` and any other baseline.
    """

    def __init__(self, path: str | os.PathLike[str], *, device: str = "auto") -> None:
        path = Path(path).expanduser()
        self._export: Export = read_export(path)
        self._device = pick_device(device)
        self._template = Template.parse(self._export.source_template)
        self.prompt: str = self._export.prompt
        self.template: str = self._export.template
        self.labels: list[str] = list(self._export.labels)
        self.run_dir: Path | None = path if path.is_dir() else None
        result = RunFolder(path).finished_result()
        self.metrics: Scores = _plain(result.metrics) if result else {}
        self.baselines: dict[str, Scores] = {
            name: _plain(scores) for name, scores in (result.baselines if result else {}).items() if scores
        }

    def __repr__(self) -> str:
        return f"Classifier(prompt={self.prompt!r}, task_lm={self._export.task_lm!r}, labels={self.labels!r})"

    def predict(self, texts: Texts) -> list[str]:
        """A label for each text. Where the template has several slots, pass a dict for each row."""
        return [max(row, key=row.__getitem__) for row in self.predict_proba(texts)]

    def predict_proba(self, texts: Texts) -> list[dict[str, float]]:
        """For each text, the probability of each label."""
        if isinstance(texts, str | Mapping):
            raise UserError("Pass a list of texts, even for one: predict([text]).")
        rows = texts.to_dict("records") if hasattr(texts, "columns") and hasattr(texts, "to_dict") else texts
        examples = [self._example(number, row) for number, row in enumerate(rows)]
        found = probabilities(self._task, self.prompt, Answer(self._task.words, self._export.offsets), examples)
        return [dict(zip(self.labels, row, strict=True)) for row in found.tolist()]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the JSON that `load` and `promptopt predict` read."""
        write_atomically(Path(path).expanduser(), to_json(self._export))

    @cached_property
    def _task(self) -> Classification:
        export = self._export
        plan = plan_model(export.task_lm, export.revision)
        words = {label: export.words[label] for label in export.labels}
        max_length = plan.input_limit(export.max_length, [word for each in words.values() for word in each])
        return Classification(plan.load(self._device, max_length, None, prefix_cache_mb=64), self._template, words)

    def _example(self, number: int, row: object) -> Example:
        slots, columns = self._template.slots, self._export.columns
        cells: Any = {slots[0]: row} if isinstance(row, str) else row if isinstance(row, Mapping) else {}
        fields = {slot: cells.get(slot, cells.get(columns.get(slot))) for slot in slots}
        if not all(isinstance(text, str) for text in fields.values()):
            wanted = "a string" if len(slots) == 1 else f"a dict with a string for each of {slots}"
            raise UserError(f"Item {number} is {row!r:.80}, but each item must be {wanted}.")
        return Example(fields, label="")


def optimize(
    data: Any,
    labels: Sequence[object] | None = None,
    *,
    dev: Any = None,
    test: Any = None,
    settings: Mapping[str, object] | None = None,
    progress: bool = True,
) -> Classifier:
    """Learn a prompt, as `promptopt train task=classify` does.

    Args:
        data: Texts to go with `labels`; or a DataFrame, a `datasets.Dataset`, a list of dicts, a dict of
            columns, a `(texts, labels)` tuple or a file's path.
        labels: One label for each text.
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
    tables = None if paths else {split: _table(each, split) for split, each in given.items()}
    folder = training.start(composed, read_splits(composed, tables), progress)
    return Classifier(folder.path, device=composed.device)


def load(path: str | os.PathLike[str], *, device: str = "auto") -> Classifier:
    """From a run's folder or an exported JSON file. The model loads on the first prediction."""
    return Classifier(path, device=device)


def _table(data: Any, split: str) -> Table:
    if isinstance(data, tuple) and len(data) == 2 and not isinstance(data[0], Mapping):
        data = {"text": data[0], "label": data[1]}
    return table_from(data, split)


def _plain(scores: BySplit) -> Scores:
    return {split: metrics.model_dump() for split, metrics in scores.items()}
