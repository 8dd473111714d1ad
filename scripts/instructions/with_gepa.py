"""The `gepa` package with promptopt's task LM, template, reading, rows, writing model and number of queries."""

from contextlib import closing
from typing import Any

import gepa

from promptopt.config.compose import compose
from promptopt.config.overrides import from_mapping
from promptopt.models.model import Decoding, Request, Segment
from promptopt.models.opening import open_lm
from promptopt.models.store import Store
from promptopt.settings import TaskLMSettings
from promptopt.tasks.task import Task
from promptopt.workflows.splits import read_splits
from promptopt.workflows.starting import new_task

REFLECTION = Decoding(top_k=32, stop="", max_new_tokens=96, first_sentence=False)


class Adapter:
    """GEPA's two methods. Its own default then writes the new instructions."""

    propose_new_texts = None

    def __init__(self, task: Task) -> None:
        self.task = task
        self.queries = 0

    def evaluate(self, batch: list[Any], candidate: dict[str, str], capture_traces: bool = False) -> Any:
        self.queries += len(batch)
        found = self.task.predictor(self.task.prompt(candidate["prompt"])).evaluate(batch, "dev")
        outputs = [dict(record)["prediction"] for record in found.records]
        return gepa.EvaluationBatch(outputs, found.row_scores.tolist(), list(zip(batch, outputs, strict=True)))

    def make_reflective_dataset(self, candidate: Any, eval_batch: Any, components_to_update: Any) -> Any:
        rows = [
            {"Inputs": row.fields["text"], "Generated Outputs": said, "Feedback": f"The answer is: {wanted}"}
            for row, said in eval_batch.trajectories
            for wanted in [self.task.answer(row)]
        ]
        return {"prompt": rows}


def optimize(given: dict[str, Any]) -> tuple[str, dict[str, float], int]:
    """The best instruction, its test scores and the queries that it took."""
    settings = compose(from_mapping(given))
    task = new_task(settings, read_splits(settings).splits)
    limits = {"max_length": 2048, "precision": "fp32", "batch_tokens": None, "prefix_cache_mb": 0}
    writer = open_lm(TaskLMSettings(name=settings.policy_lm.name, revision=None, **limits), "cpu", Store(None))
    seeds = iter(range(10**6))

    def reflect(brief: str) -> str:
        request = Request((Segment("prompt", brief), Segment("answer")), 1, next(seeds))
        return writer.generate([request], REFLECTION)[0][0]

    with closing(task):
        task.set_up(None)
        adapter = Adapter(task)
        best = gepa.optimize(
            {"prompt": settings.prompt.init},
            list(task.splits.train),
            list(task.splits.dev),
            adapter=adapter,
            reflection_lm=reflect,
            max_metric_calls=task.budget.nominal,
        ).best_candidate["prompt"]
        found = task.evaluate(task.predictor(task.prompt(best)), "test")
        return best, found.metrics.scores, adapter.queries
