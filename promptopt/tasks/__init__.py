"""Each kind of task is one class. This file picks the class for a run, and the predictor for an export."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain

from promptopt.data.examples import Splits
from promptopt.heads.head import open_head
from promptopt.models.chat import ChatLM
from promptopt.models.model import TaskLM
from promptopt.models.store import Store
from promptopt.predictor import Predictor
from promptopt.pretrained import pick_device
from promptopt.prompts.messages import ChatPrompt, Conversation
from promptopt.prompts.prompt import Verbalizer
from promptopt.runs.export import Export
from promptopt.search.candidates import exported_prompt
from promptopt.settings import Settings
from promptopt.tasks.biased import BiasedReply
from promptopt.tasks.chat import ChatTask
from promptopt.tasks.chat_generation import ChatGenerationTask
from promptopt.tasks.classifiers import HeadClassifier, ReplyClassifier, SaidLabel, Tagger, WordClassifier
from promptopt.tasks.generation import GENERATION_TASKS, open_generator
from promptopt.tasks.head import HeadTask, MultiLabelTask
from promptopt.tasks.instruction import InstructionTask
from promptopt.tasks.task import Task
from promptopt.tasks.words import WordTask


def open_task(
    settings: Settings, splits: Splits, pins: Mapping[str, str] | None = None, show_progress: bool = False
) -> Task:
    """No weights load yet. `pins` are the models' revisions in a run that has begun."""
    by_words = HeadTask if settings.task.verbalizer == "fitted" else WordTask
    by_style: dict[str, type[Task]] = {"instruction": InstructionTask, "chat": ChatTask}
    kinds: dict[str, type[Task]] = {
        "classify": by_style.get(settings.prompt.style, by_words),
        "multilabel": MultiLabelTask,
        **GENERATION_TASKS,
    }
    if settings.task.messages:
        kinds["generate"] = ChatGenerationTask
    return kinds[settings.task.kind](settings, splits, pins or {}, show_progress)


def open_predictor(export: Export, lm: TaskLM | None, device: str, store: Store) -> Predictor:
    """Return the predictor that an export describes. No weights of the task LM load yet."""
    prompt = exported_prompt(export, pick_device(device))
    if lm is None:
        return open_generator(export, prompt, lm, device)
    if export.conversation:
        conversation = Conversation.of(lm, export.conversation.messages)
        prompt = conversation.named(export.prompt) if export.generation else conversation.opening_with(export.prompt)
    lm.expected = export.fingerprint
    lm.leave_room(max(map(lm.token_count, chain(export.room_for, *export.words.values())), default=1))
    words = {label: export.words[label] for label in export.labels if label in export.words}
    if export.generation:
        predictor = open_generator(export, prompt, lm, device)
    elif export.reply:
        predictor = ReplyClassifier(prompt, export.labels, SaidLabel(lm, words, export.reply.max_new_tokens))
    elif export.conversation and isinstance(prompt, ChatPrompt) and isinstance(lm, ChatLM):
        predictor = BiasedReply(
            prompt, export.labels, Verbalizer(words, export.offsets), lm, ids=export.conversation.tokens
        )
    elif export.thresholds:
        thresholds = {label: export.thresholds[label] for label in export.labels}
        predictor = Tagger(prompt, export.labels, open_head(export, lm, device, store), thresholds)
    elif export.head:
        predictor = HeadClassifier(prompt, export.labels, open_head(export, lm, device, store))
    else:
        predictor = WordClassifier.of(prompt, lm, Verbalizer(words, export.offsets))
    return replace(predictor, is_cut=lm.is_cut)
