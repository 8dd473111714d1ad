"""Measuring finished prompts, in full precision. Nothing here counts as a query or changes the choice."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from promptopt.data.examples import Example
from promptopt.runs.records import BySplit, Metrics, Prediction
from promptopt.search.answers import Answer, AnswerChooser
from promptopt.search.problem import Problem
from promptopt.tasks.classification import Classification
from promptopt.tasks.metrics import accuracy, macro_f1, softmax

WINDOW = 512
Advance = Callable[[int], object]


def probabilities(
    task: Classification, prompt: str, answer: Answer, examples: Sequence[Example], advance: Advance = int
) -> np.ndarray:
    """[examples, classes]. `advance` is told of each group of rows as it is done."""
    task = replace(task, words=answer.words, precision="fp32")
    found = np.empty((len(examples), len(answer.words)))
    # Rows of like length pack into fewer, larger rectangles.
    order = sorted(range(len(examples)), key=lambda i: sum(map(len, examples[i].fields.values())))
    for start in range(0, len(order), WINDOW):
        rows = order[start : start + WINDOW]
        found[rows] = softmax(answer.adjust(task.score([(prompt, examples[i]) for i in rows])))
        advance(len(rows))
    return found


def measure(predicted: np.ndarray, truth: np.ndarray) -> Metrics:
    return Metrics(accuracy=accuracy(predicted, truth), macro_f1=macro_f1(predicted, truth), examples=len(truth))


class Closing:
    """The closing evaluation of a run, on the same rows for the learned prompt and every baseline."""

    def __init__(self, problem: Problem, rows: Mapping[str, Sequence[Example]]) -> None:
        self.problem = problem
        self.task = problem.task
        self.rows = rows
        self.advance: Advance = int
        self.reported = "test" if "test" in rows else "dev"

    def evaluate(self, prompt: str, answer: Answer) -> tuple[BySplit, list[Prediction]]:
        found = {
            split: probabilities(self.task, prompt, answer, rows, self.advance) for split, rows in self.rows.items()
        }
        metrics = {split: measure(p.argmax(1), self.task.truth(self.rows[split])) for split, p in found.items()}
        labels = list(answer.words)
        return metrics, [
            Prediction(
                split=self.reported,
                fields=dict(example.fields),
                label=example.label,
                prediction=labels[row.argmax()],
                probabilities=dict(zip(labels, row.tolist(), strict=True)),
            )
            for example, row in zip(self.rows[self.reported], found[self.reported], strict=True)
        ]

    def on_dev(self, prompt: str, answer: Answer) -> Metrics:
        rows = self.rows["dev"]
        return measure(probabilities(self.task, prompt, answer, rows).argmax(1), self.task.truth(rows))

    def baselines(self, chooser: AnswerChooser) -> dict[str, BySplit | None]:
        """`empty` is what the user had without us. The others get the same choice of answer as the winner."""
        manual, given = self.problem.settings.task.manual, self.problem.answers.words

        def tuned(prompt: str) -> BySplit:
            return self.evaluate(prompt, chooser.choose(prompt)[0])[0]

        return {
            "empty": self.evaluate("", Answer(given[0]))[0] if given else tuned(""),
            "empty_tuned": tuned("") if given and not chooser.options.fixed else None,
            "manual": None if manual is None else tuned(manual),
            "majority": self._majority(),
        }

    def row_count(self) -> int:
        """The rows that `evaluate` on the winner and `baselines` will score."""
        answers = self.problem.answers
        prompts = 2 + (self.problem.settings.task.manual is not None) + bool(answers.words and not answers.fixed)
        return prompts * sum(map(len, self.rows.values()))

    def _majority(self) -> BySplit:
        counts = Counter(example.label for example in self.problem.splits.train)
        commonest = int(np.argmax([counts[label] for label in self.task.words]))
        return {
            split: measure(np.full(len(rows), commonest), self.task.truth(rows)) for split, rows in self.rows.items()
        }


def shortfalls(metrics: BySplit, baselines: Mapping[str, BySplit | None], split: str) -> list[str]:
    """A warning for each trivial baseline that the prompt does not beat."""
    own = metrics[split].macro_f1
    return [
        f"The learned prompt does not beat {name} on {split}: macro-F1 {own:.1%} against {other[split].macro_f1:.1%}. "
        "Try other task.words, a larger task_lm or more data."
        for key, name in (("empty", "the empty prompt"), ("majority", "the majority class"))
        if (other := baselines[key]) and own <= other[split].macro_f1
    ]
