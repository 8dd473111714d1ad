"""Filling in a page's template, and putting the files in place."""

from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from promptopt.errors import UserError
from promptopt.runs import formatting, learning, sweep
from promptopt.runs.folder import RunFolder
from promptopt.runs.report.run_page import SectionReader, run_page
from promptopt.runs.report.runs_page import runs_page
from promptopt.runs.report.sweep_page import sweep_page
from promptopt.runs.storage import write_atomically


def write_report(paths: Sequence[Path], output: Path | None, section: SectionReader) -> Path:
    """Write the page and return its path. A sweep's table and curves go beside it, under the same stem."""
    path, *others = paths
    output = output or path / ("comparison.html" if others else "report.html")
    if output.suffix.lower() not in (".html", ".htm") or output.is_dir():
        raise UserError(f"Cannot write the report to {output}. Name a file that ends in .html.")
    if others:
        files = {output: _render("runs.html", runs_page(list(map(RunFolder, paths))))}
    elif sweep.is_sweep(path):
        files = _sweep_files(path, output)
    else:
        files = {output: _render("run.html", run_page(RunFolder(path), section))}
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot make the folder {output.parent}: {error.strerror}.") from error
    for file, content in files.items():
        write_atomically(file, content)
    return output


def _sweep_files(path: Path, output: Path) -> dict[Path, str]:
    page = sweep_page(path)
    beside = {output.with_suffix(".csv"): (sweep.sweep_csv(path), ",".join(["split", *sweep.COUNTS]))}
    if page.curves:
        table, picture = (output.with_name(f"{output.stem}-curves.{kind}") for kind in ("csv", "svg"))
        beside[table] = learning.curves_csv(page.curves), ",".join(learning.CSV_COLUMNS)
        beside[picture] = _render("curves.svg", page).lstrip(), 'class="promptopt-curves"'
    for file, (_, mark) in beside.items():
        _check_replaceable(file, mark)
    return {output: _render("sweep.html", page)} | {file: content for file, (content, _) in beside.items()}


def _check_replaceable(file: Path, mark: str) -> None:
    """The user named only the page, so a file whose first line lacks our `mark` may be their own."""
    if not file.is_file():
        return
    with file.open("rb") as opened:
        if mark.encode() not in opened.readline(65_536):
            raise UserError(f"The report would replace {file}. Move it, or rename the report.")


def _render(template: str, page: object) -> str:
    environment = Environment(
        loader=PackageLoader("promptopt.runs.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        counted=formatting.counted,
        duration=formatting.duration,
        percent=formatting.percent,
        score_name=formatting.score_name,
        score_text=lambda value, name, like=None: formatting.score_text(name, value, like),
        assignments=sweep.assignments,
        lead_text=sweep.lead_text,
        quoted=formatting.quoted,
        visible=formatting.visible,
        lines=lambda text: "\n".join(map(formatting.visible, text.split("\n"))),
        job_name=sweep.job_name,
        mean_and_deviation=sweep.mean_and_deviation,
        setting_name=sweep.setting_name,
    )
    environment.globals["template_in"] = lambda file: environment.from_string(file.read_text(encoding="utf-8"))
    return environment.get_template(template).render(page=page)
