"""This file gives the type and range of every setting. Values and their explanations live in configs/.

Runs store these settings, so a key that is added later needs a default here.
"""

from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

Seed = Annotated[int, Field(ge=0, lt=2**63)]
Words = str | list[str]
Phrase = Annotated[str, Field(pattern=r"\S")]
# file.py:name or module:name.
UserCode = Annotated[str, Field(pattern=r".:\w+$")]
MAX_PROMPT_TOKENS = 64
MAX_SHOTS = 16
DEFAULT_TASK_LM = "distilbert/distilroberta-base"


class Section(BaseModel):
    """A section holds the keys that share a prefix, such as `task.`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class HubSource(Section):
    """`task.hub` says where a preset's data lies on the hub, and how its columns map to ours."""

    id: str
    text: str
    label: str
    # The hub's raw label values, in the order of `task.labels`.
    values: list[str]


class TaskSettings(Section):
    """`task` says what the prompt is for, and how its answers are read and judged."""

    name: str
    template: str | None
    masked_template: str | None = None
    manual: str | None
    labels: list[str] | None
    words: Literal["auto", "names"] | list[Words] | dict[str, Words] | None
    word_space: bool
    calibrate: bool | Literal["auto"]
    folder: str | None
    hub: HubSource | None
    kind: Literal["classify", "multilabel", "generate", "style", "custom"] = "classify"
    # Composing the settings decides `auto`.
    verbalizer: Literal["words", "fitted", "auto"] = "words"
    embedder: str | None = "auto"
    readers: list[str] | Literal["auto"] | None = "auto"
    effort: Literal["fast", "balanced", "accurate"] = "balanced"
    question: Phrase | None = None
    shares: dict[str, PositiveFloat] | list[PositiveFloat] | Literal["auto", "labelled"] = "auto"
    # Composing the settings reads the file, so that a run keeps its content.
    messages: list[dict[str, str]] | None = None
    description: Phrase | None = None
    descriptions: dict[str, Phrase] | None = None
    samples: Annotated[int, Field(ge=1, le=1024)] = 1
    groups: Annotated[int, Field(ge=1, le=64)] = 1
    top_k: PositiveInt = 1
    stop: str | None = None
    max_new_tokens: PositiveInt | None = None
    lowercase: bool = False
    target: str | None = None
    source: str | None = None
    judge: str | None = None
    judge_label: str | None = None
    content_model: str = "distilbert/distilroberta-base"
    fluency_model: str | None = None
    fluency_label: str | None = None
    perplexity_model: str = "distilbert/distilgpt2"
    metric: Literal["exact_match", "token_f1", "chrf", "rouge_l", "accuracy", "macro_f1"] = "token_f1"
    reward: str | None = None

    @property
    def generates(self) -> bool:
        """Whether the task LM is asked to write text. If not, it is asked for a label."""
        return self.kind not in ("classify", "multilabel")


class DataSettings(Section):
    """`data` says where the data is, how to read it and how to split it."""

    dir: str | None = None
    train: str | Annotated[list[str], Field(min_length=1)] | None = None
    dev: str | None = None
    test: str | None = None
    unlabelled: str | None = None
    teacher: str | None = None
    hub: str | None = None
    root: str | None = None
    split: str | None = None
    text: str | None = None
    label: str | None = None
    reference: str | None = None
    header: bool | None = None
    encoding: str | None = None
    separator: Annotated[str, Field(pattern=r'^[^"\r\n]+$')] | None = None
    quote: Literal["double", "single"] = "double"
    no_label: str | list[str] | None = None
    shots: PositiveInt | None = None
    seed: Seed = 0
    max_test: PositiveInt | None = None


class TaskLMSettings(Section):
    """`task_lm` is the frozen model that a prompt is learned for. It is local or behind an endpoint."""

    name: str
    revision: str | None
    max_length: Annotated[int, Field(ge=16)]
    precision: Literal["auto", "fp32", "tf32", "bf16", "int8"]
    batch_tokens: PositiveInt | None
    prefix_cache_mb: NonNegativeInt
    chat: bool | Literal["auto"] = "auto"
    url: str | None = None
    logprobs: NonNegativeInt | Literal["auto"] = "auto"
    concurrency: Annotated[int, Field(ge=1, le=512)] = 8
    timeout: PositiveFloat = 60.0
    retries: NonNegativeInt = 6
    extra: dict[str, JsonValue] = {}


class PolicySettings(Section):
    """`policy_lm` is the frozen model that writes prompts, and its adaptor."""

    name: str
    revision: str | None
    hidden: PositiveInt
    init: Literal["zero", "paper"]
    top_k: PositiveInt | None
    context: str | None = None
    logit_bias: float = 0.0
    adaptor: Literal["mlp", "lora"] = "mlp"
    gradient_checkpointing: bool = False


class ProposerSettings(Section):
    """`proposer` is a model behind an API, whose drafts of an instruction compete with the policy's."""

    kind: Literal["none", "endpoint"] = "none"
    url: str | None = None
    name: str | None = None
    extra: dict[str, JsonValue] = {}


class PromptSettings(Section):
    """`prompt` gives the style and the length of a prompt, and the words that it may use."""

    length: Annotated[int, Field(ge=1, le=MAX_PROMPT_TOKENS)]
    tokens: Literal["words", "all", "task_lm"]
    fluent: bool
    strip: bool
    mode: Literal["single", "per_input"] = "single"
    init: str | None = None
    banned: list[Phrase] | None = None
    required: list[Phrase] | None = None
    # Composing the settings decides `auto`.
    style: Literal["words", "instruction", "chat", "auto"] = "words"
    shots: Annotated[int, Field(ge=0, le=MAX_SHOTS)] = 0

    @property
    def is_instruction(self) -> bool:
        return self.style == "instruction"


class LearnerSettings(Section):
    """`learner` is the rule that updates the adaptor."""

    name: Literal["fitted_q", "sql", "reinforce", "ppo", "random"] | UserCode
    lr: PositiveFloat
    schedule: Literal["constant", "linear", "cosine", "plateau"] = "constant"
    plateau_steps: PositiveInt = 10
    clip: PositiveFloat
    reward_scale: PositiveFloat
    final_reward_scale: PositiveFloat | None = None
    reward_shift: float = 0.0
    min_entropy: NonNegativeFloat = 0.0
    max_boost: Annotated[float, Field(ge=1)] = 1.0
    target_rate: Annotated[float, Field(gt=0, le=1)]
    replay: NonNegativeInt
    updates: PositiveInt
    entropy_bonus: NonNegativeFloat
    epochs: PositiveInt = 4
    minibatch: PositiveInt = 8
    clip_range: PositiveFloat = 0.2
    value_weight: NonNegativeFloat = 0.5
    gae_lambda: Annotated[float, Field(ge=0, le=1)] = 0.95
    kl_weight: NonNegativeFloat = 0.25
    kl_target: PositiveFloat | None = None


class SearchSettings(Section):
    """`search` sets the size of a step, the proposal and selection."""

    prompts: Annotated[int, Field(ge=2)]
    examples: PositiveInt | Literal["auto", "all"]
    propose: bool
    words: PositiveInt | Literal["auto"]
    race: Annotated[float, Field(ge=0, lt=1)]
    validate_every: PositiveInt
    layouts: bool = False
    shared: bool = True
    objective: Literal["gap", "brier", "likelihood"] = "gap"
    lenient_start: bool = False
    estimate: bool = False


class BudgetSettings(Section):
    """`budget` has the limits that end a search."""

    queries: PositiveInt | Literal["auto"] | None
    minutes: PositiveFloat | None
    steps: NonNegativeInt | None
    patience: PositiveInt | None
    tokens: PositiveInt | None = None


class CacheSettings(Section):
    """`cache` keeps scores on disk between runs."""

    enabled: bool
    dir: str | None
    max_mb: PositiveFloat


class RunSettings(Section):
    """`run` sets the run's folder and its checkpoints."""

    dir: str | None
    checkpoint_seconds: NonNegativeFloat


class TrackerSettings(Section):
    """`tracker` says where metrics are logged, beside the run's folder."""

    name: Literal["none", "tensorboard", "wandb"]
    project: str


class WorkerSettings(Section):
    """`workers` are the processes that share the task LM's work."""

    name: Literal["none", "ray"] = "none"
    count: PositiveInt | None = None
    threads: PositiveInt | None = None
    address: str | None = None


class Recipe(Section):
    """`recipe` records the kind of run that the other settings called for, and why. It cannot be set."""

    name: str
    reason: str


class Settings(Section):
    """These are all the settings of one run."""

    task: TaskSettings
    data: DataSettings
    task_lm: TaskLMSettings
    policy_lm: PolicySettings
    prompt: PromptSettings
    learner: LearnerSettings
    search: SearchSettings
    budget: BudgetSettings
    cache: CacheSettings
    run: RunSettings
    tracker: TrackerSettings
    workers: WorkerSettings = WorkerSettings()
    proposer: ProposerSettings = ProposerSettings()
    recipe: Recipe | None = None
    seed: Seed
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")]

    def having(self, section: str, **values: object) -> Self:
        """Return a copy with these keys of one section changed. They are not checked again."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})
