"""A sweep's results, as a table to read and as CSV."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

from promptopt.runs.formatting import (
    LABEL_SCORES,
    MISSING,
    SHARES,
    aligned,
    counted,
    decimals,
    score_name,
    score_text,
    spreadsheet_text,
    visible,
)
from promptopt.runs.learning import Lead, leads_over_random
from promptopt.runs.pooling import Outcome, Pool, Spread, pool_outcomes, read_outcome
from promptopt.runs.records import Job, Sweep
from promptopt.runs.storage import read_record
from promptopt.runs.summary import points

SWEEP_FILE = "sweep.json"
COUNTS = ("runs", "failed", "unfinished")
LEAD_COLUMNS = ("lead_over_random", "lead_low", "lead_high")


def is_sweep(path: Path) -> bool:
    return (path / SWEEP_FILE).is_file()


def read_sweep(path: Path) -> Sweep:
    return read_record(path / SWEEP_FILE, Sweep)


def read_outcomes(path: Path) -> list[Outcome]:
    return [read_outcome(path, job) for job in read_sweep(path).jobs]


def job_name(job: Job) -> str:
    return f"{visible(job.folder)} {assignments(job.overrides)}".rstrip()


def setting_name(pool: Pool) -> str:
    return assignments(pool.setting) or "all jobs"


def mean_and_deviation(spread: Spread, name: str, like: float | None = None) -> str:
    mean, deviation = (score_text(name, each, like or spread.mean) for each in (spread.mean, spread.deviation))
    return mean if spread.deviation is None else f"{mean} ± {deviation}"


def lead_text(lead: Lead) -> str:
    """With its 95% interval, if it has one."""
    if lead.interval:
        return points(lead.interval, lead.score)
    mean = 100 * lead.mean if lead.score in SHARES else lead.mean
    return f"{mean:+z.{decimals(lead.score, [mean])}f}"


def largest_score(pools: Sequence[Pool]) -> float:
    """The number whose decimals all those of a table take."""
    return max((abs(pool.headline.mean or 0) for pool in pools), default=0.0)


def by_scores(pools: Sequence[Pool]) -> dict[tuple[str, ...], list[Pool]]:
    """Pools that can share a table. Those without scores join the first."""
    first = next((tuple(pool.scores) for pool in pools if pool.scores), LABEL_SCORES)
    groups: dict[tuple[str, ...], list[Pool]] = {}
    for pool in pools:
        groups.setdefault(tuple(pool.scores) or first, []).append(pool)
    return groups


def sweep_table(path: Path) -> str:
    """Several lines, with no newline after the last."""
    outcomes = read_outcomes(path)
    groups = by_scores(pool_outcomes(outcomes))
    legend = "Mean ± sample deviation. empty and manual are those prompts' means of the first score."
    if list(groups) == [LABEL_SCORES]:
        legend = "Per cent, mean ± sample deviation. empty and manual are those prompts' mean accuracies."
    failures = [
        f"Job {job_name(outcome.job)} failed: {visible(' '.join(outcome.error.split()))}"
        for outcome in outcomes
        if outcome.error is not None
    ]
    failures += [
        f"Job {job_name(each.job)} took only {counted(each.result.steps, 'learning step')}, so its scores say nothing "
        f"of its learner. It needs about budget.queries={each.result.needed_queries}."
        for each in outcomes
        if each.result and each.result.needed_queries
    ]
    tables = [_table(names, pools) for names, pools in groups.items()]
    leads = [
        f"{assignments(dict(lead.setting))} against learner=random, in {counted(lead.pairs, 'pair')} of runs: "
        f"{lead_text(lead)} in {score_name(lead.score)}"
        for lead in leads_over_random(outcomes)
    ]
    return "\n\n".join(filter(None, [*tables, legend, "\n".join(leads), "\n".join(failures)]))


def _table(names: Sequence[str], pools: Sequence[Pool]) -> str:
    rows = [["setting", "split", *map(score_name, names), "empty", "manual", *COUNTS]]
    rows += [
        [
            setting_name(pool),
            pool.split or MISSING,
            *(mean_and_deviation(pool.scores.get(name, Spread(())), name, largest_score(pools)) for name in names),
            *(score_text(names[0], mean, largest_score(pools)) for mean in (pool.empty, pool.manual)),
            *map(str, (pool.count, pool.failed, pool.unfinished)),
        ]
        for pool in pools
    ]
    return aligned(rows, left=range(2 + len(names)))


def sweep_csv(path: Path) -> str:
    """One row a pool, with scores as they are stored."""
    outcomes = read_outcomes(path)
    pools, leads = pool_outcomes(outcomes), {lead.setting: lead for lead in leads_over_random(outcomes)}
    keys = list(dict.fromkeys(key for pool in pools for key in pool.setting))
    columns = list(dict.fromkeys(column for names in by_scores(pools) for column in _score_columns(names)))
    if leads:
        columns += LEAD_COLUMNS
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*map(_as_text, keys), "split", *COUNTS, *columns])
    for pool in pools:
        numbers = [*(n for each in pool.scores.values() for n in (each.mean, each.deviation)), pool.empty, pool.manual]
        scores = dict(zip(_score_columns(list(pool.scores)), numbers, strict=True)) if pool.scores else {}
        if lead := leads.get(tuple(pool.setting.items())):
            ends = (lead.interval.low, lead.interval.high) if lead.interval else ()
            scores |= zip(LEAD_COLUMNS, (lead.mean, *ends), strict=False)
        writer.writerow(
            [
                *(_as_text(pool.setting.get(key, "")) for key in keys),
                *(pool.split, pool.count, pool.failed, pool.unfinished),
                *(None if score is None else round(score, 6) for score in map(scores.get, columns)),
            ]
        )
    return text.getvalue()


def _score_columns(names: Sequence[str]) -> list[str]:
    return [*(f"{name}_{part}" for name in names for part in ("mean", "sd")), f"empty_{names[0]}", f"manual_{names[0]}"]


def assignments(overrides: Mapping[str, str]) -> str:
    return visible(" ".join(f"{key}={value}" for key, value in overrides.items()))


def _as_text(cell: str) -> str:
    return spreadsheet_text(visible(cell))
