"""One self-contained HTML page about a run or a sweep."""

from promptopt.runs.report.writing import write_report

__all__ = ["write_report"]
