"""The predictor of the kinds of task that generate text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from promptopt.data.examples import Example
from promptopt.predictor import Advance, Answer, Evaluation, Predictor, ignore
from promptopt.prompts.prompt import Pair, paired
from promptopt.runs.records import Metrics, Output
from promptopt.tasks.generation.question import Generation


@dataclass(frozen=True, eq=False)
class TextGenerator(Predictor):
    """It fills in the prompt, and lets the task LM write."""

    generation: Generation
    batch_rows = 32

    def predict(self, rows: Sequence[Example]) -> list[Answer]:
        pairs = paired(self.prompt, rows)
        outputs = self.outputs(pairs, ignore)
        return [Answer(text, prompt=prompt.text) for (prompt, _), text in zip(pairs, outputs, strict=True)]

    def evaluate(self, rows: Sequence[Example], split: str, advance: Advance = ignore) -> Evaluation:
        pairs, judge = paired(self.prompt, rows), self.generation.judge
        outputs = self.outputs(pairs, advance)
        scores = judge.measure(pairs, outputs)
        records = [
            Output(
                split=split,
                fields=dict(row.fields),
                reference=row.reference or None,
                prompt=prompt.text,
                prediction=output,
                # Perplexity belongs to all the outputs together.
                scores={name: float(each[index]) for name, each in scores.items() if name != "perplexity"},
            )
            for index, ((prompt, row), output) in enumerate(zip(pairs, outputs, strict=True))
        ]
        metrics = Metrics.of({name: float(each.mean()) for name, each in scores.items()}, len(rows))
        common = self.prompt.text if pairs[0][0] == self.prompt else None
        return Evaluation(common, split, metrics, records, scores[metrics.headline], judge.about())

    def exported(self) -> dict[str, Any]:
        return {"generation": self.generation.spec.model_copy(update={"style": self.generation.judge.exported()})}

    def outputs(self, pairs: Sequence[Pair], advance: Advance) -> list[str]:
        outputs: list[str] = []
        for start in range(0, len(pairs), self.batch_rows):
            outputs += self.generation.outputs(pairs[start : start + self.batch_rows])
            advance(len(outputs) - start)
        return outputs
