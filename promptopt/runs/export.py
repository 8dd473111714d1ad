"""What prompt.json and `export --format json` hold. docs/reference/formats.md describes the fields."""

from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, JsonValue, NonNegativeInt, PositiveInt

from promptopt.prompts.prompt import Template
from promptopt.runs.records import Outcome, Record
from promptopt.settings import PolicySettings, PromptSettings, TaskLMSettings


class StyleExport(Record):
    """What picks the best of several outputs: a classifier, or the weights of a judge that was fitted."""

    content_model: str
    content_revision: str | None
    judge: str | None
    judge_revision: str | None
    weights: list[list[float]] | None = None
    held_out_accuracy: float | None = None
    # The index of the wanted class.
    target: NonNegativeInt


class GenerationExport(Record):
    """How an exported prompt's outputs are decoded."""

    task: str
    samples: PositiveInt
    top_k: PositiveInt
    stop: str
    max_new_tokens: PositiveInt | None
    lowercase: bool
    seed: int
    style: StyleExport | None = None


class PolicyExport(Record):
    """The policy that writes a prompt for each input."""

    policy_lm: PolicySettings
    prompt: PromptSettings
    pieces: list[str]
    # Safetensors, in base64.
    tensors: str


class ReaderExport(Record):
    """One reader of a head, and the head's weights [labels, width] for its features."""

    kind: Literal["embedding", "state", "encoder_decoder", "entailment", "ngrams"]
    # None for the export's own task LM, and for n-grams.
    name: str | None = None
    revision: str | None = None
    fingerprint: list[float] | None = None
    max_length: PositiveInt | None = None
    # The head was fitted on features in this precision. A device that lacks it computes in fp32.
    precision: Literal["fp32", "int8"] = "fp32"
    # An embedder's prompt comes before the text. None stands for the one that its files name.
    prompt: str | None = ""
    source_template: str = ""
    # How much of an embedder's own files applies: all, only its pooling and plain layers, or none but a mean.
    applies: Literal["all", "layers", "mean"] = "all"
    # For entailment: what ends each label's hypothesis, and how many labels the embedder shortlists for a row.
    claims: list[str] = []
    shortlist: PositiveInt | None = None
    weights: list[list[float]]


class ScopeExport(Record):
    """What tells a text that is unlike every class. docs/reference/formats.md gives the formula."""

    format: Literal[2] = 2
    # The first reader's features of some labelled rows, less `centre` and of length 1: int8, in base64.
    points: str
    centre: list[float]
    confidence_weight: float
    threshold: float


class ExitExport(Record):
    """Scores from a head's first readers alone. They are a row's answer if a probability reaches the threshold."""

    # For each of those readers, [labels, width]. If the last is an entailment model, its later claims may be left out.
    weights: list[list[list[float]]] = Field(min_length=1)
    bias: list[float]
    threshold: float = Field(ge=0, le=1)


class HeadExport(Record):
    """A linear classifier. Its scores are the bias plus each reader's weights times that reader's features."""

    # The export's fields and the readers' kinds as they were when the head was fitted, so that an edit is noticed.
    labels: list[str]
    template: str
    kinds: list[str]
    readers: list[ReaderExport] = Field(min_length=1)
    bias: list[float]
    # A row takes the first of these that is sure of it, and the later readers do not see it.
    exits: list[ExitExport] = []
    # The readers see only this many characters from the start and from the end of a longer text.
    excerpt: tuple[PositiveInt, PositiveInt] | None = None
    # The characters in a window, the most windows that a language model reads, and what weighs the windows.
    window: Annotated[int, Field(ge=40, le=10_000)] | None = None
    lm_windows: PositiveInt | None = None
    centroids: list[list[float]] | None = None
    # What it was fitted on. The unlabelled rows are those that it labelled itself.
    labelled_rows: int
    unlabelled_rows: int = 0
    includes_test: bool = False
    # The leave-one-out accuracy of each model that was tried, alone.
    held_out_accuracy: dict[str, float] = {}
    # The class priors that the bias was set for.
    shares: dict[str, float] | None = None
    # It holds embeddings of labelled rows, so an export has it only if the user asked for it.
    scope: ScopeExport | None = None


class EndpointExport(Record):
    """The server that a prompt was learned on, and how to ask it."""

    url: str
    # The length of the list that is asked for, or 0 to classify from the generated text.
    logprobs: NonNegativeInt
    # Fields that are added to every request.
    extra: dict[str, JsonValue] = {}


class ReplyExport(Record):
    """The label is the one that the task LM's greedy reply names."""

    max_new_tokens: PositiveInt


class ChatExport(Record):
    """What a chat model is sent. `{text}` stands for the row's text. A classifier's `prompt` opens the reply."""

    messages: list[dict[str, str]]
    # These are the best messages for plain generation, which need no bias and no opening words.
    plain_messages: list[dict[str, str]]
    # Each label's word is this one token. A request without a bias has none.
    tokens: dict[str, int] = {}
    # A request also needs these fields, such as a switch against thinking. None removes one.
    fields: dict[str, JsonValue] = {}


class Export(Record):
    """Everything needed to use a prompt without promptopt."""

    # A kind of task may add fields of its own.
    model_config = ConfigDict(extra="allow")

    format: Literal[2] = 2
    # The kind of task.
    task: str
    kind: Literal["masked", "causal", "seq2seq", "entailment", "endpoint", "none"]
    prompt: str
    template: str
    # The template with `{prompt}` still a slot, so that braces in a prompt cannot be mistaken for one.
    source_template: str
    task_lm: str
    revision: str | None
    max_length: int
    # Within the model's own limit, room is left for an answer as long as these or the label words.
    room_for: list[str] = []
    fingerprint: list[float] | None = None
    # The stage that saved it, while its run has not finished.
    unfinished: str | None = None
    # Whether the input is sent as a user's message, through the model's chat template.
    chat: bool = False
    # Whether a chat model that opens its reply with a thought is given an empty one.
    skips_thought: bool = True
    labels: list[str] = []
    words: dict[str, list[str]] = {}
    offsets: dict[str, float] | None = None
    # The column that filled each slot in training, which `predict` looks for first.
    columns: dict[str, str] = {}
    endpoint: EndpointExport | None = None
    generation: GenerationExport | None = None
    policy: PolicyExport | None = None
    # An export holds one classifier, so one with a head has no `words`.
    head: HeadExport | None = None
    # With several labels a row, the probability from which each label is given.
    thresholds: dict[str, float] | None = None
    reply: ReplyExport | None = None
    conversation: ChatExport | None = None
    # Only `save` in the Python API writes this.
    outcome: Outcome | None = None

    @property
    def slots(self) -> list[str]:
        return Template.unchecked(self.source_template).slots

    @property
    def predicts(self) -> bool:
        """A custom reward that takes no outputs leaves a prompt, and nothing to predict with."""
        return self.kind != "none" or self.generation is None

    @property
    def opens_reply(self) -> bool:
        """Whether this is a chat model's classifier, whose prompt is the first words of the reply."""
        return bool(self.conversation and self.labels)

    @property
    def models(self) -> list[str]:
        """These are the models that a prediction runs. A head need not use the task LM."""
        if self.head is None:
            return [self.task_lm] if self.task_lm else []
        return list(dict.fromkeys(each.name or self.task_lm for each in self.head.readers if each.kind != "ngrams"))

    def with_scope(self, scope: ScopeExport | None) -> Self:
        head = self.head and self.head.model_copy(update={"scope": scope})
        return self.model_copy(update={"head": head})

    def with_prompt(self, prompt: str) -> Self:
        template = Template.unchecked(self.source_template).text(prompt)
        return self.model_copy(update={"prompt": prompt, "template": template})

    def task_lm_settings(self, given: TaskLMSettings) -> TaskLMSettings:
        """The settings of the model that this export names. Only an endpoint's address may be replaced."""
        found = {"name": self.task_lm, "revision": self.revision, "max_length": self.max_length, "chat": self.chat}
        if self.endpoint:
            found |= self.endpoint.model_dump() | {"url": given.url or self.endpoint.url}
        return given.model_copy(update=found | {"prefix_cache_mb": 64})
