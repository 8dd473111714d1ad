"""A run as a list of stages, and the keeper that saves the best predictor so far after each."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from promptopt.errors import DamagedFile
from promptopt.interrupts import holding
from promptopt.predictor import Predictor
from promptopt.runs.export import Export
from promptopt.runs.folder import RunFolder
from promptopt.search.problem import Problem
from promptopt.search.reading import Reading
from promptopt.search.state import Setup

# The stages that follow those of a `Course`.
STEPS, SELECTION = "the steps", "selection"


class Stage(NamedTuple):
    """One piece of work before the search. It gives a predictor only if that is better than those before it.

    A stage is deterministic, and a resumed run repeats it on the outputs that the store has kept.
    """

    title: str
    run: Callable[[], Predictor | None]


class Course(NamedTuple):
    """What a kind of task hands to training."""

    # Without a `Setup` from a checkpoint, it first makes the choices that precede the steps.
    search: Callable[[Setup | None], tuple[Problem, Reading]]
    stages: Sequence[Stage] = ()
    # Where the stages give a classifier: its reading, which needs no search.
    reading: Reading | None = None
    # The task LM's, where it has loaded already.
    fingerprint: list[float] | None = None


class Keeper:
    """It writes prompt.json, and never replaces one with that of an earlier stage."""

    def __init__(self, folder: RunFolder, exported: Mapping[str, Any], stages: Sequence[Stage]) -> None:
        """`exported` holds the fields of the export that no predictor decides."""
        self._folder, self._exported = folder, exported
        self._order = [*(stage.title for stage in stages), STEPS, SELECTION, None]
        self.saved = self._found()

    def export(self, predictor: Predictor, text: str | None = None) -> Export:
        """`text` names a prompt that varies from row to row."""
        prompt, text = predictor.prompt, predictor.prompt.text if text is None else text
        found = {"prompt": text, "template": prompt.template.text(text), "source_template": prompt.template.text()}
        return Export.model_validate({**self._exported, **found, **prompt.exported(), **predictor.exported()})

    def offer(self, stage: str | None, predictor: Predictor, text: str | None = None) -> None:
        """None stands for the end of the run."""
        if self.saved is None or self._order.index(stage) >= self._order.index(self.saved.unfinished):
            export = self.export(predictor, text).model_copy(update={"unfinished": stage})
            with holding():
                self._folder.write_prompt(export)
                self.saved = export

    def _found(self) -> Export | None:
        folder = self._folder
        try:
            export = folder.export() if folder.export_file.is_file() else None
        except DamagedFile:
            return None
        if export is None or export.unfinished not in self._order:
            return None
        return export
