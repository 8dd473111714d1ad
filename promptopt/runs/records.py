"""What the JSON files of a run and a sweep hold. docs/runs.md describes the fields."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from promptopt.settings import Settings


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Metrics(Record):
    accuracy: float
    macro_f1: float
    examples: int


BySplit = dict[str, Metrics]


class Candidate(Record):
    """A finalist. `reward` is its mean over the `examples` train and dev rows that ranked it."""

    prompt: str
    reward: float
    examples: int
    dev: Metrics | None = None
    # Where they differ from the best prompt's.
    words: dict[str, list[str]] | None = None
    offsets: dict[str, float] | None = None


class Result(Record):
    format: Literal[1] = 1
    prompt: str
    queries: int
    steps: int
    # Up to the closing evaluation, summed over resumes.
    seconds: float
    # queries, minutes, steps, patience, exhausted or interrupted.
    stop_reason: str
    # Keys are train, dev and test. An interrupted run has none.
    metrics: BySplit
    # Keys are empty, manual, init, majority and empty_tuned (the empty prompt with the layout, label words
    # and calibration chosen as for the run's prompt).
    baselines: dict[str, BySplit | None]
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


class Export(Record):
    """Everything needed to use a prompt without promptopt."""

    format: Literal[1] = 1
    kind: Literal["masked", "causal"]
    prompt: str
    template: str
    # The template with `{prompt}` still a slot, so that braces in a prompt cannot be mistaken for one.
    source_template: str
    task_lm: str
    revision: str | None
    max_length: int
    labels: list[str]
    words: dict[str, list[str]]
    offsets: dict[str, float] | None = None
    # The column that filled each slot in training, which `predict` looks for first.
    columns: dict[str, str] = {}


class Prediction(Record):
    """The best prompt's answer for one row of the reported split."""

    split: str
    fields: dict[str, str]
    label: str
    prediction: str
    probabilities: dict[str, float]


class Manifest(Record):
    """run.json: what was asked for, and with which code, models and data."""

    format: Literal[1] = 1
    settings: Settings
    versions: dict[str, str]
    # Keys are task_lm and policy_lm.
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


class Sweep(Record):
    """sweep.json: the command, so that `resume` can finish it, and the jobs it stands for."""

    format: Literal[1] = 1
    cwd: str
    overrides: list[str]
    jobs: list[Job]
    # The launcher, the sweeper and their options.
    hydra: dict[str, str] = {}
    # What Optuna may choose from, as typed. Such a sweep gains its jobs as it goes.
    space: dict[str, str] = {}


class StoredData(Record):
    """run-data.json: the rows that the run used, so that it outlives any change to the user's files."""

    format: Literal[1] = 1
    # By split: each row's fields and label.
    splits: dict[str, list[tuple[dict[str, str], str]]]
