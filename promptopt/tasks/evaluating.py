"""`promptopt eval` gets its predictors here. A prompt keeps what its run fitted while that applies."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from promptopt.data.examples import Example, Splits
from promptopt.data.sameness import are_copies
from promptopt.errors import UserError
from promptopt.heads.building import HeadBuilder
from promptopt.heads.pseudo_labels import PseudoLabels
from promptopt.heads.readers import NgramReader, Reader
from promptopt.predictor import Predictor
from promptopt.prompts.messages import Conversation
from promptopt.prompts.prompt import Prompt, Verbalizer
from promptopt.runs.export import Export
from promptopt.settings import Settings
from promptopt.tasks import open_predictor, open_task
from promptopt.tasks.chat import ChatTask
from promptopt.tasks.chat_generation import ChatGenerationTask
from promptopt.tasks.generation import generators
from promptopt.tasks.head import HeadTask
from promptopt.tasks.task import Task
from promptopt.tasks.verbalizers import calibrated
from promptopt.tasks.words import WordTask

log = logging.getLogger(__name__)

CALIBRATION_ROWS = 512
AnyTask = TypeVar("AnyTask", bound=Task)


@dataclass(frozen=True)
class EvalRequest:
    """What `promptopt eval` was asked to score, and on which rows."""

    # After a change in one of these keys of the task, a run's labels and their words no longer apply.
    LABEL_KEYS = ("name", "labels", "words", "word_space")
    READING_KEYS = ("template", "masked_template", "calibrate", "descriptions", "embedder", "readers", "shares")

    settings: Settings
    splits: Splits
    # None stands for the prompts of the run.
    prompts: Sequence[str] | None
    # A file of outputs that are ready-made.
    outputs: Path | None = None
    # The run, if one was named: its settings, its best exports, and the revisions of the models that it keeps.
    trained: Settings | None = None
    exports: Sequence[Export] = ()
    revisions: Mapping[str, str] = field(default_factory=dict)
    # The rows that the run itself was tested on.
    trained_test: Sequence[Example] = ()
    # The run's export from before those rows joined its fit, and the rows that its teacher labelled.
    held_out: Export | None = None
    taught: PseudoLabels | None = None
    # The class priors that the run's calibration allowed for, so that other prompts are read as its own is.
    priors: Mapping[str, float] | None = None
    # Whether another model also scores the manual prompt.
    with_manual: bool = False
    # The run's best prompts with their label words, even where the best has a head.
    alone: Sequence[Export] = ()

    @property
    def split(self) -> str:
        return "test" if self.splits.test else "dev"

    @property
    def rows(self) -> Sequence[Example]:
        return self.splits.test or self.splits.dev

    @property
    def texts(self) -> Sequence[str]:
        return self.prompts or [export.prompt for export in self.exports]

    def changed(self, section: str, *keys: str) -> bool:
        """Whether any of these settings differs from the run's."""
        now = getattr(self.settings, section)
        then = getattr(self.trained or self.settings, section)
        return any(getattr(now, key) != getattr(then, key) for key in keys)

    @property
    def has_new_model(self) -> bool:
        return self.changed("task_lm", "name", "revision", "chat", "logprobs")

    def reading_applies(self, revisions: Mapping[str, str]) -> bool:
        """Whether what the run fitted still holds, for models of these revisions."""
        same_files = all(self.revisions.get(key, revision) == revision for key, revision in revisions.items())
        changed = self.changed("task", *self.LABEL_KEYS, *self.READING_KEYS)
        return bool(self.exports) and same_files and not (changed or self.has_new_model)


class ToScore(NamedTuple):
    """A predictor for `eval`, and whether its reading was fitted anew."""

    predictor: Predictor
    refitted: bool = False


def predictors(request: EvalRequest) -> Iterator[ToScore]:
    settings = request.settings
    if settings.task.generates and (request.outputs or not settings.task.messages):
        return map(ToScore, generators(request))
    if settings.task.generates or settings.prompt.is_instruction:
        return _with_nothing_fitted(request)
    if settings.prompt.style == "chat":
        return _with_chat(request)
    if _saved_words(request) is None and settings.task.words == "auto":
        raise UserError("task.words=auto needs training. Give the words, or train and run `promptopt eval RUN`.")
    # Calibration belongs to label words, so setting it on a run with a head means reading with the words.
    if settings.task.verbalizer == "fitted" and not request.changed("task", "calibrate"):
        own = [export.prompt for export in request.exports[:1] if export.head and request.reading_applies({})]
        if _can_fit(request) or _texts(request) == own or settings.task.kind == "multilabel":
            return _with_heads(request)
        log.info("There are no training rows to fit a head on, so the answers are read from label words.")
    return _with_words(request)


@contextmanager
def _using(task: AnyTask) -> Iterator[AnyTask]:
    with closing(task):
        yield task
        task.budget.usage.report(log.warning)


def _with_nothing_fitted(request: EvalRequest) -> Iterator[ToScore]:
    """A prompt is an instruction, or the system prompt of messages that keep the run's examples."""
    with _using(open_task(_settings(request), request.splits, request.revisions)) as task:
        saved = next((each.conversation for each in request.exports), None)
        if isinstance(task, ChatGenerationTask) and saved and not request.changed("task", "messages"):
            task.messages = saved.messages
        yield from (ToScore(task.predictor(prompt)) for prompt in _prompts(request, task, request.texts))


def _with_chat(request: EvalRequest) -> Iterator[ToScore]:
    """A prompt is the opening words. Any but the run's own, or any on another model, gets a bias that is fitted now."""
    in_messages = ("description", "descriptions", "labels", "words")
    if request.changed("task", *in_messages) and not request.changed("task", "messages"):
        raise UserError("The run's messages name its own labels and descriptions. Set task.messages, or train again.")
    with _using(ChatTask(request.settings, request.splits, {}, False)) as task:
        task.priors = request.priors
        applies = request.reading_applies({"task_lm": task.lm.revision}) and not request.changed("task", "messages")
        saved = next((each for each in request.exports if each.conversation), None)
        if saved and saved.conversation and not request.changed("task", "messages", *request.LABEL_KEYS):
            task.conversation = Conversation.of(task.lm, saved.conversation.messages)
            shown = "".join(each["content"] for each in saved.conversation.messages)
            task.search_on([row for row in task.train if row.fields["text"] not in shown] or task.train, [])
        for text in request.texts:
            if applies and saved and text == saved.prompt:
                yield ToScore(open_predictor(saved, task.lm, task.settings.device, task.store))
            elif not (text or (saved and saved.offsets)):
                yield ToScore(task.by_reply(task.conversation))
            elif task.train:
                yield ToScore(task.predictor(task.prompt(text)), refitted=True)
            else:
                raise UserError("These opening words need a bias, and there are no rows to fit it on. Set data.train.")


def _with_words(request: EvalRequest) -> Iterator[ToScore]:
    given = request.settings.task
    trained = request.trained or request.settings
    saved = _saved_words(request)
    words: Any = given.words or "names"
    chose_words = trained.task.words in (None, "auto")
    if saved and request.prompts is not None and (trained.search.layouts or chose_words):
        log.info("Prompts are read with the label words and layout chosen for the run's own, which favours it.")
    if saved and request.has_new_model and chose_words:
        # Another model may write the same words with other spaces and capitals.
        words = {label: list(dict.fromkeys(word.strip() for word in each)) for label, each in saved.items()}
    settings = _settings(request, words=words, verbalizer="words")
    with _using(WordTask(settings, request.splits, {}, False, None if request.has_new_model else saved)) as task:
        applies = request.reading_applies({"task_lm": task.lm.revision})
        own = {export.prompt: export for export in request.alone if export.words and applies}
        prompts = _prompts(request, task, _texts(request))
        train = task.train[:CALIBRATION_ROWS]
        had_offsets = any(export.offsets is not None for export in request.alone[:1])
        calibrate = given.calibrate is True or (given.calibrate == "auto" and had_offsets)
        if calibrate and not train and any(prompt.text not in own for prompt in prompts):
            raise UserError("Calibration needs training data. Set data.train, or task.calibrate=false.")
        task.lm.expected = next((export.fingerprint for export in own.values()), None)
        for prompt in prompts:
            verbalizer = Verbalizer(task.given)
            if export := own.get(prompt.text):
                verbalizer = Verbalizer({label: export.words[label] for label in export.labels}, export.offsets)
            elif calibrate:
                scores = task.classifier(prompt, verbalizer).scores(train)
                verbalizer = calibrated(task.given, scores, train, request.priors)
            yield ToScore(task.classifier(prompt, verbalizer), refitted=calibrate and not export)


def _with_heads(request: EvalRequest) -> Iterator[ToScore]:
    """The run's own prompt keeps its saved head if that still applies. Any other gets a head that is fitted now."""
    pins = {} if request.changed("task", "embedder", "readers", "verbalizer") else request.revisions
    # `eval` keeps a run's readers, and tries no others unless they are named.
    readers = None if request.settings.task.readers == "auto" else request.settings.task.readers
    best = next((export for export in request.exports[:1] if export.head), None)
    with _using(open_task(_settings(request, readers=readers), request.splits, pins, True)) as task:
        assert isinstance(task, HeadTask)
        applies = request.reading_applies(task.revisions)
        for warning in task.warnings:
            log.warning(warning)
        if not (applies or task.has_states):
            yield from _with_words(request)
            return
        for prompt in _prompts(request, task, _texts(request)):
            is_own = applies and best is not None and prompt.text == best.prompt
            if is_own and (saved := _unseen(request)):
                yield ToScore(open_predictor(saved, task.lm, task.settings.device, task.store))
            elif _can_fit(request):
                builder = HeadBuilder(task.models, request.splits, request.taught)
                builder.add(*(task.readers_of(best) if best and is_own else _readers(request, task, prompt, best)))
                builder.use_unlabelled()
                yield ToScore(task.with_head(prompt, builder.head), refitted=True)
            elif is_own:
                raise UserError("The saved head was fitted on some of these rows. Add data.train, or leave them out.")
            else:
                raise UserError("This prompt needs a head of its own, and has no rows to fit it on. Set data.train.")


def _unseen(request: EvalRequest) -> Export | None:
    """Return the run's head from before it learned any of the rows that are to be scored."""
    best = request.exports[0]
    if request.split == "dev":
        return None
    learned = request.trained_test if best.head and best.head.includes_test else ()
    return request.held_out if any(are_copies(request.rows, learned)) else best


def _readers(request: EvalRequest, task: HeadTask, prompt: Prompt, best: Export | None) -> list[Reader]:
    models = task.models
    keeps = not request.changed("task", "embedder", "readers", "labels", "name")
    if best and keeps and set(prompt.template.slots) == set(best.columns):
        others = [reader for reader in task.readers_of(best) if reader.model is not task.lm]
    else:
        ngrams = [NgramReader(models.slots)] if request.settings.task.kind == "multilabel" else []
        others = [*filter(None, [models.embedder]), *ngrams, *models.others.values()]
    return [*others, models.reader(prompt)]


def _can_fit(request: EvalRequest) -> bool:
    return bool(request.splits.train or request.splits.unlabelled)


def _saved_words(request: EvalRequest) -> dict[str, list[str]] | None:
    """Return the label words of the run's best prompt, if they still apply."""
    words = request.alone[0].words if request.alone else None
    return None if request.changed("task", *request.LABEL_KEYS) else words or None


def _texts(request: EvalRequest) -> Sequence[str]:
    """On another model, the baselines are scored beside the run's own prompts."""
    if request.prompts or not request.has_new_model:
        return request.texts
    manual = [request.settings.task.manual] if request.with_manual else []
    return list(dict.fromkeys([*request.texts, *filter(None, manual), ""]))


def _prompts(request: EvalRequest, task: Task, texts: Sequence[str]) -> list[Prompt]:
    prompts = [task.prompt(text) for text in texts]
    for prompt in prompts:
        task.check_room(prompt, request.rows[0])
    return prompts


def _settings(request: EvalRequest, **task: object) -> Settings:
    """Nothing is searched for, so no reward is loaded, and no rows are set aside as demonstrations."""
    return request.settings.having("task", **task, reward=None).having("prompt", shots=0)
