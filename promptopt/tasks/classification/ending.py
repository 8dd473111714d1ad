"""How a classification run ends: its export, and its closing evaluation beside the baselines."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing

import numpy as np

from promptopt.runs.folder import RunFolder
from promptopt.runs.records import BySplit, Candidate, Export, Metrics, Prediction, Result
from promptopt.search.loop import Search
from promptopt.search.progress import Advance, RowProgress
from promptopt.search.successive_halving import Standing
from promptopt.tasks.classification.answers import Answer, fit_offsets
from promptopt.tasks.classification.evaluation import closing_rows, measure, probabilities
from promptopt.tasks.classification.problem import ClassificationProblem
from promptopt.tasks.classification.verdict import AnswerVerdict

CANDIDATES_ON_DEV = 5


class ClassificationEnding:
    def __init__(self, problem: ClassificationProblem, search: Search) -> None:
        assert isinstance(search.verdict, AnswerVerdict)
        self.problem, self.search, self.verdict = problem, search, search.verdict
        self.searched = problem.laid_out(search.setup.template)

    def describe(self, standings: Sequence[Standing], blank: Export) -> tuple[list[Candidate], Export]:
        answers = [self.verdict.answers.get(each.prompt) or self._searched_answer(each.prompt) for each in standings]
        words = [{label: list(synonyms) for label, synonyms in answer.words.items()} for answer in answers]
        candidates = [
            Candidate(**vars(standing), words=None if own == words[0] else own, offsets=answer.offsets)
            for standing, answer, own in zip(standings, answers, words, strict=True)
        ]
        found = {
            "words": words[0],
            "offsets": answers[0].offsets,
            "source_template": self.searched.task.template.text(),
        }
        return candidates, blank.model_copy(update=found).with_prompt(candidates[0].prompt)

    def evaluate(self, result: Result, folder: RunFolder, show_progress: bool) -> tuple[Result, list[str]]:
        answers = self.verdict.answers
        best = answers[result.prompt]
        with closing(RowProgress("Evaluating", show_progress, row_count(self.problem))) as progress:
            evaluation = Closing(self.searched, progress.advance)
            metrics, predictions = evaluation.evaluate(result.prompt, best)
            folder.write_predictions(predictions)
            baselines = Closing(self.problem, progress.advance).baselines(evaluation, answers)
            candidates = list(result.candidates)
            for index, each in enumerate(candidates[:CANDIDATES_ON_DEV]):
                answer = Answer(each.words or best.words, each.offsets)
                dev = evaluation.on_dev(each.prompt, answer) if index else metrics["dev"]
                candidates[index] = each.model_copy(update={"dev": dev})
        found = {"metrics": metrics, "baselines": baselines, "candidates": candidates}
        return result.model_copy(update=found), shortfalls(metrics, baselines, evaluation.reported)

    def _searched_answer(self, prompt: str) -> Answer:
        """The answer that a prompt was searched with, from the training scores that are already known."""
        task = self.search.scorer.task
        examples, scores = self.search.scorer.known(prompt)
        train = set(map(id, self.problem.splits.train))
        rows = [row for row, example in enumerate(examples) if id(example) in train]
        if not task.calibrate or not rows:
            return Answer(task.words)
        return Answer(task.words, fit_offsets(task.words, scores[rows], task.truth(examples)[rows]))


class Closing:
    """The closing evaluation of a run, on the same rows for the learned prompt and every baseline."""

    def __init__(self, problem: ClassificationProblem, advance: Advance) -> None:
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


def row_count(problem: ClassificationProblem) -> int:
    """The rows that the winner and the baselines are scored on."""
    settings = problem.settings
    prompts = 2 + _tunes_empty(problem) + sum(p is not None for p in (settings.task.manual, settings.prompt.init))
    return prompts * sum(map(len, closing_rows(problem.splits, settings.data).values()))


def _tunes_empty(problem: ClassificationProblem) -> bool:
    answers = problem.answers
    return problem.settings.search.layouts or bool(answers.words and not answers.fixed)


def shortfalls(metrics: BySplit, baselines: Mapping[str, BySplit | None], split: str) -> list[str]:
    """A warning for each trivial baseline that the prompt does not beat."""
    own = metrics[split].scores["macro_f1"]
    return [
        f"The learned prompt does not beat {name} on {split}: macro-F1 {own:.1%} against {theirs:.1%}. "
        "Try other task.words, a larger task_lm or more data."
        for key, name in (("empty", "the empty prompt"), ("majority", "the majority class"))
        if (other := baselines[key]) and own <= (theirs := other[split].scores["macro_f1"])
    ]
