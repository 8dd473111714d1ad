"""The Python API. `promptopt` exports these names, and nothing else in the package is public."""

import html
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from promptopt.config.compose import approve_urls, compose
from promptopt.config.overrides import from_mapping
from promptopt.data.examples import Example
from promptopt.data.files import table_from
from promptopt.data.table import Table
from promptopt.errors import UserError
from promptopt.learners import Learner
from promptopt.predictor import Answer
from promptopt.report.tables import score_rows, score_table
from promptopt.runs.export import Export
from promptopt.runs.folder import RunFolder
from promptopt.runs.loading import Asking, portable, read_export, unfinished
from promptopt.runs.records import Outcome
from promptopt.runs.storage import to_json, write_atomically
from promptopt.workflows.inference import SavedPredictor
from promptopt.workflows.splits import read_new_run
from promptopt.workflows.starting import start

__all__ = ["Answer", "Classifier", "Generator", "Learner", "load", "optimize"]

Scores = dict[str, dict[str, float]]
Texts = Iterable[str] | Iterable[Mapping[str, str]]


class _Learned:
    """What `Classifier` and `Generator` share."""

    def __init__(
        self, path: str | os.PathLike[str], *, device: str = "auto", url: str | None = None, _read: Export | None = None
    ) -> None:
        self._path = path = Path(path).expanduser()
        self._export = export = _read or read_export(path)
        if bool(export.labels) != isinstance(self, Classifier):
            raise UserError(f"{path} is not a {type(self).__name__}. Open it with promptopt.load.")
        approve_urls(from_mapping({"task_lm.url": url or None}))
        self._saved = SavedPredictor(path, export, device, url)
        self._outcome = outcome = RunFolder(path).finished_result() or export.outcome or Outcome()
        self.prompt: str = export.prompt
        self.template: str = export.template
        self.run_dir: Path | None = path if path.is_dir() else None
        self.metrics: Scores = outcome.model_dump()["metrics"]
        self.baselines: dict[str, Scores] = {key: x for key, x in outcome.model_dump()["baselines"].items() if x}
        self.warnings: list[str] = [*outcome.warnings, *unfinished(path, export)]

    def save(self, path: str | os.PathLike[str], *, in_scope: bool = False) -> None:
        """Write the JSON that `load` and `promptopt predict` read. It keeps the scores and the warnings.

        With `in_scope`, it also gets the scope check, which holds embeddings of the labelled rows.
        """
        export = portable(self._path, self._export, in_scope).model_copy(update={"outcome": self._outcome})
        write_atomically(Path(path).expanduser(), to_json(export))

    def _repr_html_(self) -> str:
        """What a notebook shows."""
        table = score_table(score_rows(self._outcome, self._export).values())
        text = "\n\n".join(filter(None, [repr(self), table, *self.warnings]))
        return f'<pre style="white-space: pre-wrap">{html.escape(text)}</pre>'

    def predict(self, texts: Texts, *, min_confidence: float | None = None, in_scope: bool = False) -> list[Any]:
        """A label, a list of labels or an output for each text. For several slots, pass a dict for each row.

        An empty text, a failed request and a reply that names no label give None. So does a probability below
        `min_confidence` and, with `in_scope`, a text that is unlike every class.
        """
        return [each.prediction for each in self.answers(texts, min_confidence=min_confidence, in_scope=in_scope)]

    def answers(
        self, texts: Texts, *, min_confidence: float | None = None, in_scope: bool = False, explain: bool = False
    ) -> list[Answer]:
        """Like `predict`, with all that is known of each row. `explain` adds its nearest labelled rows."""
        rows = self._rows(texts)
        if not self._export.predicts:
            raise UserError("This run had no task LM, so there is nothing to generate with. Use its prompt.")
        found = self._saved.answer(rows, Asking(min_confidence, in_scope, explain))
        self._saved.warn(quote=True)
        return found

    def _rows(self, texts: Texts) -> list[Example]:
        if isinstance(texts, str | Mapping):
            raise UserError("Pass a list of texts, even for one: predict([text]).")
        rows = texts.to_dict("records") if hasattr(texts, "columns") and hasattr(texts, "to_dict") else texts
        examples = []
        slots = self._export.slots or ["text"]
        for number, row in enumerate(rows):
            cells: Any = {slots[0]: row} if isinstance(row, str) else row if isinstance(row, Mapping) else {}
            fields = {slot: cells.get(slot, cells.get(self._export.columns.get(slot))) for slot in slots}
            if not all(isinstance(text, str) for text in fields.values()):
                wanted = "a string" if len(slots) == 1 else f"a dict with a string for each of {slots}"
                raise UserError(f"Item {number} is {row!r:.80}, but each item must be {wanted}.")
            examples.append(Example(fields, label=""))
        return examples


class Classifier(_Learned):
    """A learned prompt, with its model, template and verbalizer. Get one from `optimize` or `load`.

    Attributes:
        prompt: The learned text.
        template: The model's whole input, with slots for the text and the answer.
        labels: The labels, always as strings.
        run_dir: The run's folder, or None for an exported file.
        metrics: By split, `accuracy`, `macro_f1` and `examples`. They were measured before any test rows
            joined the fit. A file from `save` keeps them, and one from `promptopt export` does not.
        baselines: The same for `empty`, `majority` and any other baseline.
        warnings: Those of the run.
    """

    @property
    def labels(self) -> list[str]:
        return list(self._export.labels)

    def __repr__(self) -> str:
        prompt = "" if self._export.head else f"prompt={self.prompt!r}, "
        return f"Classifier({prompt}models={self._export.models!r}, labels={self.labels!r})"

    def predict_proba(self, texts: Texts) -> list[dict[str, float]]:
        """For each text, the probability of each label."""
        return [each.probabilities for each in self.answers(texts)]


class Generator(_Learned):
    """A learned prompt for `task=style`, `generate` or `custom`. Its attributes are a `Classifier`'s, less `labels`."""

    def __repr__(self) -> str:
        return f"Generator(prompt={self.prompt!r}, task_lm={self._export.task_lm!r})"

    def prompts(self, texts: Texts) -> list[str]:
        """The prompt for each text. They differ only after `prompt.mode=per_input`."""
        return self._saved.prompts(self._rows(texts))


# A Generator for generation tasks. With Any in its place, programs that classify need no check of the type.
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
            columns, a `(texts, labels)` tuple or a file's path. None, if the settings name the data or need none.
        labels: One label, or reference output, for each text.
        dev: Data in any of those forms; a path if `data` is one. By default it is split from `data`.
        test: The same. With neither, `data` is split 50/20/30.
        settings: Config keys, such as `{"budget.queries": 4000, "task_lm": "roberta-large"}`.
        progress: Whether to show progress on stderr.
    """
    started = time.monotonic()
    given = {"train": data if labels is None else (data, labels), "dev": dev, "test": test}
    given = {split: each for split, each in given.items() if each is not None}
    paths = {f"data.{split}": each for split, each in given.items() if isinstance(each, str | os.PathLike)}
    if paths and len(paths) < len(given):
        raise UserError("Pass data, dev and test all as paths, or all in memory.")
    approve_urls(from_mapping(settings or {}))
    overrides = {"task": "classify"} | from_mapping(settings or {}) | from_mapping(paths)
    composed = compose(overrides)
    tables = None if paths or not given else {split: _table(each, split) for split, each in given.items()}
    composed, loaded = read_new_run(composed, overrides, tables)
    folder = start(composed, loaded, progress, started)
    return load(folder.path, device=composed.device)


def load(path: str | os.PathLike[str], *, device: str = "auto", url: str | None = None, eager: bool = False) -> Learned:
    """From a run's folder or an exported JSON file.

    `url` names the address of a run's endpoint. Your key goes only to an address that you have named, here or
    in training. The models load on the first prediction or, with `eager`, at once.
    """
    export = read_export(path := Path(path).expanduser())
    learned = (Classifier if export.labels else Generator)(path, device=device, url=url, _read=export)
    if eager:
        learned._saved.load()
    return learned


def _table(data: Any, split: str) -> Table:
    if isinstance(data, tuple) and len(data) == 2 and not isinstance(data[0], Mapping):
        data = {"text": data[0], "label": data[1]}
    return table_from(data, split)
