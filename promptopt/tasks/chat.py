"""Classification by a chat model: the user's messages gain examples, a logit bias, and words that open the reply."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from promptopt.data.examples import Example, Splits, counted, listed
from promptopt.data.labels import descriptions
from promptopt.data.sameness import unseen
from promptopt.errors import UserError
from promptopt.heads.pseudo_labels import priors_in_use
from promptopt.models.chat import ChatLM, Messages
from promptopt.predictor import Evaluation, Predictor
from promptopt.prompts.messages import TEMPLATE, ChatPrompt, Conversation, default_messages
from promptopt.prompts.prompt import LabelWords, PromptSource, listed_words
from promptopt.prompts.words import Vocabulary, Wording
from promptopt.runs.formatting import percent
from promptopt.runs.intervals import leads
from promptopt.search.evaluator import Objective
from promptopt.search.sampling import balanced
from promptopt.search.state import Choices
from promptopt.settings import Settings
from promptopt.tasks.biased import BiasedReply, first_tokens, telling_tokens
from promptopt.tasks.classifiers import LabelPredictor, Majority, ReplyClassifier
from promptopt.tasks.labels import LabelTask
from promptopt.tasks.rewards import LabelReward, balanced_reward, class_weights, truth_of
from promptopt.tasks.task import Baselines, Workload
from promptopt.tasks.tokens import affordable, affords
from promptopt.tasks.turns import EXAMPLES_SHARE, checked_conversation, example_sets, shown_rows_note
from promptopt.tasks.verbalizers import LabelScores, reply_words

log = logging.getLogger(__name__)

# In each round, the best so many sets of examples are tried on so many rows.
ROUNDS = ((12, 12), (4, 24), (2, 48))
# Reply words and opening words are learned on this many rows, or on eight a class. A bias alone needs only a quarter.
FITTED_ON = 256
# At most this many other rows judge whether a stage helps. The first few do, if the lead is so many standard errors.
JUDGED_ON = 120
FIRST_JUDGED_ON = 32
CLEAR_LEAD = 3.0
# Many servers cannot open a reply, so opening words must lead by this many standard errors to be worth that.
OPENING_LEAD = 1.0
# The policy starts among the commonest words, with half of its probability on this opening.
COMMON_WORDS = 1000
FIRST_OPENING = "for this text is"
# A small chat model's scores lie close together, so the reward spreads them by this factor.
SHARPNESS = 2.0

# For each predictor, whether it is right on each of the first rows of some list.
Verdicts = dict[LabelPredictor, np.ndarray]


class ChatTask(LabelTask):
    """Each stage is kept only if it helps on rows that did not choose it."""

    lm: ChatLM
    stages_classify = True
    subject = "the request"
    equals = ("examples", "bias", "replies", "opening")
    advice = "Try task.descriptions, data.unlabelled, a larger budget or a larger task_lm."
    template = TEMPLATE
    # The stages clear this if the server cannot open a reply, or if time has run out.
    _can_open = True

    def __init__(self, settings: Settings, splits: Splits, pins: Mapping[str, str], show_progress: bool) -> None:
        task = settings.task
        self.given = reply_words(task, splits.labels)
        self.names = {label: own[0] for label, own in self.given.items()}
        # From here on the system prompt is in the messages, and `prompt` is about the opening words.
        request = settings.prompt.init or task.description
        super().__init__(settings.having("prompt", init=None).having("task", manual=None), splits, pins, show_progress)
        messages = task.messages or default_messages(self.lm, request, self.names, descriptions(task, splits.labels))
        self.settings = self.settings.having("task", messages=messages)
        # A stage that loses may give many replies without a label, which say nothing of the result.
        self.question = replace(self.reply_question(), warns=False)
        # The request's messages may gain examples, and `own` stays as the user wrote it.
        self.conversation = self.own = checked_conversation(self.lm, messages, settings.prompt.length)
        # These are the predictors of the stages by their keys in result.json, and the best of them so far.
        self.ladder: dict[str, LabelPredictor] = {"init": self.by_reply(self.own)}
        self.best = self.best_plain = self.ladder["init"]
        self.priors: Mapping[str, float] | None = None
        self._searched_words: LabelWords = {}
        self._judges: list[Example] = []
        self._verdicts: Verdicts = {}
        self._notes: list[str] = []

    @property
    def searches(self) -> bool:
        return super().searches and self._can_open

    def workload(self) -> Workload:
        stages = sum(sets * rows for sets, rows in ROUNDS) + 3 * FITTED_ON + 6 * JUDGED_ON
        return Workload(stages + 5 * len(self.splits.test or self.splits.dev))

    def prompt(self, text: str) -> ChatPrompt:
        return self.conversation.opening_with(text)

    def by_reply(self, conversation: Conversation) -> LabelPredictor:
        return ReplyClassifier(conversation.opening_with(""), self.splits.labels, self.question)

    # The stages.

    def stages(self) -> Iterator[tuple[str, Predictor | None]]:
        yield "your messages", self.best
        yield from super().stages()
        self._can_open = False
        self.priors = priors_in_use(self.pool, self.settings.task, self.splits.labels)
        guessed = balanced(self.pseudo_labelled(), self.settings.seed)
        self._judges = (self.dev + guessed[: len(guessed) // 3])[:JUDGED_ON]
        rows = balanced([*self.splits.train, *unseen(guessed, self._judges)], self.settings.seed)
        with self.deadline.attempt("the examples", EXAMPLES_SHARE):
            rows = unseen(rows, self._add_examples(rows)) or rows
        self.search_on(rows[: max(FITTED_ON, 8 * len(self.names))], [])
        yield "the examples", self.best
        if not self.lm.applies_bias():
            self._notes.append("The server cannot give a logit bias what it needs, so the run tried only examples.")
            return
        with self.deadline.attempt("the bias", 0.7):
            self._add_bias()
            wants_steps = self.settings.budget.steps != 0
            if not self.lm.continues_reply():
                self._notes.append("The server does not continue a reply, so the run learned no opening words.")
            elif wants_steps and affords(self, "the opening words", self.prompt(""), 3 * self._stage_requests):
                words = first_tokens(self.lm, self.names, " ") or self._telling(self.prompt(FIRST_OPENING))
                self._searched_words = words or {}
                self._can_open = bool(self._searched_words)
        yield "the bias", self.best

    def _add_examples(self, rows: Sequence[Example]) -> list[Example]:
        """Keep the set with which the replies are most often right, and return its rows."""
        settings = self.settings
        labelled = unseen(self.splits.train, self._judges)
        count, _ = ROUNDS[0]
        shots = settings.prompt.shots
        sets = example_sets(self.lm, self.own.messages, labelled, self.answer, count, shots, settings.seed)
        ranked = list(sets)
        judging = 2 * len(self._judges)
        if not (sets and affords(self, "the examples", ranked[0].opening_with(""), judging)):
            return []
        log.info("Trying %s of examples.", counted(len(sets), "set"))
        tried = unseen(rows, list(chain(*sets.values()))) or rows
        # After good examples the reply is the label alone, so the trials do not wait for a longer one.
        brief = replace(self.question, max_new_tokens=max(map(self.lm.token_count, self.names.values())) + 1)
        trials = {each: ReplyClassifier(each.opening_with(""), self.splits.labels, brief) for each in sets}
        verdicts: Verdicts = {}
        for most, size in ROUNDS:
            count = int(min(most, EXAMPLES_SHARE * (affordable(self, ranked[0].opening_with("")) - judging) / size))
            if count < 2:
                break
            weights = self._weights(tried[:size])
            scores = {each: weights @ self._is_right(trials[each], tried[:size], verdicts) for each in ranked[:count]}
            ranked = sorted(scores, key=scores.__getitem__, reverse=True)
        shown = ranked[0]
        self._climb("examples", self.by_reply(shown))
        self.best_plain = self.best
        self.conversation = shown
        return sets[shown]

    def _add_bias(self) -> None:
        """Examples may help under a bias even where they did not help a plain reply."""
        log.info("Fitting a bias, and choosing a word for each label to reply with.")
        assert isinstance(self.best.prompt, ChatPrompt)
        for conversation in dict.fromkeys([self.conversation, self.best.prompt.conversation]):
            prompt = conversation.opening_with("")
            what = "a bias without examples" if conversation is self.own else "a bias with examples"
            if not affords(self, what, prompt, self._stage_requests):
                continue
            if words := first_tokens(self.lm, self.names, ""):
                self._climb("bias", self._biased(prompt, words, self.train[: max(FITTED_ON // 4, 2 * len(words))]))
            if words := self._telling(prompt):
                self._climb("replies", self._biased(prompt, words, self.train))
        if isinstance(self.best, BiasedReply):
            self.conversation = self.best.prompt.conversation

    @property
    def _stage_requests(self) -> int:
        """Fitting and judging reply words and a bias takes at most this many."""
        return 3 * (len(self.train) + len(self._judges))

    def _telling(self, prompt: ChatPrompt) -> LabelWords | None:
        return telling_tokens(self.lm, prompt, self.train, self.splits.labels)

    def _biased(self, prompt: ChatPrompt, words: LabelWords, rows: Sequence[Example]) -> BiasedReply:
        return BiasedReply.fitted(self.lm, prompt, words, rows, self.priors)

    def answer(self, row: Example) -> str:
        return self.names[row.label]

    # The search for opening words.

    def set_up(self, choices: Choices | None) -> None:
        prompt = self.settings.prompt
        opening = Wording(prompt).enforce(" ".join(FIRST_OPENING.split()[-prompt.length :]))
        seeded = [opening] if opening and self.settings.search.propose else []
        self.choices = choices or Choices(seeded=seeded, words=listed_words(self._searched_words))
        # The steps' scores are exact too. They only bypass the cache, since few of them would recur.
        self.objective = self._objective(self.settings.search.estimate)
        self.exact_objective = self._objective(False)

    def _objective(self, in_steps: bool) -> Objective:
        reward = LabelReward(balanced_reward(self.settings.search.objective), self.splits.labels, unbiased=1.0)
        question = LabelScores(self.lm, self.choices.words, estimate=in_steps)
        return Objective(question, lambda scores, rows: reward(SHARPNESS * scores, rows), in_steps)

    def propose(self) -> Vocabulary:
        words = list(self.shortlist.words)[: self.width(COMMON_WORDS)]
        return self.shortlist.favouring(Vocabulary(words), " " + FIRST_OPENING)

    def predictor(self, prompt: PromptSource) -> LabelPredictor:
        """Other opening words get reply words and a bias of their own."""
        opened = self.prompt(prompt.text)
        words = self._telling(opened) or first_tokens(self.lm, self.names, " " * bool(opened.text))
        if words is None:
            raise UserError(f"{self.lm.name} offers too few words to reply with. Set prompt.style=instruction.")
        return self._biased(opened, words, self.train)

    def finalist(self, prompt: PromptSource) -> Predictor | None:
        return self.chosen.get(prompt)

    @property
    def choice_cost(self) -> int:
        """The check of the learned words counts towards `budget.tokens`, so the search leaves room for it."""
        return self._stage_requests if self.settings.budget.tokens else 0

    def choose(self, winner: PromptSource) -> PromptSource:
        if winner.text:
            with self.deadline.attempt("the check of the learned words, which were therefore left out"):
                as_searched = self._biased(self.prompt(winner.text), self.choices.words, self.train)
                opened = self.ladder["opening"] = self._better(as_searched, self.predictor(winner))
                self.best = self._better(self.best, opened, OPENING_LEAD)
        self.chosen = {self.best.prompt: self.best}
        return self.best.prompt

    # Judging a stage.

    def _climb(self, stage: str, new: LabelPredictor) -> None:
        self.best = self._better(self.best, new)
        self.ladder[stage] = self._better(self.ladder[stage], new) if stage in self.ladder else new

    def _better(self, old: LabelPredictor, new: LabelPredictor, standard_errors: float = 0.0) -> LabelPredictor:
        for rows in (self._judges[:FIRST_JUDGED_ON], self._judges):
            gains = self._is_right(new, rows, self._verdicts) - self._is_right(old, rows, self._verdicts)
            if leads(gains, CLEAR_LEAD) or leads(-gains, CLEAR_LEAD):
                break
        return new if leads(self._weights(rows) * gains - 1e-12, standard_errors) else old

    def _is_right(self, predictor: LabelPredictor, rows: Sequence[Example], verdicts: Verdicts) -> np.ndarray:
        """Return 1 or 0 for each row. Only the rows past those that `verdicts` has are read."""
        known = verdicts.get(predictor, np.empty(0))
        new = rows[len(known) :]
        right = predictor.decide(predictor.probabilities(new)) == truth_of(new, self.splits.labels)
        verdicts[predictor] = np.append(known, right)
        return verdicts[predictor][: len(rows)]

    def _weights(self, rows: Sequence[Example]) -> np.ndarray:
        """Every class counts alike, unless the class priors are known."""
        truth = truth_of(rows, self.splits.labels)
        priors = np.array(list(self.priors.values()))[truth] if self.priors else 1
        return class_weights(truth) * priors

    # The result.

    def baselines(self, winner: Predictor) -> Baselines:
        *_, reported = self.reported_rows.values()
        ladder = self.ladder | {"majority": Majority(self.prompt(""), self.splits.labels, reported)}
        return {key: partial(ladder.__getitem__, key) for key in ladder}

    def doubts(self, evaluation: Evaluation) -> list[str]:
        said = {dict(record)["prediction"] for record in evaluation.records}
        found = super().doubts(evaluation)
        if "" in said:
            found.append(f"For some {evaluation.split} rows the reply named no label, which counts as wrong.")
        if never := sorted({row.label for row in self.reported_rows[evaluation.split]} - said):
            found.append(f"The request never predicts {listed(never)} on {evaluation.split}.")
        return found

    def finish(self, winner: Predictor) -> tuple[Predictor, list[str]]:
        *_, split = self.reported_rows
        why = "" if self.deadline.left_out or len(self.ladder) == 1 else ", because no stage helped"
        notes = [f"Kept your prompt{why}."] * (winner is self.ladder["init"]) + self._notes
        with self.deadline.attempt(None):
            own = self.evaluate(self.ladder["init"], split).records
            if silent := sum(not dict(record)["prediction"] for record in own):
                notes.append(
                    f"With your messages, {silent:,} of {len(own):,} replies named no label in their first "
                    f"{self.question.max_new_tokens} tokens. task.max_new_tokens allows more."
                )
            plain = percent(self.evaluate(self.best_plain, split).metrics.scores["accuracy"])
            notes.append(f"`export --format messages` prints messages that need no bias, and get {plain}.")
        longest = max(_messages(winner), _messages(self.best_plain), key=len)
        return winner, notes + shown_rows_note(self.own.messages, longest)

    def exported(self, predictor: Predictor) -> dict[str, Any]:
        ids = predictor.ids if isinstance(predictor, BiasedReply) else {}
        fields = {
            "messages": _messages(predictor),
            "plain_messages": _messages(self.best_plain),
            "tokens": ids,
            "fields": self.lm.request_fields(1 if ids else self.question.max_new_tokens),
        }
        return super().exported(predictor) | {"conversation": fields}


def _messages(predictor: Predictor) -> Messages:
    assert isinstance(predictor.prompt, ChatPrompt)
    return predictor.prompt.conversation.messages
