"""What the JSON files of a run and a sweep hold. docs/runs.md describes the fields."""

from collections.abc import Mapping
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, NonNegativeInt, PositiveInt, model_validator

from promptopt.prompts.template import Template
from promptopt.settings import PolicySettings, PromptSettings, Settings, TaskLMSettings

# A result lists at most this many.
CANDIDATES = 20


class Record(BaseModel):
    """Something that is stored as JSON."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Metrics(Record):
    """The number of examples, and beside it each score by name. The first score is the headline."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, float] = Field(init=False)
    examples: int

    @staticmethod
    def of(scores: Mapping[str, float], examples: int) -> "Metrics":
        return Metrics.model_validate({**scores, "examples": examples})

    @property
    def scores(self) -> dict[str, float]:
        return self.__pydantic_extra__

    @property
    def headline(self) -> str:
        return next(iter(self.scores))

    @model_validator(mode="after")
    def _has_a_score(self) -> Self:
        if not self.scores:
            raise ValueError("there is no score")
        return self


class Interval(Record):
    """A mean, and its 95% interval."""

    mean: float
    low: float
    high: float


BySplit = dict[str, Metrics]


class Candidate(Record):
    """A finalist. `reward` was measured on the `examples` train and dev rows that ranked it."""

    prompt: str
    reward: float
    examples: int
    dev: Metrics | None = None
    # Where they differ from the best prompt's.
    words: dict[str, list[str]] | None = None
    offsets: dict[str, float] | None = None


class Result(Record):
    """result.json: what a run found, how well that scores, and what it cost."""

    format: Literal[1] = 1
    prompt: str
    # If so, `prompt` and `candidates` are only those that the policy wrote most often on dev.
    per_input: bool = False
    queries: int
    steps: int
    # Up to the final evaluation, summed over resumes.
    seconds: float
    # An endpoint's tokens: those that count towards the budget, and those of the final evaluation.
    tokens: int | None = None
    evaluation_tokens: int | None = None
    # queries, minutes, tokens, steps, patience, exhausted or interrupted.
    stop_reason: str
    # Keys are train, dev and test. An interrupted run has none.
    metrics: BySplit
    # Keys are empty, manual, init, random, majority, plain (the learned prompt without its head) and empty_tuned
    # (the empty prompt, with its layout and verbalizer chosen as the learned prompt's were).
    baselines: dict[str, BySplit | None]
    # For the headline score on the reported split: `learned` and each baseline, and the learned
    # prompt's paired gain over each baseline.
    intervals: dict[str, Interval] = {}
    gains: dict[str, Interval] = {}
    judges: dict[str, str | float] = {}
    # In classification, how the answers of `learned` and of each baseline were read.
    readings: dict[str, str] = {}
    # How the predictor was fitted, in sentences.
    notes: list[str] = []
    # If the budget allowed hardly any steps, the queries that a short search would need.
    needed_queries: int | None = None
    manual_prompt: str | None = None
    init_prompt: str | None = None
    # Where the search chose the layout.
    template: str | None = None
    # Best first; the first is `prompt`.
    candidates: list[Candidate]
    warnings: list[str] = []

    @property
    def reported_split(self) -> str | None:
        """The split whose scores are the headline: test, or dev where there is no test."""
        return next((split for split in ("test", "dev") if split in self.metrics), None)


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


class EmbedderExport(Record):
    """The sentence embedder of a head, and the head's weights [labels, width] for its embedding."""

    name: str
    revision: str | None
    max_length: PositiveInt
    weights: list[list[float]]


class HeadExport(Record):
    """A fitted verbalizer. The softmax of its weights times the features, plus its bias, gives the probabilities."""

    # The export's fields as they were when the head was fitted, so that an edit of them is noticed.
    labels: list[str]
    template: str
    # [labels, width], for the input of the task LM's output layer at the answer.
    weights: list[list[float]]
    bias: list[float]
    embedder: EmbedderExport | None = None
    # What it was fitted on. The unlabelled rows are those that it labelled itself.
    labelled_rows: int
    unlabelled_rows: int = 0
    includes_test: bool = False
    # By leave-one-out, of a head on the `state`, on the `embedding` and on `both`.
    held_out_accuracy: dict[str, float] = {}


class EndpointExport(Record):
    """The server that a prompt was learned on, and how to ask it."""

    url: str
    # The length of the list that is asked for, or 0 to classify from the generated text.
    logprobs: NonNegativeInt
    # Fields that are added to every request.
    extra: dict[str, JsonValue] = {}


class Outcome(Record):
    """The part of a result that a saved classifier keeps."""

    metrics: BySplit = {}
    baselines: dict[str, BySplit | None] = {}
    warnings: list[str] = []


class Export(Record):
    """Everything needed to use a prompt without promptopt."""

    # A kind of task may add fields of its own.
    model_config = ConfigDict(extra="allow")

    format: Literal[1] = 1
    # The kind of task. An export without it is one of `generation.task`, or else of classification.
    task: str = ""
    kind: Literal["masked", "causal", "seq2seq", "endpoint", "none"]
    prompt: str
    template: str
    # The template with `{prompt}` still a slot, so that braces in a prompt cannot be mistaken for one.
    source_template: str
    task_lm: str
    revision: str | None
    max_length: int
    # Whether the input is sent as a user's message, through the model's chat template.
    chat: bool = False
    labels: list[str] = []
    words: dict[str, list[str]] = {}
    offsets: dict[str, float] | None = None
    # The column that filled each slot in training, which `predict` looks for first.
    columns: dict[str, str] = {}
    endpoint: EndpointExport | None = None
    generation: GenerationExport | None = None
    policy: PolicyExport | None = None
    # With a head, `words` and `offsets` describe the plain prompt, which works without it.
    head: HeadExport | None = None
    # Only `save` in the Python API writes this.
    outcome: Outcome | None = None

    @property
    def task_kind(self) -> str:
        return self.task or (self.generation.task if self.generation else "classify")

    @property
    def predicts(self) -> bool:
        """A custom reward that takes no outputs leaves a prompt, and nothing to predict with."""
        return self.kind != "none" or self.generation is None

    def with_prompt(self, prompt: str) -> Self:
        template = Template.unchecked(self.source_template).text(prompt)
        return self.model_copy(update={"prompt": prompt, "template": template})

    def task_lm_settings(self, given: TaskLMSettings) -> TaskLMSettings:
        """The settings of the model that this export names. Only an endpoint's address may be replaced."""
        found = {"name": self.task_lm, "revision": self.revision, "max_length": self.max_length, "chat": self.chat}
        if self.endpoint:
            found |= self.endpoint.model_dump() | {"url": given.url or self.endpoint.url}
        return given.model_copy(update=found | {"prefix_cache_mb": 64})


class Prediction(Record):
    """The best prompt's answer for one row of the reported split."""

    split: str
    fields: dict[str, str]
    label: str
    prediction: str
    probabilities: dict[str, float]


class Output(Record):
    """The same, in generation."""

    split: str
    fields: dict[str, str]
    reference: str | None
    prompt: str
    prediction: str
    scores: dict[str, float]


class Manifest(Record):
    """run.json: what was asked for, and with which code, models and data."""

    format: Literal[1] = 1
    settings: Settings
    versions: dict[str, str]
    # Keys are task_lm, policy_lm and those of any judges, such as task.content_model.
    revisions: dict[str, str]
    labels: list[str]
    columns: dict[str, str]
    # By split: the hash and size of the data as it was read, before `data.max_test`.
    data_hashes: dict[str, str]
    data_rows: dict[str, int]
    warnings: list[str] = []


class StepLog(Record):
    """One line of metrics.jsonl."""

    step: int
    queries: int
    seconds: float
    reward: float
    best_reward: float
    best_prompt: str
    entropy: float
    distinct: int
    loss: float | None
    lr: float | None = None


class Job(Record):
    """One job of a sweep. `overrides` holds the swept keys alone, and `folder` is relative to the sweep's."""

    folder: str
    overrides: dict[str, str]
    error: str | None = None
    # Slurm's id for the job's latest submission, as `squeue` and `scancel` take it.
    slurm_id: str | None = None


class Sweep(Record):
    """The content of sweep.json: a sweep's command and its jobs, from which `resume` can finish it."""

    format: Literal[1] = 1
    cwd: str
    overrides: list[str]
    jobs: list[Job]
    # The launcher, the sweeper and their options.
    hydra: dict[str, str] = {}
    # What Optuna may choose from, as typed. Such a sweep gains its jobs as it goes.
    space: dict[str, str] = {}
    # What a `resume` changed, until every job has finished with it.
    changes: dict[str, str] = {}


class StoredData(Record):
    """run-data.json: the rows that the run used, so that it outlives any change to the user's files."""

    format: Literal[1] = 1
    # By split: each row's fields and label.
    splits: dict[str, list[tuple[dict[str, str], str]]]
    # By split: each row's reference, if any has one.
    references: dict[str, list[str]] = {}
    # The rows that a style judge is fitted and tested on.
    styles: dict[str, list[tuple[dict[str, str], str]]] = {}
    unlabelled: list[dict[str, str]] = []
    test_was_drawn: bool = False
