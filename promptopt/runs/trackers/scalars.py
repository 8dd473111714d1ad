"""The numbers that every tracker gets, under the same names."""

from promptopt.runs.records import Result, StepLog


def step_scalars(step: StepLog) -> dict[str, float]:
    values = step.model_dump(exclude={"step", "best_prompt"}, exclude_none=True)
    return {f"search/{name}": value for name, value in values.items()}


def result_scalars(result: Result) -> dict[str, float]:
    scalars: dict[str, float] = {}
    for name, by_split in {"learned": result.metrics, **result.baselines}.items():
        for split, metrics in (by_split or {}).items():
            scalars |= {f"{split}/{name}/{score}": value for score, value in metrics.scores.items()}
    return scalars
