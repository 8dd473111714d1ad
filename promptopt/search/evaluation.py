"""Measuring finished prompts, in full precision. Nothing here counts as a query or changes the choice."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from promptopt.data.examples import Example, Splits
from promptopt.runs.records import BySplit, Metrics, Prediction
from promptopt.search.answers import Answer
from promptopt.search.problem import Problem
from promptopt.search.sampling import capped
from promptopt.settings import DataSettings
from promptopt.tasks.classification import Classification
from promptopt.tasks.metrics import accuracy, macro_f1, softmax

WINDOW = 512
# Beside the reported split, the closing evaluation takes at most this many rows of the others.
OTHER_ROWS = 500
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


def closing_rows(splits: Splits, data: DataSettings) -> dict[str, list[Example]]:
    other = min(OTHER_ROWS, data.max_test or OTHER_ROWS)
    return {
        "train": capped(splits.train, other, data.seed),
        "dev": capped(splits.dev, other if splits.test else data.max_test, data.seed),
        **({"test": list(splits.test)} if splits.test else {}),
    }


class Closing:
    """The closing evaluation of a run, on the same rows for the learned prompt and every baseline."""

    def __init__(self, problem: Problem, advance: Advance) -> None:
        self.problem = problem
        self.task = problem.task
        self.rows = closing_rows(problem.splits, problem.settings.data)
        self.advance = advance
        self.reported = "test" if "test" in self.rows else "dev"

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

    def baselines(self, searched: "Closing", answers: Mapping[str, Answer]) -> dict[str, BySplit | None]:
        """`empty` is what the user had without us. The others get the same choice of answer as the winner.

        `searched` has the winner's layout, and `answers` are those that the search has chosen already.
        """
        settings, given = self.problem.settings, self.problem.answers.words
        manual, init = settings.task.manual, settings.prompt.init
        return {
            "empty": self.evaluate("", Answer(given[0]))[0] if given else self._tuned(""),
            "empty_tuned": searched._tuned("") if _tunes_empty(self.problem) else None,
            "manual": None if manual is None else self._tuned(manual),
            "init": None if init is None else self.evaluate(init, answers[init])[0],
            "majority": self._majority(),
        }

    def _tuned(self, prompt: str) -> BySplit:
        answer, _ = self.problem.chooser(self.problem.budget()).choose(prompt)
        return self.evaluate(prompt, answer)[0]

    def _majority(self) -> BySplit:
        counts = Counter(example.label for example in self.problem.splits.train)
        commonest = int(np.argmax([counts[label] for label in self.task.words]))
        return {
            split: measure(np.full(len(rows), commonest), self.task.truth(rows)) for split, rows in self.rows.items()
        }


def row_count(problem: Problem) -> int:
    """The rows that the winner and the baselines are scored on."""
    settings = problem.settings
    prompts = 2 + _tunes_empty(problem) + sum(p is not None for p in (settings.task.manual, settings.prompt.init))
    return prompts * sum(map(len, closing_rows(problem.splits, settings.data).values()))


def _tunes_empty(problem: Problem) -> bool:
    answers = problem.answers
    return problem.settings.search.layouts or bool(answers.words and not answers.fixed)


def shortfalls(metrics: BySplit, baselines: Mapping[str, BySplit | None], split: str) -> list[str]:
    """A warning for each trivial baseline that the prompt does not beat."""
    own = metrics[split].macro_f1
    return [
        f"The learned prompt does not beat {name} on {split}: macro-F1 {own:.1%} against {other[split].macro_f1:.1%}. "
        "Try other task.words, a larger task_lm or more data."
        for key, name in (("empty", "the empty prompt"), ("majority", "the majority class"))
        if (other := baselines[key]) and own <= other[split].macro_f1
    ]
