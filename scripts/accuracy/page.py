"""docs/accuracy.md and its plot, from the stored figures."""

from collections.abc import Mapping
from pathlib import Path
from statistics import fmean, stdev

from figures import Figures
from plan import CURVES, RUNS, TABLES, Row

DOCS = Path(__file__).parents[2] / "docs"
Runs = Mapping[tuple[str, ...], Figures]

INTRODUCTION = """# Accuracy on the paper's data

This page shows how accurate the learned prompts are on the public data sets that the RLPrompt paper used. Each run has
16 training and 16 dev examples for each class. It uses the paper's label words and templates, without calibration,
unless its row says otherwise. [Method](method.md) defines these terms.

`python scripts/accuracy/run.py DATA_ROOT` makes any runs that are missing, and writes this page. `DATA_ROOT` is a
folder with the paper's data in [its layout](data.md). Of the {planned} planned runs, {done} have been made.

| Column | Meaning |
|---|---|
| Splits | The number of runs. Each has another of the paper's samples of training and dev examples, and one seed |
| Queries | The mean number of (prompt, example) pairs that a run scored |
| Minutes | The mean time before the final evaluation, with the score cache off |
| Learned | The learned prompts' mean test accuracy in per cent, ± the sample standard deviation over the splits |
| Empty, Manual | The test accuracy with no prompt, and with the task's hand-written prompt |
| Prompts | The prompt that each run learned |

The minutes are only a rough guide. Each run was made on
{hardware}.
"""
# What stands above a table, by the table's title.
NOTES = {
    "The defaults": "These runs use the default search, with the budget that the Queries column shows.",
    "Controls: no learning, and the paper's recipe at the same budget": (
        "`learner=random` has the same vocabulary and selection as the default, but never updates the policy, so it\n"
        "shows how much the learning adds. `experiment=paper` is [the paper's recipe](method.md#the-papers-recipe),\n"
        "stopped at our budget, which is a small part of the one that it was designed for."
    ),
    "Each learner": "These runs compare [the learners](method.md#the-learners) on one split. The default is `sql`.",
    "Four times the budget": "For each task and model, a row has four times the budget of the row above it.",
    "Beyond the paper": (
        "Here the run also chooses [its verbalizer](method.md#the-verbalizer) and [its layout](method.md#the-layout),\n"
        "so each prompt is shown in its template."
    ),
}
COLUMNS = ("Task", "Task LM", "Setting", "Splits", "Queries", "Minutes", "Learned", "Empty", "Manual", "Prompts")


def write(runs: Runs) -> None:
    hardware = " or ".join(sorted({each.hardware for each in runs.values()}))
    parts = [INTRODUCTION.format(hardware=hardware, done=len(RUNS.keys() & runs.keys()), planned=len(RUNS))]
    for title, rows in TABLES.items():
        if lines := [_line(row, found) for row in rows if (found := _finished(row, runs))]:
            heading = f"## {title}\n" + (f"\n{NOTES[title]}\n" if title in NOTES else "")
            parts.append("\n".join([heading, _cells(*COLUMNS), "|---" * len(COLUMNS) + "|", *lines, ""]))
    if _plot(runs):
        parts.append("## Accuracy against queries\n\n![Test accuracy against queries](accuracy.svg)\n")
    (DOCS / "accuracy.md").write_text("\n".join(parts), encoding="utf-8")


def _finished(row: Row, runs: Runs) -> list[Figures]:
    return [runs[key] for split in row.splits if (key := tuple(row.overrides(split))) in runs]


def _line(row: Row, found: list[Figures]) -> str:
    scores = [100 * each.test for each in found]
    return _cells(
        f"{row.task} ({row.test_rows:,} test rows)" if row.test_rows else row.task,
        row.model,
        f"`{row.variant}`" if row.variant else "default",
        str(len(found)),
        f"{fmean(each.queries for each in found):,.0f}",
        f"{fmean(each.seconds for each in found) / 60:.1f}",
        f"**{fmean(scores):.1f}**" + (f" ± {stdev(scores):.1f}" if len(scores) > 1 else ""),
        f"{100 * found[0].empty:.1f}",
        f"{100 * found[0].manual:.1f}",
        ", ".join(f"`` {each.prompt} ``" if "`" in each.prompt else f"`{each.prompt}`" for each in found),
    )


def _cells(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _plot(runs: Runs) -> bool:
    curves = {name: [found for row in rows if (found := _finished(row, runs))] for name, rows in CURVES.items()}
    if max(map(len, curves.values())) < 2:
        return False
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, points in curves.items():
        means = [(fmean(e.queries for e in point), fmean(100 * e.test for e in point)) for point in points]
        (line,) = axes.plot([x for x, _ in means], [y for _, y in means], marker="o", label=f"learner={name}")
        singles = [each for point in points for each in point]
        axes.plot([e.queries for e in singles], [100 * e.test for e in singles], ".", color=line.get_color(), alpha=0.5)
    axes.set(xscale="log", xlabel="Queries", ylabel="Test accuracy (%)", title="TREC, distilroberta: means and splits")
    budgets = sorted({row.queries for rows in CURVES.values() for row in rows})
    axes.set_xticks(budgets, [f"{queries:,}" for queries in budgets])
    axes.minorticks_off()
    axes.legend()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "promptopt"}):
        figure.savefig(DOCS / "accuracy.svg", metadata={"Date": None})
    return True
