"""The runs on the paper's data, most telling first."""

from dataclasses import dataclass

SPLITS = ("16-100", "16-13", "16-21")
TASKS = {"sst2": 12_000, "subj": 12_000, "trec": 20_000}


@dataclass(frozen=True)
class Row:
    """One line of a table: a setting, on one split or more."""

    task: str
    queries: int
    variant: str = ""  # further overrides, with spaces between
    model: str = "distilroberta"
    splits: tuple[str, ...] = SPLITS[:1]
    test_rows: int | None = None  # a seeded sample, where the whole test split would take longer than the search

    def overrides(self, split: str) -> list[str]:
        fixed = [f"task={self.task}", f"task_lm={self.model}", f"budget.queries={self.queries}", f"data.split={split}"]
        return [*fixed, *self.variant.split()]


CURVES = {
    name: [Row("trec", queries, variant, splits=SPLITS) for queries in (1_250, 5_000, 20_000)]
    for name, variant in (("sql", ""), ("random", "learner=random"))
}
TABLES = {
    "The defaults": [
        *(Row(task, queries, splits=SPLITS) for task, queries in TASKS.items()),
        Row("sst2", 40_000, model="distilgpt2", splits=SPLITS),
        Row("agnews", 13_000, test_rows=2_500),
        Row("sst5", 13_500),
        Row("sst2", 12_000, model="roberta-large", splits=SPLITS),
    ],
    "Controls: no learning, and the paper's recipe at the same budget": [
        *(Row(task, queries, "learner=random", splits=SPLITS) for task, queries in TASKS.items()),
        Row("sst2", 12_000, "experiment=paper"),
    ],
    "Each learner": [
        Row("trec", 20_000, variant) for variant in ("", "learner=reinforce", "learner=ppo", "learner=random")
    ],
    "Four times the budget": [
        *CURVES["sql"],
        *(Row("sst2", queries, splits=SPLITS) for queries in (12_000, 48_000)),
        *(Row("sst2", queries, model="distilgpt2") for queries in (40_000, 160_000)),
    ],
    "Beyond the paper": [Row("trec", 20_000, "task.words=auto task.calibrate=auto search.layouts=true", splits=SPLITS)],
}
# By their overrides, since tables share runs.
RUNS = {
    tuple(row.overrides(split)): row
    for rows in (*TABLES.values(), *CURVES.values())
    for row in rows
    for split in row.splits
}
