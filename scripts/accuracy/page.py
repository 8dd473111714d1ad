"""The stored figures as Markdown tables."""

from collections.abc import Mapping
from statistics import fmean, stdev

from figures import Figures
from plan import TABLES, Row

Runs = Mapping[tuple[str, ...], Figures]
COLUMNS = ("Task", "Task LM", "Setting", "Splits", "Queries", "Minutes", "Learned", "Empty", "Manual", "Prompts")


def tables(runs: Runs) -> str:
    parts = []
    for title, rows in TABLES.items():
        if lines := [_line(row, found) for row in rows if (found := _finished(row, runs))]:
            parts.append("\n".join([title, "", _cells(*COLUMNS), "|---" * len(COLUMNS) + "|", *lines]))
    return "\n\n".join(parts)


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
