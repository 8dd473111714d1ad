"""The `gepa` package with promptopt's task LM, template, reading, rows, writing model and number of queries."""

from typing import Any

import gepa
from promptopt.search.problem import Problem
from promptopt.search.reading import Reading
from promptopt.workflows.planning import plan_new_run
from promptopt.workflows.training import open_context

from promptopt.config.compose import compose
from promptopt.config.overrides import from_mapping
from promptopt.models.model import Decoding, Request, Segment
from promptopt.models.opening import open_lm
from promptopt.models.store import Store
from promptopt.settings import TaskLMSettings
from promptopt.workflows.splits import read_splits

REFLECTION = Decoding(top_k=32, stop="", max_new_tokens=96, first_sentence=False)


class Adapter:
    """GEPA's two methods. Its own default then writes the new instructions."""

    propose_new_texts = None

    def __init__(self, problem: Problem, reading: Reading) -> None:
        self.problem, self.reading, self.queries = problem, reading, 0

    def evaluate(self, batch: list[Any], candidate: dict[str, str], capture_traces: bool = False) -> Any:
        self.queries += len(batch)
        found = self.reading.predictor(self.problem.prompt(candidate["prompt"])).evaluate(batch, "dev")
        outputs = [dict(record)["prediction"] for record in found.records]
        return gepa.EvaluationBatch(outputs, found.row_scores.tolist(), list(zip(batch, outputs, strict=True)))

    def make_reflective_dataset(self, candidate: Any, eval_batch: Any, components_to_update: Any) -> Any:
        rows = [
            {"Inputs": row.fields["text"], "Generated Outputs": said, "Feedback": f"The answer is: {wanted}"}
            for row, said in eval_batch.trajectories
            for wanted in [self.problem.answer(row)]
        ]
        return {"prompt": rows}


def optimize(given: dict[str, Any]) -> tuple[str, dict[str, float], int]:
    """The best instruction, its test scores and the queries that it took."""
    settings = compose(from_mapping(given))
    plan = plan_new_run(settings, read_splits(settings).splits)
    limits = {"max_length": 2048, "precision": "fp32", "batch_tokens": None, "prefix_cache_mb": 0}
    writer = open_lm(TaskLMSettings(name=settings.policy_lm.name, revision=None, **limits), "cpu", Store(None))
    seeds = iter(range(10**6))

    def reflect(brief: str) -> str:
        request = Request((Segment("prompt", brief), Segment("answer")), 1, next(seeds))
        return writer.generate([request], REFLECTION)[0][0]

    with open_context(plan) as context, plan.task.load(context) as course:
        problem, reading = course.search(None)
        adapter = Adapter(problem, reading)
        best = gepa.optimize(
            {"prompt": settings.prompt.init},
            list(plan.splits.train),
            list(plan.splits.dev),
            adapter=adapter,
            reflection_lm=reflect,
            max_metric_calls=context.budget.nominal,
        ).best_candidate["prompt"]
        found = reading.report.evaluate(reading.predictor(problem.prompt(best)), "test")
        return best, found.metrics.scores, adapter.queries
