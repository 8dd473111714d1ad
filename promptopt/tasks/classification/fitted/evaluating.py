"""`promptopt eval` for a run with a head, with one label a row or several."""

import logging
from collections.abc import Iterator, Sequence

from promptopt.data.sameness import are_copies
from promptopt.errors import UserError
from promptopt.heads.building import HeadBuilder
from promptopt.heads.exporting import inherited_readers, open_head
from promptopt.heads.head import Head
from promptopt.heads.panel import Panel
from promptopt.heads.readers import NgramReader, Reader
from promptopt.prompts.prompt import Prompt
from promptopt.runs.export import Export
from promptopt.settings import Settings
from promptopt.tasks.base import EvalRequest

log = logging.getLogger(__name__)


def without_default_readers(settings: Settings) -> Settings:
    """`eval` keeps a run's readers, and tries no others unless they are named."""
    if settings.task.readers != "auto":
        return settings
    return settings.model_copy(update={"task": settings.task.model_copy(update={"readers": None})})


def can_fit(request: EvalRequest) -> bool:
    return bool(request.splits.train or request.splits.unlabelled)


def heads(
    request: EvalRequest, panel: Panel, prompts: Sequence[Prompt], applies: bool
) -> Iterator[tuple[Prompt, Head, Export | None]]:
    """For each prompt, the saved head with its export where that still `applies`, and else one that is fitted."""
    best = next((export for export in request.exports[:1] if export.head), None)
    for prompt in prompts:
        is_own = applies and best is not None and prompt.text == best.prompt
        if is_own and (saved := _unseen(request)):
            panel.lm.expecting(saved.fingerprint)
            yield prompt, open_head(saved, prompt, panel.lm, panel.device), saved
        elif can_fit(request):
            yield prompt, _fitted(request, panel, _readers(request, panel, prompt, best, is_own)), None
        elif is_own:
            raise UserError("The saved head was fitted on some of these rows. Add data.train, or leave them out.")
        else:
            raise UserError("This prompt needs a head of its own, and there are no rows to fit it on. Set data.train.")


def _unseen(request: EvalRequest) -> Export | None:
    """The run's head from before it learned any of the rows that are to be scored."""
    best = request.exports[0]
    if request.split == "dev":
        return None
    learned = request.trained_test if best.head and best.head.includes_test else ()
    return request.held_out if any(are_copies(request.rows, learned)) else best


def _readers(request: EvalRequest, panel: Panel, prompt: Prompt, best: Export | None, is_own: bool) -> Sequence[Reader]:
    if best and is_own:
        return inherited_readers(best, panel)
    keeps = not request.changed("task", "embedder", "readers", "labels", "name")
    if best and keeps and set(prompt.template.slots) == set(best.columns):
        others = [reader for reader in inherited_readers(best, panel) if reader.model is not panel.lm]
    else:
        ngrams = [NgramReader(panel.slots)] if request.settings.task.kind == "multilabel" else []
        others = [*filter(None, [panel.embedder]), *ngrams, *panel.others()]
    return [*others, panel.task_lm(prompt)]


def _fitted(request: EvalRequest, panel: Panel, readers: Sequence[Reader]) -> Head:
    builder = HeadBuilder(panel, request.splits, request.settings.task, request.taught)
    builder.add(*readers)
    builder.use_unlabelled()
    return builder.head
