"""`promptopt report`: the page of a run or a sweep, with the section that the run's kind of task adds."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from promptopt.runs.folder import RunFolder
from promptopt.runs.report import writing
from promptopt.runs.report.run_page import Section
from promptopt.tasks import task_of


def write_report(path: Path, output: Path | None = None, others: Sequence[Path] = ()) -> Path:
    """With `others`, the page compares the runs."""
    return writing.write_report([path, *others], output, _section)


def _section(folder: RunFolder, words: Mapping[str, Sequence[str]]) -> Section | None:
    return task_of(folder.manifest().settings.task.kind).report_section(folder, words)
