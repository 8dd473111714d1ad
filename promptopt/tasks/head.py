"""Classification by a fitted head. Beside it, the search learns a text prompt that works with label words."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np

from promptopt.data.examples import counted
from promptopt.errors import UserError
from promptopt.heads.building import UNLABELLED_ROWS, HeadBuilder
from promptopt.heads.head import Head, open_head
from promptopt.heads.readers import JUDGED_LABELS, EmbeddingReader, Reader, StateReader
from promptopt.heads.scope import fit_scope
from promptopt.heads.windows import LIMIT, SEARCHED, excerpts
from promptopt.predictor import Predictor
from promptopt.prompts.prompt import LabelWords, Prompt, PromptSource, Verbalizer, listed_words
from promptopt.runs.export import Export
from promptopt.runs.formatting import percent
from promptopt.search.sampling import balanced
from promptopt.search.state import Choices
from promptopt.tasks import word_setup
from promptopt.tasks.classifiers import HeadClassifier, Tagger, WordClassifier
from promptopt.tasks.distillation import LIKELY_WORDS, MOST_WORDS, distilled_verbalizer, soft_targets
from promptopt.tasks.task import Baselines, Task, Workload
from promptopt.tasks.words import SET_UP_SHARE, WordTask

# Label words come from the likeliest of the task LM's commonest words.
COMMON_WORDS = 30_000
# They are found on at most this many labelled rows, and on the pool. The search uses only a few for each label.
FOUND_ON = 1000
SEARCHED_WORDS = 2
CALIBRATED_ON = 256
# Each length of label word takes a pass of its own, so names of more lengths than this are no baseline.
MOST_LENGTHS = 4
PRIORS_FROM = {
    "labelled": "The classes are taken to be as common as in the labelled rows",
    "estimated": "The class priors were estimated from the unlabelled rows",
    "given": "The class priors are those of task.shares",
    "teacher": "The class priors are the teacher's",
    "even": "The classes are taken to be equally common",
}
SHOWN_PRIORS = 8


class HeadTask(WordTask):
    """The stages build the head, in which the task LM reads under the starting prompt."""

    stages_classify = True
    runners_up = 0
    subject = "the classifier"
    # A head hardly depends on its prompt, so it need only match itself under another.
    equals: ClassVar[tuple[str, ...]] = ("plain", "empty_tuned", "manual", "init")
    advice = "Try more labelled rows, task.descriptions or task.effort=accurate."
    cheap_steps = 80
    reported_share = 0.75

    # This is the builder whose head has learned the test rows too.
    _refitted: HeadBuilder | None = None

    def needs(self) -> list[tuple[str, int, str]]:
        return []

    def workload(self) -> Workload:
        prompts = 3 + (self.settings.task.manual is not None) + (self.init is not None)
        pool = min(len(self.splits.unlabelled), UNLABELLED_ROWS)
        return Workload((prompts + 1) * sum(map(len, self.reported_rows.values())) + (prompts - 1) * pool)

    @property
    def start(self) -> Prompt:
        return self.prompt(self.parent.prompt) if self.parent else self.models.start or self.prompt("")

    def stages(self) -> Iterator[tuple[str, Predictor | None]]:
        if self._uses_task_lm and not self.has_states:
            if self.models.embedder is None:
                raise UserError(f"{self.lm.name} shows no state. Set task.embedder or task.verbalizer=words.")
            self.warn("This task LM shows neither a state nor log-probabilities, so the head does not read with it.")
            self.models.start = None
        inherited = self.readers_of(self.parent) if self.parent and self.parent.head else ()
        for title, is_better in self.build_head(inherited):
            yield title, self.predictor(self.start) if is_better else None

    def readers_of(self, export: Export) -> Sequence[Reader]:
        """Return the readers of a saved head, for another fit."""
        readers = open_head(export, self.lm, self.settings.device, self.store).readers
        self.models.embedder = next((each for each in readers if isinstance(each, EmbeddingReader)), None)
        return readers

    def with_head(self, prompt: PromptSource, head: Head) -> HeadClassifier:
        return HeadClassifier(prompt, self.splits.labels, head)

    def predictor(self, prompt: PromptSource) -> Predictor:
        return self.with_head(prompt, self.builder.head)

    # The text prompt.

    def set_up(self, choices: Choices | None) -> None:
        self.search_on_all_rows(SEARCHED)
        choices = choices or Choices(seeded=[self.start.text] if self.start.text else [])
        if not choices.words:
            # The search keeps the given words, unless those say nothing or would each take several tokens.
            are_short = all(self.lm.token_count(own[0]) == 1 for own in self.given.values())
            are_good = self.ready and are_short and self.models.names.are_meaningful
            choices.words = self._given
            with self.deadline.attempt("the choice of label words", SET_UP_SHARE):
                if not are_good and (found := self._distilled(self.start, SEARCHED_WORDS)):
                    choices.words = listed_words(found.words)
            choices.calibrate = any(self.calibrations)
            word_setup.choose_precisions(self, choices)
        self.adopt(choices)

    @property
    def choice_cost(self) -> int:
        """Heads are fitted outside the budget, so that a small budget wastes no labels."""
        return 0

    def choose(self, winner: PromptSource) -> PromptSource:
        self.chosen = {winner: self.predictor(winner)}
        return winner

    def classifier(self, prompt: PromptSource, verbalizer: Verbalizer) -> WordClassifier:
        return WordClassifier.of(prompt, self.lm, verbalizer, self.lm.can.fill_masks and self.has_states)

    def finalist(self, prompt: PromptSource) -> Predictor | None:
        """The result lists each prompt with the label words that it has without the head."""
        if prompt not in self.chosen:
            verbalizer = self.known_verbalizer(prompt)
            return self.classifier(prompt, verbalizer) if verbalizer else None
        if self._scores_words:
            return self._alone(prompt)
        return WordClassifier.of(prompt, self.lm, Verbalizer(self._given, dict.fromkeys(self._given, 0.0)))

    # The result.

    def splits_of(self, baseline: str) -> list[str]:
        """The text prompts' words are fitted on train and dev."""
        return list(self.reported_rows)[-1 if baseline.startswith(("plain", "embedder")) else 0 :]

    def baselines(self, winner: Predictor) -> Baselines:
        empty = self.prompt("")
        texts = {"empty": "", "manual": self.settings.task.manual, "init": self.settings.prompt.init}
        found: Baselines = {key: None if x is None else partial(self._under, x, winner) for key, x in texts.items()}
        found["majority"] = super().baselines(winner)["majority"]
        readers = self.builder.readers
        if self.models.embedder in readers and len(readers) > 1 and not (self.builder.several or self.parent):
            found = {"embedder_alone": partial(self._embedder_alone, winner.prompt), **found}
        if not self._scores_words:
            return found
        lengths = {self.lm.token_count(word) for own in self.given.values() for word in own}
        if self.ready and len(lengths) <= MOST_LENGTHS:
            found["empty_tuned"] = found["empty"]
            found["empty"] = partial(self.classifier, empty, Verbalizer(self._given))
        plain_empty = partial(self._alone, empty) if winner.prompt.text else None
        return {"plain": partial(self._alone, winner.prompt), "plain_empty": plain_empty, **found}

    def finish(self, winner: Predictor) -> tuple[Predictor, list[str]]:
        """Once they have been scored, test rows that were drawn from the training file join the fit."""
        notes = self._notes()
        if not self.splits.test_was_drawn:
            return winner, notes
        with self.deadline.attempt("a last fit that includes the test rows"):
            self._refitted = self.builder.with_rows(self.splits.test)
        if self._refitted is None:
            return winner, notes
        rows = counted(len(self._refitted.fitter.labelled), "labelled row")
        notes.append(
            f"After scoring, the head was fitted again on {rows}, the test rows included. "
            "That is the head that was saved."
        )
        return self.with_head(winner.prompt, self._refitted.head), notes

    def exported(self, predictor: Predictor) -> dict[str, Any]:
        """The task LM has a fingerprint only if something has read with it."""
        assert isinstance(predictor, HeadClassifier)
        head = predictor.head
        builder = self._refitted if self._refitted and head is self._refitted.head else self.builder
        fields = head.exported(self.lm, self.splits.labels) | {
            "template": self.template.text(predictor.prompt.text),
            "labelled_rows": len(builder.fitter.labelled),
            "includes_test": builder is self._refitted,
            "held_out_accuracy": builder.accuracies(),
            # With several labels a row, a text may rightly have none, so confidence says nothing.
            "scope": fit_scope(head, builder.fitter.rows, by_confidence=not builder.several),
        }
        # Under a time limit, the task LM is not loaded for a search that it had no time for.
        was_searched = self.chosen and self._uses_task_lm and "the search" not in self.deadline.left_out
        was_read = was_searched or self._text_prompts or any(reader.model is self.lm for reader in head.readers)
        own = {"labels": self.splits.labels, "head": fields, "fingerprint": self.lm.fingerprint() if was_read else None}
        return self.lm.exported() | own | predictor.exported()

    @property
    def _uses_task_lm(self) -> bool:
        """`task.effort=fast` loads the task LM only for a search, or where there is no embedder."""
        return self.settings.task.effort != "fast" or self.searches or self.models.embedder is None

    @property
    def _scores_words(self) -> bool:
        """An entailment model would take a pass for each of very many labels. An update refits only the head."""
        is_slow = self.lm.can.entails and len(self.given) > JUDGED_LABELS
        return self._uses_task_lm and not (is_slow or self.parent)

    @property
    def _given(self) -> dict[str, list[str]]:
        if self.lm.can.entails and self.settings.task.words is None:
            return {label: [claim] for label, claim in zip(self.given, self.models.names.claims(), strict=True)}
        return listed_words(self.given)

    @cached_property
    def _text_prompts(self) -> dict[PromptSource, WordClassifier]:
        return {}

    def _alone(self, prompt: PromptSource) -> WordClassifier:
        """Return the prompt as a classifier without the head."""
        if prompt not in self._text_prompts:
            if verbalizer := self._distilled(prompt, MOST_WORDS):
                self._text_prompts[prompt] = self.classifier(prompt, verbalizer)
            elif any(self.calibrations):
                rows = [*balanced(self.builder.fitter.rows, 0), *(self.pool.surer(1.0) if self.pool else ())]
                self._text_prompts[prompt] = self.calibrated_on(rows[:CALIBRATED_ON], prompt, self._given)
            else:
                self._text_prompts[prompt] = self.classifier(prompt, Verbalizer(self._given))
        return self._text_prompts[prompt]

    def _distilled(self, prompt: PromptSource, most: int) -> Verbalizer | None:
        """Find label words from the states that the store has, if the settings and the model allow it."""
        labels = self.splits.labels
        if not (self.finds_words and self.has_states and len(self.word_candidates) >= len(labels)):
            return None
        rows = balanced(self.builder.fitter.rows, 0)[:FOUND_ON]
        targets = soft_targets(rows, labels)
        if self.pool:
            rows += self.pool.rows
            targets = np.vstack([targets, self.pool.probabilities])
        words = self.word_candidates[:COMMON_WORDS]
        outputs = self.lm.loaded.output_rows(words)
        states = StateReader(self.lm, self.prompt(prompt.text)).features(excerpts(rows, SEARCHED))
        likely = np.argsort(-(outputs[:, :-1] @ states.mean(0) + outputs[:, -1]), kind="stable")[:LIKELY_WORDS]
        logits = states @ outputs[likely, :-1].T + outputs[likely, -1]
        return distilled_verbalizer(logits, targets, labels, [words[index] for index in likely], most)

    def _embedder_alone(self, prompt: PromptSource) -> Predictor:
        assert self.models.embedder is not None
        return self.with_head(prompt, self.builder.fit([self.models.embedder]))

    def _under(self, text: str, winner: Predictor) -> Predictor:
        """Return the winner's head, with the task LM under another prompt."""
        readers = self.builder.readers
        others = [reader for reader in readers if reader.model is not self.lm]
        if self.models.start is None or (others == readers and not text):
            return winner
        reader = self.models.reader(self.prompt(text))
        return winner if reader in readers else self.with_head(self.prompt(text), self.builder.fit([*others, reader]))

    def _notes(self) -> list[str]:
        builder = self.builder
        head = builder.head
        rows = counted(len(builder.fitter.labelled), "labelled row")
        if builder.taught:
            notes = [f"The head was fitted on {rows}, and on {head.pseudo_labelled:,} that the teacher labelled."]
        elif builder.fitter.rows:
            guessed = f", and on {head.pseudo_labelled:,} that it labelled itself" if head.pseudo_labelled else ""
            notes = [f"The head was fitted on {rows}{guessed}. Each train and dev row is scored by a fit without it."]
        else:
            notes = [
                f"The head was made from the labels' names and {counted(head.pseudo_labelled, 'unlabelled row')}. "
                "Its probabilities are not calibrated. `promptopt suggest` picks the rows to label first."
            ]
        notes.append(f"It uses {self._named(builder.readers)}.")
        if left_out := [reader for reader in builder.tried if reader not in builder.readers]:
            notes[-1] += f" Left out, as not worth their time: {self._named(left_out)}."
        if head.exits:
            notes.append("A row skips the later models if the earlier ones are sure. Train and dev rows skip none.")
        if long := [row for row in [*builder.fitter.labelled, *self.splits.test] if len(head.windows.of(row)) > 1]:
            notes.append(f"It read {counted(len(long), 'long text')} in windows of {head.windows.size} characters.")
            if cut := sum(head.cuts(long)):
                notes[-1] += f" Of those, {cut:,} lost a part. The limit is {sum(LIMIT):,} characters."
        if builder.several:
            return [*notes, f"A text gets every label whose probability reaches {head.threshold:g}."]
        listed = ""
        if head.priors is not None and len(head.priors) <= SHOWN_PRIORS:
            listed = ": " + ", ".join(f"{x} {percent(p)}%" for x, p in zip(self.given, head.priors, strict=True))
        return [*notes, f"{PRIORS_FROM[head.priors_source]}{listed}."]

    def _named(self, readers: Sequence[Reader]) -> str:
        accuracies = self.builder.accuracies() if len(self.builder.tried) > 1 else {}
        names = (reader.model.name if reader.model else "character n-grams" for reader in readers)
        return ", ".join(f"{x} ({percent(accuracies[x])}% by itself)" if x in accuracies else x for x in names)


class MultiLabelTask(HeadTask):
    """Each text has any number of the labels. Label words cannot say that, so no text prompt is searched for."""

    equals = ("empty", "manual", "init")
    searches = False
    _scores_words = False
    reported_rows = Task.reported_rows
    splits_of = Task.splits_of

    def with_head(self, prompt: PromptSource, head: Head) -> HeadClassifier:
        return Tagger(prompt, self.splits.labels, head, dict.fromkeys(self.splits.labels, head.threshold))

    def finalist(self, prompt: PromptSource) -> None:
        return None

    def baselines(self, winner: Predictor) -> Baselines:
        return {name: each for name, each in super().baselines(winner).items() if name != "majority"}

    def _usable(self, words: LabelWords) -> list[LabelWords]:
        return []
