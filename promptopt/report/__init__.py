"""What people are shown of a run, of several runs or of a sweep: the summary in the terminal, and the HTML pages."""

import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from jinja2 import Environment, PackageLoader, StrictUndefined

from promptopt.errors import UserError
from promptopt.report import sweeps, tables
from promptopt.report.charts import curves, score_axis
from promptopt.report.predictions import Changes, task_section
from promptopt.report.tables import ScoreRow
from promptopt.runs import formatting
from promptopt.runs.folder import RunFolder, RunInterrupted
from promptopt.runs.records import Interval, Manifest, Result
from promptopt.runs.storage import write_atomically
from promptopt.runs.sweep import is_sweep, job_name

Part = TypeVar("Part")

SHOWN_FINALISTS = 4
# These baselines are another prompt that is scored in the same way. The prompt is judged against the best of them.
OTHER_PROMPTS = ("init", "manual", "empty_tuned", "empty")


def show_run(folder: RunFolder) -> None:
    result = folder.result()
    print(f"{tables.run_summary(result)}\nSaved in {folder.path}")
    if result.stop_reason != "interrupted" and folder.export().predicts:
        print(f"Next: promptopt predict {shlex.quote(str(folder.path))} FILE")


@contextmanager
def showing_best_so_far() -> Iterator[None]:
    try:
        yield
    except RunInterrupted as interrupt:
        show_run(interrupt.folder)
        raise


def write_report(path: Path, output: Path | None = None, others: Sequence[Path] = ()) -> Path:
    """With `others`, the page compares the runs. A sweep's table and curves go beside its page, under the same stem."""
    output = output or path / ("comparison.html" if others else "report.html")
    if output.suffix.lower() not in (".html", ".htm") or output.is_dir():
        raise UserError(f"Cannot write the report to {output}. Name a file that ends in .html.")
    if others:
        files = {output: _render("runs.html", _runs_page([RunFolder(each) for each in (path, *others)]))}
    elif is_sweep(path):
        files = _sweep_files(path, output)
    else:
        files = {output: _render("run.html", _run_page(RunFolder(path)))}
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot make the folder {output.parent}: {error.strerror}.") from error
    for file, content in files.items():
        write_atomically(file, content)
    return output


def _sweep_files(path: Path, output: Path) -> dict[Path, str]:
    groups = sweeps.read_groups(path)
    learning = sweeps.learning_curves(path, groups)
    page = sweeps.sweep_page(path, groups, learning)
    beside = [(".csv", sweeps.sweep_csv(groups), ",".join(["split", *sweeps.COUNTS]))]
    if learning:
        beside.append(("-curves.csv", sweeps.curves_csv(learning), ",".join(sweeps.CURVE_COLUMNS)))
        beside.append(("-curves.svg", _render("curves.svg", page).lstrip(), 'class="promptopt-curves"'))
    files = {output: _render("sweep.html", page)}
    for ending, content, mark in beside:
        file = output.with_name(output.stem + ending)
        # The user named only the page, so a file whose first line lacks our mark may be their own.
        if file.is_file():
            with file.open("rb") as opened:
                if mark.encode() not in opened.readline(65_536):
                    raise UserError(f"The report would replace {file}. Move it, or rename the report.")
        files[file] = content
    return files


def _run_page(folder: RunFolder) -> dict[str, object]:
    manifest = folder.manifest()
    result = folder.result() if folder.result_file.is_file() else None
    warnings = [*manifest.warnings, *(result.warnings if result else [])]

    def optional(read: Callable[[], Part]) -> Part | None:
        """A damaged file costs only its own part of the page."""
        try:
            return read()
        except (UserError, OSError) as error:
            warnings.append(str(error))
            return None

    export = optional(folder.export) if folder.export_file.is_file() else None
    steps = optional(folder.steps) or []
    warnings += (optional(lambda: folder.lost_steps(result.steps)) or []) if result else []
    words = (export.words if export else None) or {label: [] for label in manifest.labels}
    template = export.source_template if export else manifest.settings.task.template
    queries = [step.queries for step in steps]
    rewards = {"mean": [step.reward for step in steps], "best": [step.best_reward for step in steps]}
    page = {
        "name": folder.path.resolve().name,
        "manifest": manifest,
        "result": result,
        "last_step": steps[-1] if steps else None,
        "prompt": result.prompt if result else steps[-1].best_prompt if steps else None,
        # The pieces are text and slots by turns.
        "pieces": re.split(r"(\{[^{}]+\})", template) if template else [],
        "words": words,
        "calibrated": bool(export and export.offsets),
        "takes_min_confidence": bool(export and export.head and export.head.labelled_rows),
        "reward": curves(queries, rewards) if steps else None,
        "entropy": curves(queries, {"entropy": [step.entropy for step in steps]}) if steps else None,
        "settings": _flat_settings(manifest),
        "warnings": warnings,
    }
    # A run that was extended and then interrupted still holds the predictions of its earlier prompt.
    if result and result.reported_split:
        page |= _scores(result, manifest, "RUN" if folder.path.is_absolute() else shlex.quote(str(folder.path)))
        page["section"] = optional(lambda: task_section(folder, manifest.settings.task.kind, words))
        if result.init_prompt is not None:
            files = (folder.starting_predictions_file, folder.predictions_file)
            page["changes"] = optional(lambda: Changes.between(*map(folder.answers, files)))
    return page


def _scores(result: Result, manifest: Manifest, run: str) -> dict[str, object]:
    """A page may be passed on, so `run` is no absolute path."""
    rows = tables.result_rows(result)
    finalists = [
        ScoreRow("finalist", "dev", each.dev, tables.interval_of(each.dev, None), key="finalist", prompt=each.prompt)
        for each in result.candidates[1:]
        if each.dev
    ]
    rows += finalists[:SHOWN_FINALISTS]
    rows.sort(key=lambda row: (row.split == "dev", row.key != "learned", row.key != "finalist"))
    reported = {row.key: row for row in rows if row.split == result.reported_split}
    # In generation, only the reported split has baselines.
    if "accuracy" not in rows[0].metrics.scores:
        rows = [row for row in rows if row.split == result.reported_split]
    ends = [end for row in rows for end in ((row.interval.low, row.interval.high) if row.interval else (row.score,))]
    # The learned text is measured alone where there is a head.
    own = reported.get("plain", reported["learned"])
    rivals = [reported[key] for key in (["plain_empty"] if "plain" in reported else OTHER_PROMPTS) if key in reported]
    rival = max(rivals, key=lambda row: row.score, default=None)
    gain = result.prompt_gain if "plain" in reported else rival.lead if rival else None
    return {
        "rows": rows,
        "axis": score_axis(own.metrics.headline, ends),
        "reported": reported,
        "own": own,
        "rival": rival,
        "gain": gain,
        "advice": _advice(result, manifest, gain, run),
    }


def _advice(result: Result, manifest: Manifest, gain: Interval | None, run: str) -> list[tuple[str, str]]:
    """Each piece of advice comes with its command."""
    if tables.has_head(result):
        return [
            ("Label the rows that help most, and refit.", f"promptopt suggest {run} FILE"),
            ("Or put it to work.", f"promptopt serve {run}"),
        ]
    advice = [("Take the prompt, with all that it needs.", f"promptopt export {run} --format json")]
    if gain and gain.low > 0:
        return [*advice, ("See whether it carries over to another model.", f"promptopt eval {run} task_lm.name=MODEL")]
    if manifest.labels and not (manifest.settings.data.unlabelled or manifest.settings.prompt.is_instruction):
        return [("A search learns more with unlabelled texts.", "promptopt train ... data.unlabelled=FILE"), *advice]
    if result.stop_reason == "queries":
        return [("Search for longer.", f"promptopt resume {run} budget.queries={2 * result.queries}"), *advice]
    return advice


def _runs_page(folders: Sequence[RunFolder]) -> dict[str, object]:
    names = [str(folder.path) for folder in folders]
    results = [folder.result() for folder in folders]
    for name, result in zip(names, results, strict=True):
        if result.reported_split is None:
            raise UserError(f"{name} has no scores to compare. Resume it if it stopped, or train with data.test.")
    rows = [tables.outcome_rows(result)[0] for result in results]
    if len(headlines := sorted({row.metrics.headline for row in rows})) > 1:
        raise UserError(f"These runs have different kinds of score ({', '.join(headlines)}). Report each alone.")
    first, *answers = (folder.answers(folder.predictions_file) for folder in folders)
    settings = [_flat_settings(folder.manifest()) for folder in folders]
    values = {key: [each.get(key, "null") for each in settings] for own in settings for key in own}
    return {
        "name": " and ".join(names),
        "names": names,
        "results": results,
        "rows": rows,
        "scores": list(dict.fromkeys(name for row in rows for name in row.metrics.scores)),
        "pairings": [Changes.between(first, each) for each in answers],
        "differences": {key: each for key, each in values.items() if len(set(each)) > 1},
    }


def _flat_settings(manifest: Manifest) -> dict[str, str]:
    flat: dict[str, object] = {}
    for name, section in manifest.settings.model_dump(exclude_none=True).items():
        flat |= {f"{name}.{key}": x for key, x in section.items()} if isinstance(section, dict) else {name: section}
    return {key: str(value).lower() if isinstance(value, bool) else str(value) for key, value in flat.items()}


def _render(template: str, variables: Mapping[str, object]) -> str:
    environment = Environment(
        loader=PackageLoader(__name__),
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
        quoted=formatting.quoted,
        visible=formatting.visible,
        lines=lambda text: "\n".join(map(formatting.visible, text.split("\n"))),
        job_name=job_name,
        points=tables.points,
        judge_lines=tables.judge_lines,
        has_head=tables.has_head,
        why_stopped=tables.why_stopped,
    )
    return environment.get_template(template).render(variables, SHARES=formatting.SHARES, Interval=Interval)
