"""docs/accuracy.md and its plot, from the stored figures."""

from collections.abc import Mapping
from pathlib import Path
from statistics import fmean, stdev

from figures import Figures
from plan import CURVES, RUNS, TABLES, Row

DOCS = Path(__file__).parents[2] / "docs"
Runs = Mapping[tuple[str, ...], Figures]

INTRODUCTION = """# Accuracy on the paper's data

Test accuracy in per cent, with 16 training and 16 dev examples a class, the paper's label words and templates, and no
calibration unless a row says so. Spreads are sample deviations over the data splits, with one seed each. Minutes are
a rough guide: before the closing evaluation, with the score cache off, on {hardware}.

`python scripts/accuracy/run.py DATA_ROOT` makes the missing runs and writes this page. {done} of its {planned} runs
have been made.
"""
COLUMNS = ("Task", "Task LM", "Setting", "Splits", "Queries", "Minutes", "Learned", "Empty", "Manual", "Prompts")


def write(runs: Runs) -> None:
    hardware = " or ".join(sorted({each.hardware for each in runs.values()}))
    parts = [INTRODUCTION.format(hardware=hardware, done=len(RUNS.keys() & runs.keys()), planned=len(RUNS))]
    for title, rows in TABLES.items():
        if lines := [_line(row, found) for row in rows if (found := _finished(row, runs))]:
            parts.append("\n".join([f"## {title}\n", _cells(*COLUMNS), "|---" * len(COLUMNS) + "|", *lines, ""]))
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
