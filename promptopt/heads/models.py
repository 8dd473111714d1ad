"""The models that a head may read with. They are found before any weights load, and load as they are needed."""

from collections.abc import Mapping, Sequence

from promptopt.data.examples import Example, listed
from promptopt.errors import UserError
from promptopt.heads.head import open_reader_lm
from promptopt.heads.names import HYPOTHESIS, Names
from promptopt.heads.readers import EmbeddingReader, Reader, reader_of
from promptopt.models.embedder import Embedder
from promptopt.models.lowering import reader_precision
from promptopt.models.model import Model, TaskLM
from promptopt.models.store import Store
from promptopt.pretrained import hub_revision
from promptopt.prompts.prompt import Prompt, Template
from promptopt.settings import DEFAULT_TASK_LM, Settings

DEFAULT_EMBEDDER = "sentence-transformers/all-mpnet-base-v2"
DEFAULT_READERS = ("google/flan-t5-base", "MoritzLaurer/deberta-v3-base-zeroshot-v2.0")
# Entailment takes a pass for each label, so `task.effort=balanced` tries it only up to this many.
ENTAILED_LABELS = 4
# A run warns if more than this fraction of its texts have characters that the embedder does not know.
UNKNOWN_FRACTION = 0.25
CHECKED_CHARACTERS = 400
# These are the keys of the models' revisions in run.json.
EMBEDDER_KEY = "task.embedder"
READER_KEY = "task.readers:"


class HeadModels:
    """It has the embedder, the task LM, and the other readers, of which only one is loaded at a time."""

    def __init__(
        self, settings: Settings, names: Names, lm: TaskLM, template: Template, store: Store, pins: Mapping[str, str]
    ) -> None:
        """`pins` are the revisions of a run that has begun, which gains no model."""
        self.settings = settings
        self.names = names
        self.lm = lm
        self.slots = tuple(template.slots)
        self.warnings: list[str] = []
        self._store = store
        self._pins = pins
        init = settings.prompt.init
        # The task LM reads under this prompt. With None, it does not read.
        self.start: Prompt | None = Prompt(self._opening(lm) if init is None else init, template)
        self._check_room(lm, self.start)
        self.embedder = self._embedder()
        self.others = {name: reader for name in self._reader_names() if (reader := self._other(name))}
        models = [reader.model for reader in self.others.values() if isinstance(reader.model, TaskLM)]
        for model in models:
            model.takes_turns_with = [other for other in models if other is not model]
        for each in self.by_key.values() if settings.task_lm.precision != "fp32" else ():
            each.precision = reader_precision(each)
        if settings.task.question and not any(model.can.follow_instructions for model in [lm, *models]):
            self.warnings.append("task.question has no effect, since no reader follows instructions. See task.readers.")

    @property
    def by_key(self) -> dict[str, Model]:
        readers = {READER_KEY + name: reader for name, reader in self.others.items()} | {EMBEDDER_KEY: self.embedder}
        return {key: reader.model for key, reader in readers.items() if reader and reader.model}

    def reader(self, prompt: Prompt) -> Reader:
        """Return the task LM as a reader."""
        return reader_of(self.lm, prompt, self.names, self.embedder)

    def blind_spots(self, texts: Sequence[str]) -> list[str]:
        """Return a warning if the embedder cannot see parts of many of these texts."""
        if self.embedder is None:
            return []
        source = self.embedder.model.source
        unknown = [pieces for text in texts if (pieces := source.unknown_pieces(text[:CHECKED_CHARACTERS]))]
        if len(unknown) <= UNKNOWN_FRACTION * len(texts):
            return []
        examples = list(dict.fromkeys(piece for pieces in unknown for piece in pieces))
        return [
            f"The embedder {source.name} cannot see some characters in {len(unknown) / len(texts):.0%} of the texts, "
            f"such as {listed(examples)}. They all look the same to it. If they matter, try task_lm=multilingual "
            "or another task.embedder."
        ]

    def close_others(self, but: Sequence[Reader] = ()) -> None:
        for reader in self.others.values():
            if reader.model and reader not in but:
                reader.model.close()

    def _embedder(self) -> EmbeddingReader | None:
        name = self.settings.task.embedder
        is_pinned = EMBEDDER_KEY in self._pins
        if not name or (name == "auto" and "task_lm" in self._pins and not is_pinned):
            return None
        try:
            found = DEFAULT_EMBEDDER if name == "auto" else name
            model = Embedder(found, self._pinned(EMBEDDER_KEY), self.settings.device, self._store)
        except UserError as error:
            if name != "auto" or is_pinned:
                raise
            self.warnings.append(f"Going on without an embedder, which may cost accuracy. {error}")
            return None
        return EmbeddingReader(model, self.slots)

    def _other(self, name: str) -> Reader | None:
        settings = self.settings
        has_begun = "task_lm" in self._pins
        if has_begun and READER_KEY + name not in self._pins:
            return None
        try:
            where = (self._pinned(READER_KEY + name), settings.device, self._store)
            lm = open_reader_lm(name, *where, "task.readers", batch_tokens=settings.task_lm.batch_tokens)
        except UserError as error:
            if settings.task.readers != "auto" or has_begun:
                raise
            self.warnings.append(f"Going on without the reader {name}, which may cost accuracy. {error}")
            return None
        end = "." if lm.can.entails else " ." if lm.can.fill_masks else ""
        template = Template.parse(" ".join(f"{{{slot}}}" for slot in [*self.slots, "prompt", "mask"]) + end)
        prompt = Prompt(self._opening(lm), template)
        self._check_room(lm, prompt)
        return reader_of(lm, prompt, self.names, self.embedder)

    def _reader_names(self) -> Sequence[str]:
        """A user who has chosen a task LM or an embedder, as for another language, gets no English readers."""
        task = self.settings.task
        if task.readers != "auto":
            return task.readers or []
        is_default = self.lm.name.endswith(DEFAULT_TASK_LM) and task.embedder == "auto"
        if task.effort == "fast" or (task.effort == "balanced" and (self.settings.data.teacher or not is_default)):
            return []
        entails = self.names.are_meaningful and (task.effort == "accurate" or len(self.names.labels) <= ENTAILED_LABELS)
        return [name for name in DEFAULT_READERS[: 1 + entails] if name != self.lm.name]

    def _opening(self, lm: TaskLM) -> str:
        if lm.can.entails:
            return HYPOTHESIS
        return (self.settings.task.question or self.names.question()) if lm.can.follow_instructions else ""

    def _check_room(self, lm: TaskLM, prompt: Prompt) -> None:
        lm.check_room(prompt.render(Example(dict.fromkeys(self.slots, "a"), "")))

    def _pinned(self, key: str) -> str | None:
        return hub_revision(self._pins[key]) if key in self._pins else None
