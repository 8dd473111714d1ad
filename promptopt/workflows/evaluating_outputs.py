"""`promptopt eval` for generation: prompts, or ready-made outputs, on a whole test split."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path

from promptopt.data.examples import Splits
from promptopt.data.lines import matching_lines
from promptopt.data.records import Reading
from promptopt.runs.storage import writing
from promptopt.search.progress import RowProgress
from promptopt.settings import Settings
from promptopt.tasks.generation.evaluation import Measured, measure, produce
from promptopt.tasks.generation.plan import plan_generation
from promptopt.workflows.eval_data import Evaluation, scored_rows
from promptopt.workflows.predictors import Generator

log = logging.getLogger(__name__)

OUTPUTS_FORMAT = 1


def evaluate_writing(
    settings: Settings, splits: Splits, prompts: Sequence[str | Generator], revisions: Mapping[str, str], save: Path
) -> Iterator[Evaluation]:
    """A `Generator` stands for the prompts that it writes."""
    split, examples = scored_rows(splits)
    plan = plan_generation(settings, splits, revisions)
    for prompt in prompts:
        plan.check_room(prompt if isinstance(prompt, str) else prompt.prompt, examples[0])
    with plan.load() as task:
        for prompt in prompts:
            fixed = prompt if isinstance(prompt, str) else None
            each = [prompt] * len(examples) if isinstance(prompt, str) else prompt.prompts([e.fields for e in examples])
            pairs = list(zip(each, examples, strict=True))
            with closing(RowProgress("Evaluating", True, len(pairs))) as progress:
                measured = measure(task.judge, pairs, produce(task, pairs, progress.advance))
            _append(save, measured, split)
            yield Evaluation(fixed, split, measured.metrics, task.judge.about())
    log.info("The outputs are in %s", save)


def evaluate_file(
    settings: Settings, splits: Splits, file: Path, revisions: Mapping[str, str], save: Path | None
) -> Iterator[Evaluation]:
    split, examples = scored_rows(splits)
    reading = Reading(encoding=settings.data.encoding)
    outputs = matching_lines(file, len(examples), f"{split} rows", reading)
    for warning in reading.remarks.warnings:
        log.warning(warning)
    with plan_generation(settings, splits, revisions, writes=False).load() as task:
        measured = measure(task.judge, [("", example) for example in examples], outputs)
        if save:
            _append(save, measured, split)
        yield Evaluation(None, split, measured.metrics, task.judge.about())


def _append(path: Path, measured: Measured, split: str) -> None:
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="utf-8") as file:
            for record in measured.records(split):
                print(json.dumps({"format": OUTPUTS_FORMAT, **record.model_dump()}, ensure_ascii=False), file=file)
