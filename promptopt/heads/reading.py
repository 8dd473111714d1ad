"""The reading of a run with a head, for one label a row or several."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from promptopt.heads.building import HeadBuilder
from promptopt.heads.exporting import head_fields
from promptopt.heads.readers import Reader
from promptopt.heads.scope import fit_scope
from promptopt.heads.windows import LIMIT
from promptopt.predictor import Predictor
from promptopt.prompts.prompt import Prompt, PromptSource
from promptopt.runs.formatting import counted, percent
from promptopt.search.context import Context
from promptopt.search.reading import Baseline, Finished, Reading
from promptopt.search.reporting import Reporting

SHARES_FROM = {
    "labelled": "The classes are taken to be as common as in the labelled rows",
    "estimated": "The classes' shares were estimated from the unlabelled rows",
    "given": "The classes' shares are those of task.shares",
    "teacher": "The classes' shares are the teacher's",
    "even": "The classes are taken to be equally common",
}
SHOWN_SHARES = 8


class HeadReading(Reading):
    """The stages build the head. The search's prompt replaces the task LM's in it only on clear evidence."""

    # The standard errors by which it must lead. The search has seen the rows that judge it.
    evidence = 2.5

    def __init__(self, context: Context, builder: HeadBuilder, report: Reporting) -> None:
        self.builder, self.panel, init = builder, builder.panel, context.settings.prompt.init
        template = self.panel.plan.start.template
        super().__init__(context, template, None if init is None else Prompt(init, template), report)

    @abstractmethod
    def wrap(self, builder: HeadBuilder, prompt: Prompt, is_final: bool, includes_test: bool = False) -> Predictor:
        """The predictor of a builder's head, which exports this prompt as its text."""

    @property
    def start(self) -> Prompt:
        parent = self.context.parent
        return Prompt(parent.prompt, self.template) if parent else self.panel.plan.start

    @property
    def reads_task_lm(self) -> bool:
        """`task.effort=fast` loads the task LM only for a search, or where there is no embedder."""
        settings = self.context.settings
        return settings.task.effort != "fast" or settings.budget.steps != 0 or self.panel.embedder is None

    def so_far(self) -> Predictor:
        return self.wrap(self.builder, self.start, is_final=False)

    def predictor(self, prompt: PromptSource) -> Predictor:
        """With the task LM under this prompt, whatever the evidence."""
        own = Prompt(prompt.text, prompt.template)
        builder = self.builder.swapped(self.panel.task_lm(own))
        return self.wrap(builder, own, is_final=False)

    def runner_up(self, prompt: PromptSource) -> Predictor | None:
        return None

    @property
    def choice_cost(self) -> int:
        """Heads are fitted outside the budget, so that a small budget wastes no labels."""
        return 0

    def choose(self, winner: PromptSource) -> PromptSource:
        prompt = Prompt(winner.text, winner.template)
        if prompt != self.start and self.builder.is_beaten_with(self.panel.task_lm(prompt), self.evidence):
            self.builder = self.builder.swapped(self.panel.task_lm(prompt))
        self.chosen = {winner: self.wrap(self.builder, prompt, is_final=True)}
        return winner

    def baselines(self, winner: Predictor) -> Mapping[str, Baseline | None]:
        manual = self.context.settings.task.manual
        return {
            "empty": self.under(Prompt("", self.template), winner),
            "manual": None if manual is None else self.under(Prompt(manual, self.template), winner),
            "init": self.under(self.init, winner) if self.init else None,
        }

    def under(self, prompt: Prompt, winner: Predictor) -> Baseline:
        """The winner's head, with the task LM under another prompt."""
        own = [reader for reader in self.builder.readers if reader.model is self.panel.lm]
        is_same = own == [self.panel.task_lm(prompt)] or not (own or prompt.text)
        return (lambda: winner) if is_same else partial(self.predictor, prompt)

    def finish(self, winner: Predictor) -> Finished:
        """Once they have been scored, test rows that were drawn from the training file join the fit."""
        splits, notes = self.context.splits, self._notes()
        if not splits.test_was_drawn:
            return Finished(winner, notes)
        again = self.builder.with_rows(splits.test)
        notes.append(
            f"After scoring, the head was fitted again on {counted(len(again.fitter.labelled), 'labelled row')}, "
            "the test rows included. That is the head that was saved."
        )
        return Finished(self.wrap(again, Prompt(winner.prompt.text, self.template), True, True), notes)

    def fields(self, builder: HeadBuilder, prompt: Prompt, is_final: bool, includes_test: bool) -> dict[str, Any]:
        """The export's `head`, and the task LM's fingerprint if anything has read that model."""
        lm = self.panel.lm
        uses_lm = any(reader.model is lm for reader in builder.head.readers) or (is_final and self.reads_task_lm)
        about = {
            "template": prompt.template.text(prompt.text),
            "labelled_rows": len(builder.fitter.labelled),
            "includes_test": includes_test,
            "held_out_accuracy": _accuracies(builder),
            # With several labels a row, a text may rightly have none, so confidence says nothing.
            "scope": fit_scope(builder.head, builder.fitter.rows, by_confidence=not builder.several),
        }
        head = head_fields(builder.head, lm, self.panel.names.labels) | about
        return {"labels": self.panel.names.labels, "head": head, "fingerprint": lm.fingerprint() if uses_lm else None}

    def _notes(self) -> list[str]:
        builder, head = self.builder, self.builder.head
        rows = counted(len(builder.fitter.labelled), "labelled row")
        if builder.taught:
            notes = [f"The head was fitted on {rows}, and on {head.guessed_rows:,} that the teacher labelled."]
        elif builder.fitter.rows:
            guessed = f", and on {head.guessed_rows:,} that it labelled itself" if head.guessed_rows else ""
            notes = [f"The head was fitted on {rows}{guessed}. Each train and dev row is scored by a fit without it."]
        else:
            notes = [
                f"The head was made from the labels' names and {counted(head.guessed_rows, 'unlabelled row')}. "
                "Its probabilities are not calibrated. `promptopt suggest` picks the rows to label first."
            ]
        notes.append(f"It reads with {self._named(builder.readers)}.")
        if left_out := [
            reader for reader in builder.tried if all(reader.model is not x.model for x in builder.readers)
        ]:
            notes[-1] += f" Left out, as not worth their time: {self._named(left_out)}."
        rows_read = [*builder.fitter.labelled, *self.context.splits.test]
        if long := [row for row in rows_read if len(head.windows.of(row)) > 1]:
            notes.append(f"It read {counted(len(long), 'long text')} in windows of {head.windows.size} characters.")
            if cut := sum(head.cuts(long)):
                notes[-1] += f" Of those, {cut:,} lost a part. The limit is {sum(LIMIT):,} characters."
        if builder.several:
            return [*notes, f"It gives a label from a probability of {head.threshold:g}."]
        labels, shares = self.panel.names.labels, ""
        if head.shares is not None and len(labels) <= SHOWN_SHARES:
            shares = ": " + ", ".join(f"{x} {percent(share)}%" for x, share in zip(labels, head.shares, strict=True))
        return [*notes, f"{SHARES_FROM[head.shares_source]}{shares}."]

    def _named(self, readers: Sequence[Reader]) -> str:
        def one(reader: Reader) -> str:
            if reader.model is None:
                return "character n-grams"
            alone = self.builder.can_compare and not self.builder.several and len(self.builder.tried) > 1
            score = f" ({percent(self.builder.fitter.accuracy([reader]))} alone)" if alone else ""
            return reader.model.name + score

        return ", ".join(map(one, readers))


def _accuracies(builder: HeadBuilder) -> dict[str, float]:
    """Return each model's leave-one-out accuracy when it reads alone."""
    if builder.several or not builder.can_compare:
        return {}
    by_name = {reader.model.name: reader for reader in [*builder.tried, *builder.readers] if reader.model}
    return {name: builder.fitter.accuracy([reader]) for name, reader in by_name.items()}
