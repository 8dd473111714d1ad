"""What the JSON files of a run and a sweep hold. docs/reference/formats.md describes the fields."""

from collections.abc import Mapping
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from promptopt.runs.formatting import assignments, visible
from promptopt.settings import Settings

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

    @property
    def score(self) -> float:
        return self.scores[self.headline]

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
    # The label words, where they differ from the export's. An export with a head has none.
    words: dict[str, list[str]] | None = None
    offsets: dict[str, float] | None = None


class Student(Record):
    """A student beside its teacher, on the test rows."""

    agreement: float
    rows_a_second: float
    teacher_rows_a_second: float


class Outcome(Record):
    """The scores of a run. A saved classifier keeps this part of the result."""

    prompt: str = ""
    # Keys are train, dev and test. An interrupted run has none.
    metrics: BySplit = {}
    # docs/reference/formats.md lists the keys.
    baselines: dict[str, BySplit | None] = {}
    # The baselines that are the learned predictor itself, and so say nothing.
    duplicates: list[str] = []
    # For the headline score on the reported split: `learned` and each baseline, and the learned
    # prompt's paired gain over each baseline.
    intervals: dict[str, Interval] = {}
    gains: dict[str, Interval] = {}
    # In classification, how the answers of `learned` and of each baseline were read.
    readings: dict[str, str] = {}
    # How fast a local classifier read the test rows, unless the cache had them.
    rows_a_second: float | None = None
    # The same for the baselines that can predict in its place: embedder_alone and plain.
    speeds: dict[str, float] = {}
    manual_prompt: str | None = None
    init_prompt: str | None = None
    warnings: list[str] = []

    @property
    def reported_split(self) -> str | None:
        """The split whose scores are the headline: test, or dev where there is no test."""
        return next((split for split in ("test", "dev") if split in self.metrics), None)

    def scored(self, split: str | None = None) -> dict[str, Metrics]:
        """Return the scores of `learned` and of each baseline on a split, which by default is the reported one."""
        split = split or self.reported_split
        both = {"learned": self.metrics, **self.baselines}
        return {key: own[split] for key, own in both.items() if own and split in own and split in self.metrics}


class Result(Outcome):
    """result.json: what a run found, how well that scores, and what it cost."""

    format: Literal[2] = 2
    prompt: str
    metrics: BySplit
    baselines: dict[str, BySplit | None]
    # If so, `prompt` and `candidates` are only those that the policy wrote most often on dev.
    per_input: bool = False
    queries: int
    steps: int
    # Up to the final evaluation, summed over resumes.
    seconds: float
    # All the time that the user waited, with start-up and the final evaluation.
    waited_seconds: float | None = None
    # An endpoint's tokens: those that count towards the budget, and those of the final evaluation.
    tokens: int | None = None
    evaluation_tokens: int | None = None
    # queries, minutes, tokens, steps, patience, exhausted or interrupted.
    stop_reason: str
    # With a head: the paired gain of `plain` over `plain_empty`, which is what the learned text adds.
    prompt_gain: Interval | None = None
    student: Student | None = None
    judges: dict[str, str | float] = {}
    # How the predictor was fitted, in sentences.
    notes: list[str] = []
    # If the budget allowed hardly any steps, the queries that a short search would need.
    needed_queries: int | None = None
    # Where the search chose the layout.
    template: str | None = None
    # Best first; the first is `prompt`.
    candidates: list[Candidate]


class Prediction(Record):
    """A predictor's answer for one row. A file holds only the fields that its kind of task sets."""

    split: str
    fields: dict[str, str]
    label: str | None = None
    reference: str | None = None
    prompt: str | None = None
    prediction: str
    probabilities: dict[str, float] = {}
    scores: dict[str, float] = {}

    @property
    def wanted(self) -> str:
        return self.label or self.reference or ""

    @property
    def is_right(self) -> bool:
        return self.prediction == self.wanted


class Manifest(Record):
    """run.json: what was asked for, and with which code, models and data."""

    format: Literal[2] = 2
    settings: Settings
    versions: dict[str, str]
    # Keys are task_lm, policy_lm and those of any judges, such as task.content_model.
    revisions: dict[str, str]
    labels: list[str]
    columns: dict[str, str]
    label_column: str | None = None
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


class Job(BaseModel):
    """One job of a sweep. `overrides` holds the swept keys alone, and `folder` is relative to the sweep's."""

    folder: str
    overrides: dict[str, str]
    error: str | None = None
    # Slurm's id for the job's latest submission, as `squeue` and `scancel` take it.
    slurm_id: str | None = None
    # `read_jobs` takes this from the job's own folder.
    result: Result | None = Field(default=None, exclude=True)

    @property
    def name(self) -> str:
        return f"{visible(self.folder)} {assignments(self.overrides)}".rstrip()

    @property
    def finished(self) -> bool:
        return self.result is not None and self.result.stop_reason != "interrupted"

    @property
    def scored(self) -> dict[str, Metrics]:
        return self.result.scored() if self.result else {}


class Sweep(BaseModel):
    """The content of sweep.json: a sweep's command and its jobs, from which `resume` can finish it."""

    format: Literal[2] = 2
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

    format: Literal[2] = 2
    # By split: each row's fields and label.
    splits: dict[str, list[tuple[dict[str, str], str]]]
    # By split: each row's reference, if any has one.
    references: dict[str, list[str]] = {}
    # The rows that a style judge is fitted and tested on.
    styles: dict[str, list[tuple[dict[str, str], str]]] = {}
    unlabelled: list[dict[str, str]] = []
    test_was_drawn: bool = False


class StoredPool(Record):
    """pool.json: unlabelled rows, and the probabilities that a predictor gave their labels."""

    format: Literal[2] = 2
    source: str
    from_teacher: bool = False
    labels: list[str]
    rows: list[dict[str, str]]
    probabilities: list[list[float]]
