"""Reading a prompt's answers from label words."""

from collections.abc import Mapping, Sequence
from functools import partial

from promptopt.predictor import Predictor
from promptopt.prompts.prompt import Prompt, PromptSource, Template, Verbalizer, paired
from promptopt.runs.records import Metrics
from promptopt.search.evaluator import grid
from promptopt.search.reading import Baseline, Reading
from promptopt.tasks.classification.predictor import Majority, WordClassifier, measure
from promptopt.tasks.classification.problem import WordProblem
from promptopt.tasks.classification.question import label_scores
from promptopt.tasks.classification.reporting import LabelReporting
from promptopt.tasks.classification.rewards import truth_of
from promptopt.tasks.classification.verbalizers import calibrated_classifier

# Estimated scores are not kept, so a prompt that has had no others is calibrated on this many rows.
CALIBRATED_ON = 32


class WordReading(Reading):
    """The winner, the starting prompt and the baselines each get the verbalizer that suits them."""

    def __init__(self, problem: WordProblem, given_template: Template) -> None:
        """The baselines keep the user's template, even where the search has chosen another."""
        context = problem.context
        super().__init__(context, problem.template, problem.init, LabelReporting(context.splits, context.settings.data))
        self.problem, self.task, self.setup, self.given_template = problem, problem.task, problem.setup, given_template

    def predictor(self, prompt: PromptSource) -> Predictor:
        verbalizer = self.problem.known_verbalizer(prompt)
        if verbalizer is None and self.problem.objective.is_estimate:
            rows = self.context.train[:CALIBRATED_ON]
            return calibrated_classifier(prompt, self.task.lm, self.setup.words, rows, self.context.shares)
        return self._with(prompt, verbalizer or Verbalizer(self.setup.words))

    @property
    def choice_cost(self) -> int:
        cost = self.task.chooser().cost
        return cost if self.init is None else 2 * (cost + len(self.report.rows["dev"]))

    def choose(self, winner: PromptSource) -> PromptSource:
        """Choose the winner's verbalizer. It stays the winner only if it matches the starting prompt on dev."""
        prompts = [each for each in dict.fromkeys([winner, self.init]) if each is not None]
        verbalizers = {each: self.task.chooser().choose(each, [self.setup.words])[0] for each in prompts}
        if self.init is not None:
            # The chooser sees only a part of dev, so its choice too must match what the user had.
            options = [*self.task.options.plain, verbalizers[self.init]]
            on_dev = self._dev_scores(self.init, options)
            kept = -1 if matches(on_dev[-1], on_dev[0]) else 0
            verbalizers[self.init] = options[kept]
            if winner != self.init and not matches(self._dev_scores(winner, [verbalizers[winner]])[0], on_dev[kept]):
                winner = self.init
        self.chosen = {prompt: self._with(prompt, verbalizer) for prompt, verbalizer in verbalizers.items()}
        return winner

    def baselines(self, winner: Predictor) -> Mapping[str, Baseline | None]:
        """`empty` is what the user had without promptopt. The others have their verbalizer chosen as the winner did."""
        settings, options, splits = self.context.settings, self.task.options, self.context.splits
        empty, manual = Prompt("", self.given_template), settings.task.manual
        tunes_empty = settings.search.layouts or (options.ready and not options.fixed)
        return {
            "empty": lambda: self._with(empty, Verbalizer(options.ready[0])) if options.ready else self._tuned(empty),
            "empty_tuned": partial(self._tuned, Prompt("", self.template)) if tunes_empty else None,
            "manual": None if manual is None else partial(self._tuned, Prompt(manual, self.given_template)),
            "init": super().baselines(winner)["init"],
            "majority": partial(Majority, empty, splits.labels, splits.train),
        }

    def _with(self, prompt: PromptSource, verbalizer: Verbalizer) -> Predictor:
        return WordClassifier.of(prompt, self.task.lm, verbalizer)

    def _tuned(self, prompt: Prompt) -> Predictor:
        return self._with(prompt, self.task.chooser().choose(prompt)[0])

    def _dev_scores(self, prompt: PromptSource, verbalizers: Sequence[Verbalizer]) -> list[Metrics]:
        """On the rows that are reported as dev. Those that the search has asked about are not charged again."""
        evaluator, rows = self.context.evaluator, self.report.rows["dev"]
        paid = len(rows) - evaluator.cost(self.problem.selection_objective.question, grid([prompt], rows))
        question = partial(label_scores, self.task.lm, [each.words for each in verbalizers])
        found, truth = (
            evaluator.ask_once(question, paired(prompt, rows), paid),
            truth_of(rows, self.problem.reward.labels),
        )
        return [measure(each.adjust(scores), truth) for each, scores in zip(verbalizers, found, strict=True)]


def matches(ours: Metrics, theirs: Metrics) -> bool:
    return all(ours.scores[name] >= score for name, score in theirs.scores.items())
