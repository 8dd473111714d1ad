"""What people are shown of a run, of several runs or of a sweep: the summary in the terminal, and the HTML pages."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from jinja2 import Environment, PackageLoader, StrictUndefined

from promptopt.data.examples import counted
from promptopt.errors import UserError
from promptopt.report import charts, sweeps, tables
from promptopt.report.predictions import Changes, task_section
from promptopt.runs import formatting
from promptopt.runs.export import Export
from promptopt.runs.folder import RunFolder, RunInterrupted, is_sweep, read_jobs, read_sweep
from promptopt.runs.intervals import shown_interval
from promptopt.runs.records import Manifest, Result
from promptopt.runs.storage import write_atomically

Part = TypeVar("Part")

SHOWN_FINALISTS = 4


def show_run(folder: RunFolder) -> None:
    result = folder.result()
    export = folder.export()
    print(f"{tables.run_summary(result, export)}\nSaved in {folder.path}")
    if result.stop_reason != "interrupted":
        command, _ = _next_commands(result, export, folder.manifest(), shlex.quote(str(folder.path)))[0]
        print(f"Next: promptopt {command}")


@contextmanager
def showing_best_so_far() -> Iterator[None]:
    try:
        yield
    except RunInterrupted as interrupt:
        show_run(interrupt.folder)
        raise


def _next_commands(result: Result, export: Export, manifest: Manifest, run: str) -> list[tuple[str, str]]:
    """Return the commands that a user is likely to want, each with its purpose. The first puts the result to use."""
    predict = (f"predict {run} FILE", "Label your rows." if export.labels else "Run it on your rows.")
    if export.conversation:
        request = (f"export {run} --format request", "Print the request that gets this score.")
        return [request, (f"export {run} --format messages", "Print plain messages, for any server."), predict]
    if export.head:
        suggest = (f"suggest {run} FILE", "Find the rows that are most worth labelling.")
        return [predict, suggest, (f"serve {run}", "Answer requests over HTTP.")]
    commands = [predict] if export.predicts else []
    commands.append((f"export {run} --format json", "Take the prompt, with all that it needs."))
    if result.gains and all(gain.low > 0 for gain in result.gains.values()):
        commands.append((f"eval {run} task_lm.name=MODEL", "See whether it carries over to another model."))
    elif export.labels and not (manifest.settings.data.unlabelled or manifest.settings.prompt.is_instruction):
        commands.append(("train ... data.unlabelled=FILE", "A search learns more with unlabelled texts."))
    elif result.stop_reason == "queries":
        commands.append((f"resume {run} budget.queries={2 * result.queries}", "Search for longer."))
    return commands


def write_report(path: Path, output: Path | None = None, others: Sequence[Path] = ()) -> Path:
    """With `others`, the page compares the runs. A sweep's table and curves go beside its page, under the same stem."""
    output = output or path / ("comparison.html" if others else "report.html")
    if output.suffix.lower() not in (".html", ".htm") or output.is_dir():
        raise UserError(f"Cannot write the report to {output}. Name a file that ends in .html.")
    if others:
        files = {output: _comparison([RunFolder(each) for each in (path, *others)])}
    else:
        files = _sweep_files(path, output) if is_sweep(path) else {output: _run_page(RunFolder(path))}
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot make the folder {output.parent}: {error.strerror}.") from error
    for file, content in files.items():
        write_atomically(file, content)
    return output


def _sweep_files(path: Path, output: Path) -> dict[Path, str]:
    jobs = read_jobs(path)
    groups = sweeps.grouped(jobs)
    learning = [(group, curve) for group in groups if (curve := sweeps.learning_curve(path, group))]
    drawn = sweeps.learning_charts(learning)
    beside = [(".csv", sweeps.sweep_csv([(group, group.figures) for group in groups]), b"split,runs,failed")]
    if learning:
        points = [(group, point) for group, curve in learning for point in curve]
        beside.append(("-curves.csv", sweeps.sweep_csv(points), b"queries,runs,reward_mean"))
        beside.append(("-curves.svg", _render("curves.svg", learning=drawn).lstrip(), b'class="promptopt-curves"'))
    page = {"name": path.resolve().name, "overrides": read_sweep(path).overrides, "jobs": jobs, "groups": groups}
    files = {output: _render("sweep.html", **page, learning=drawn)}
    for ending, content, mark in beside:
        file = output.with_name(output.stem + ending)
        # The user named only the page, so a file whose first line lacks our mark may be their own.
        if file.is_file() and mark not in file.read_bytes().partition(b"\n")[0]:
            raise UserError(f"The report would replace {file}. Move it, or rename the report.")
        files[file] = content
    return files


def _run_page(folder: RunFolder) -> str:
    manifest = folder.manifest()
    result = folder.result() if folder.result_file.is_file() else None
    warnings = [*manifest.warnings, *(result.warnings if result else [])]

    def optional(read: Callable[..., Part], *arguments: object) -> Part | None:
        """A damaged file costs only its own part of the page."""
        try:
            return read(*arguments)
        except (UserError, OSError) as error:
            warnings.append(str(error))
            return None

    export = optional(folder.export) if folder.export_file.is_file() else None
    words = (export.words if export else None) or {label: [] for label in manifest.labels}
    page = {"name": folder.path.resolve().name, "manifest": manifest, "result": result, "export": export}
    warnings += optional(folder.lost_steps, result.steps if result else 0) or []
    # A run that was extended and then interrupted still holds the predictions of its earlier prompt.
    if result and result.reported_split:
        files = (folder.predictions_file, folder.training_predictions_file, folder.starting_predictions_file)
        rows, training, starting = (optional(folder.predictions, file) or [] for file in files)
        page["section"] = task_section(manifest.settings.task.kind, rows, training, words)
        page["changes"] = Changes.between(starting, rows)
        page["splits"] = {split: tables.score_rows(result, export, split) for split in ("test", "dev")}
        page["finalists"] = [
            tables.ScoreRow("runner-up", "dev", each.dev, shown_interval(each.dev, None), prompt=each.prompt)
            for each in result.candidates[1 : 1 + SHOWN_FINALISTS]
            if each.dev
        ]
    if result and export:
        # A page may be passed on, so it shows no absolute path.
        run = "RUN" if folder.path.is_absolute() else shlex.quote(str(folder.path))
        page["commands"] = _next_commands(result, export, manifest, run)
    steps = optional(folder.steps) or []
    return _render("run.html", **page, steps=steps, words=words, settings=_flat_settings(manifest), warnings=warnings)


def _comparison(folders: Sequence[RunFolder]) -> str:
    names = [str(folder.path) for folder in folders]
    results = [folder.result() for folder in folders]
    if unscored := [name for name, result in zip(names, results, strict=True) if result.reported_split is None]:
        raise UserError(f"{unscored[0]} has no scores to compare. Resume it if it stopped, or train with data.test.")
    rows = [tables.score_rows(result, None)["learned"] for result in results]
    if len(headlines := sorted({row.metrics.headline for row in rows})) > 1:
        raise UserError(f"These runs have different kinds of score ({', '.join(headlines)}). Report each alone.")
    first, *answers = (folder.predictions() for folder in folders)
    settings = [_flat_settings(folder.manifest()) for folder in folders]
    values = {key: [each.get(key, "null") for each in settings] for own in settings for key in own}
    pairings = [Changes.between(first, each) for each in answers]
    return _render("runs.html", names=names, results=results, rows=rows, pairings=pairings, settings=values)


def _flat_settings(manifest: Manifest) -> dict[str, str]:
    flat: dict[str, object] = {}
    for name, section in manifest.settings.model_dump(exclude_none=True).items():
        flat |= {f"{name}.{key}": x for key, x in section.items()} if isinstance(section, dict) else {name: section}
    return {key: str(value).lower() if isinstance(value, bool) else str(value) for key, value in flat.items()}


def _render(template: str, **variables: object) -> str:
    environment = Environment(
        loader=PackageLoader(__name__), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    for name in ("duration", "percent", "score_name", "quoted", "visible"):
        environment.filters[name] = getattr(formatting, name)
    environment.filters["counted"] = counted
    environment.filters["score_text"] = lambda value, name, like=None: formatting.score_text(name, value, like)
    environment.filters["lines"] = lambda text: "\n".join(map(formatting.visible, text.split("\n")))
    environment.globals.update(tables=tables, curves=charts.curves, score_axis=charts.score_axis)
    return environment.get_template(template).render(variables, SHARES=formatting.SHARES)
