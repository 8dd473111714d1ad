"""Results as a Markdown table, and paired leads with their 95% intervals."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from case import Method, Results
from scipy import stats

Keys = Sequence[tuple[str, str, int]]


def table(shown: Keys, results: Results, methods: Mapping[str, Method]) -> str:
    """A row is one figure of one method. A cell is its mean over the seeds, and the row's mean is that of its cells."""
    if not shown:
        return "There are no results."
    tasks = list(dict.fromkeys(task for _, task, _ in shown))
    rows: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    commits: dict[str, set[str]] = defaultdict(set)
    for name, task, seed in shown:
        commits[name].add(results[name, task, seed]["commit"])
        for figure, value in results[name, task, seed].items():
            if isinstance(value, int | float):
                rows[name, figure][task].append(value)
    lines = [f"| Method | Figure | {' | '.join(tasks)} | Mean | Runs |", "|---" * (len(tasks) + 4) + "|"]
    for (name, figure), by_task in rows.items():
        cells = [number(fmean(by_task[task])) if task in by_task else "" for task in tasks]
        mean = number(fmean(map(fmean, by_task.values())))
        lines.append(f"| {name} | {figure} | {' | '.join(cells)} | {mean} | {sum(map(len, by_task.values()))} |")
    origins = [f"{name} was recorded at {', '.join(sorted(own))}." for name, own in commits.items()]
    found = [line for name in commits for line in leads(name, methods[name], shown, results)]
    return "\n".join([*lines, "", *found, *origins])


def leads(name: str, method: Method, shown: Keys, results: Results) -> Iterator[str]:
    """A pair is two results for the same task and seed. The interval is Student's."""
    for entry in method.against:
        score, _, other = entry.rpartition(":")
        other_name, _, figure = other.partition(".")
        pairs = ((results[key], results.get((other_name, *key[1:]), {})) for key in shown if key[0] == name)
        gaps = [
            ours[score or method.score] - theirs[figure or method.score]
            for ours, theirs in pairs
            if (score or method.score) in ours and (figure or method.score) in theirs
        ]
        if len(gaps) > 1:
            mean = fmean(gaps)
            margin = stats.t.ppf(0.975, len(gaps) - 1) * stats.sem(gaps)
            lead = f"{mean:+.1f} ({mean - margin:+.1f} to {mean + margin:+.1f})"
            yield f"{name}{'.' * bool(score)}{score} less {other}: {lead}, {len(gaps)} pairs."


def number(value: float) -> str:
    decimals = 2 if abs(value) < 10 else 1 if abs(value) < 100 else 0
    return f"{value:,.{decimals}f}"
