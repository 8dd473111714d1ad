"""Classification by a chat model: the user's messages gain examples, a logit bias, and words that open the reply."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from promptopt.data.examples import Example, Splits, listed
from promptopt.data.labels import descriptions
from promptopt.data.sameness import unseen
from promptopt.errors import UserError
from promptopt.heads.pseudo_labels import priors_in_use
from promptopt.models.local import LocalLM
from promptopt.models.model import TaskLM
from promptopt.predictor import Evaluation, Predictor
from promptopt.pretrained import around_messages
from promptopt.prompts.messages import SLOT, TEMPLATE, ChatPrompt, Conversation, Messages, default_messages, with_turns
from promptopt.prompts.prompt import LabelWords, PromptSource, paired
from promptopt.prompts.words import Vocabulary, Wording, is_plain_word
from promptopt.runs.formatting import counted, percent
from promptopt.search.evaluator import Objective
from promptopt.search.sampling import balanced
from promptopt.search.state import Choices
from promptopt.settings import Settings
from promptopt.tasks.classifiers import LabelPredictor, Majority, ReplyClassifier, WordClassifier
from promptopt.tasks.labels import LabelTask
from promptopt.tasks.rewards import LabelReward, balanced_reward, class_weights, truth_of
from promptopt.tasks.task import Baselines, Workload
from promptopt.tasks.verbalizers import LabelScores, calibrated, reply_words

log = logging.getLogger(__name__)

# This many random sets of examples are tried, each on this many rows.
EXAMPLE_SETS = 6
TRIED_ON = 24
# The bias is fitted on this many rows, or on two a class. At most this many others judge whether a stage helps.
BIAS_ROWS = 64
JUDGED_ON = 80
# Examples must leave room for a text of this many tokens.
TEXT_ROOM = 64
# The policy starts among the commonest words, with half of its probability on this opening.
COMMON_WORDS = 1000
FIRST_OPENING = "for this text is"
# A small chat model's scores lie close together, so the reward spreads them by this factor.
SHARPNESS = 2.0


def conversation(lm: TaskLM, messages: Messages) -> Conversation:
    if not (isinstance(lm, LocalLM) and lm.can.chat):
        raise UserError(f"{lm.name} is no local chat model. Try task_lm=smollm2-instruct, or another prompt.style.")
    lm.take_whole_chats()
    return Conversation.of(messages, partial(around_messages, lm.source.tokenizer))


class ChatTask(LabelTask):
    """Each stage is kept only if it helps on rows that did not choose it."""

    lm: LocalLM
    stages_classify = True
    subject = "the request"
    equals = ("examples", "bias")
    advice = "Try task.descriptions, data.unlabelled, a larger budget or a larger task_lm."
    template = TEMPLATE

    def __init__(self, settings: Settings, splits: Splits, pins: Mapping[str, str], show_progress: bool) -> None:
        task = settings.task
        self.given = reply_words(task, splits.labels)
        self.names = {label: own[0] for label, own in self.given.items()}
        # From here on the system prompt is in the messages, and `prompt` is about the opening words.
        request = settings.prompt.init or task.description
        messages = task.messages or default_messages(request, self.names, descriptions(task, splits.labels))
        changed = {
            "task": task.model_copy(update={"messages": messages, "manual": None}),
            "prompt": settings.prompt.model_copy(update={"init": None}),
        }
        super().__init__(settings.model_copy(update=changed), splits, pins, show_progress)
        # The request's messages gain examples, and `own` stays as the user wrote it.
        self.conversation = self.own = conversation(self.lm, messages)
        self.question = self.reply_question()
        self.replies = self._one_token_replies()
        if not self._has_room(self._showing([], self.replies), 1):
            raise UserError(
                f"The messages leave no room for the text within {self.lm.max_length:,} tokens. "
                "Shorten them, or raise task_lm.max_length."
            )
        # These are the predictors of the stages by their keys in result.json, and the best of them so far.
        self.ladder: dict[str, LabelPredictor] = {"init": self.by_reply(self.own)}
        self.best = self.best_plain = self.ladder["init"]
        self.priors: Mapping[str, float] | None = None
        self._judges: list[Example] = []
        self._accuracies: dict[LabelPredictor, float] = {}

    def workload(self) -> Workload:
        return Workload(4 * len(self.splits.test or self.splits.dev))

    def prompt(self, text: str) -> ChatPrompt:
        return self.conversation.opening_with(text)

    def by_reply(self, messages: Conversation) -> LabelPredictor:
        return ReplyClassifier(messages.opening_with(""), self.splits.labels, self.question)

    def with_bias(self, prompt: ChatPrompt) -> LabelPredictor:
        """The bias takes out the model's liking for a label, and then favours the commoner ones."""
        words = self._tokens(spaced=bool(prompt.text))
        rows = self.train[: max(BIAS_ROWS, 2 * len(words))]
        scores = LabelScores(self.lm, words)(paired(prompt, rows))
        return WordClassifier.of(prompt, self.lm, calibrated(words, scores, rows, self.priors))

    def stages(self) -> Iterator[tuple[str, Predictor | None]]:
        yield "your messages", self.best
        yield from super().stages()
        self.priors = priors_in_use(self.pool, self.settings.task, self.splits.labels)
        guessed = balanced(self.pseudo_labelled(), self.settings.seed)
        self._judges = self.dev[:JUDGED_ON] + guessed[: min(max(JUDGED_ON - len(self.dev), 0), len(guessed) // 3)]
        self.search_on([*self.splits.train, *unseen(guessed, self._judges)], [])
        self.conversation = self._showing([], self.replies)
        sets = self._example_sets()
        if sets:
            log.info("Trying %d sets of %s.", len(sets), counted(len(sets[0]), "example"))
            tried = unseen(self.train, list(chain(*sets)))[:TRIED_ON] or self.train[:TRIED_ON]
            plain = [self.by_reply(self._showing(rows, self.names)) for rows in sets]
            self.ladder["examples"] = max(plain, key=lambda each: self._accuracy(each, tried))
            self.best = self.best_plain = self._better(self.best, self.ladder["examples"])
            yield "the examples", self.best

        log.info("Fitting a bias for each label.")
        self.ladder["bias"] = self.with_bias(self.prompt(""))
        if sets:
            objective = self._objective(spaced=False)
            prompts = [self._showing(rows, self.replies).opening_with("") for rows in sets]
            chosen = int(self.evaluator.rewards(objective, prompts, tried).argmax())
            self.search_on(unseen(self.searched, sets[chosen]) or self.searched, [])
            with_examples = self.with_bias(prompts[chosen])
            if self._better(self.ladder["bias"], with_examples) is with_examples:
                self.ladder["bias"] = with_examples
                self.conversation = prompts[chosen].conversation
        self.best = self._better(self.best, self.ladder["bias"])
        yield "the bias", self.best

    def set_up(self, choices: Choices | None) -> None:
        prompt = self.settings.prompt
        opening = Wording(prompt).enforce(" ".join(FIRST_OPENING.split()[-prompt.length :]))
        self.choices = choices or Choices(seeded=[opening] if opening and self.settings.search.propose else [])
        # The steps' scores are exact too. They only bypass the cache, since few of them would recur.
        self.objective = self._objective(spaced=True, in_steps=self.settings.search.estimate)
        self.exact_objective = self._objective(spaced=True)

    def propose(self) -> Vocabulary:
        words = list(self.shortlist.words)[: self.width(COMMON_WORDS)]
        return self.shortlist.favouring(Vocabulary(words), " " + FIRST_OPENING)

    def predictor(self, prompt: PromptSource) -> Predictor:
        return self.with_bias(self.prompt(prompt.text))

    def finalist(self, prompt: PromptSource) -> Predictor | None:
        return self.chosen.get(prompt)

    def choose(self, winner: PromptSource) -> PromptSource:
        if winner.text:
            self.best = self._better(self.best, self.with_bias(self.prompt(winner.text)))
        # The stages that lost gave many replies without a label, which say nothing of the result.
        self.lm.usage.unanswered = 0
        self.chosen = {self.best.prompt: self.best}
        return self.best.prompt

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
        self.lm.usage.unanswered = 0
        split = list(self.reported_rows)[-1]
        plain = percent(self.evaluate(self.best_plain, split).metrics.scores["accuracy"])
        notes = ["Kept your prompt, because no stage helped."] if winner is self.ladder["init"] else []
        notes.append("`promptopt export RUN --format request` prints the request that gets this score.")
        notes.append(f"`--format messages` prints messages that need no bias and no opening words, and get {plain}.")
        if shown := max(map(self._examples_in, (winner, self.best_plain))):
            notes.append(f"An export shows {counted(shown, 'row')} of yours. prompt.shots=0 keeps them out.")
        return winner, notes

    def exported(self, predictor: Predictor) -> dict[str, Any]:
        words = predictor.verbalizer.words if isinstance(predictor, WordClassifier) else {}
        fields = {
            "messages": self._messages(predictor),
            "plain_messages": self._messages(self.best_plain),
            "tokens": {label: self.lm.word_key(own[0])[0] for label, own in words.items()},
            "may_think": "enable_thinking" in self.lm.source.tokenizer.get_chat_template(),
        }
        return super().exported(predictor) | {"conversation": fields}

    def _messages(self, predictor: Predictor) -> Messages:
        assert isinstance(predictor.prompt, ChatPrompt)
        return predictor.prompt.conversation.messages

    def _examples_in(self, predictor: Predictor) -> int:
        """A request with a bias may have one turn more, which gives the labels other words."""
        has_legend = isinstance(predictor, WordClassifier) and self.replies != self.names
        return (len(self._messages(predictor)) - len(self.own.messages)) // 2 - has_legend

    def _one_token_replies(self) -> dict[str, str]:
        """A bias acts on one token. A label whose first is another's replies with a rarer word of it, or any word."""
        words = {label: re.findall(r"[^\W_]+", name) for label, name in self.names.items()}
        uses = Counter(word for own in words.values() for word in set(own))
        firsts = Counter(start for name in self.names.values() for start in self._starts(name))
        replies: dict[str, str] = {}
        taken: set[str] = set()
        for label, name in self.names.items():
            is_own = all(firsts[start] == 1 for start in self._starts(name))
            for word in chain([name] * is_own, sorted(words[label], key=uses.__getitem__), self._spare_words()):
                if (starts := self._starts(word)) and taken.isdisjoint(starts):
                    replies[label] = word
                    taken |= starts
                    break
            else:
                raise UserError(f"{self.lm.name} has too few words for these labels. Set prompt.style=instruction.")
        return replies

    def _spare_words(self) -> Iterator[str]:
        yield from (word.strip() for word in self.lm.whole_words() if is_plain_word(word) and len(word) > 4)

    def _first_token(self, word: str) -> str:
        return self.lm.encoder.decode([self.lm.encoder.words([word])[0][:1]])[0]

    def _starts(self, word: str) -> set[str]:
        """Return how the word starts, with and without a space before it. Nothing means that it cannot be a reply."""
        starts = [self._first_token(word), " " + self._first_token(" " + word).strip()]
        are_tokens = all(
            start.strip() and "\ufffd" not in start and self.lm.token_count(start) == 1 for start in starts
        )
        return {start.strip() for start in starts} if are_tokens else set()

    def _tokens(self, spaced: bool) -> LabelWords:
        """A label's word opens the reply without a space, and follows the opening words with one."""
        space = " " * spaced
        return {label: [space + self._first_token(space + word).strip()] for label, word in self.replies.items()}

    def _objective(self, spaced: bool, in_steps: bool = False) -> Objective:
        reward = LabelReward(balanced_reward(self.settings.search.objective), self.splits.labels, unbiased=1.0)
        question = LabelScores(self.lm, self._tokens(spaced), estimate=in_steps)
        return Objective(question, lambda scores, rows: reward(SHARPNESS * scores, rows), in_steps)

    def _example_sets(self) -> list[list[Example]]:
        """Draw class-balanced sets from the shorter rows. They are at most half of train, and as large as fit."""
        # An example can only imitate a message of the user's.
        if next(each for each in self.own.messages if SLOT in each["content"])["role"] != "user":
            return []
        # In a pasted request, such a mark would not stay text.
        marks = [SLOT, *map(str, self.lm.source.tokenizer.added_tokens_decoder.values())]
        rows = unseen(self.splits.train, self._judges)
        rows = [row for row in rows if not any(mark.strip() and mark in row.fields["text"] for mark in marks)]
        rows = balanced(sorted(rows, key=lambda row: len(row.fields["text"])), self.settings.seed)
        lengths = [[len(row.fields["text"]) for row in rows if row.label == label] for label in self.names]
        longest = {label: np.quantile(own, 2 / 3) for label, own in zip(self.names, lengths, strict=True) if own}
        shorter = [row for row in rows if len(row.fields["text"]) <= longest[row.label]]
        size = min(self.settings.prompt.shots, len(rows) // 2)
        wordings = (self.names, self.replies)
        sets = []
        for number in range(EXAMPLE_SETS):
            drawn = balanced(shorter, self.settings.seed + number + 1)[:size]
            while drawn and not all(self._has_room(self._showing(drawn, x), TEXT_ROOM) for x in wordings):
                drawn.pop()
            sets.append(drawn)
        return [each for each in sets if each]

    def _showing(self, rows: Sequence[Example], replies: Mapping[str, str]) -> Conversation:
        others = [f"{reply} for {self.names[label]}" for label, reply in replies.items() if reply != self.names[label]]
        legend = f"Reply {', '.join(others)}." if others else ""
        turns = [(row.fields["text"], replies[row.label]) for row in rows]
        return conversation(self.lm, with_turns(self.own.messages, turns, legend))

    def _has_room(self, messages: Conversation, text_tokens: int) -> bool:
        prompt = messages.opening_with(" ".join(["a"] * self.settings.prompt.length))
        try:
            return not self.lm.is_cut(prompt.render(Example({"text": " a" * text_tokens}, "")))
        except UserError:
            return False

    def _accuracy(self, predictor: LabelPredictor, rows: Sequence[Example]) -> float:
        """Every class counts alike, unless the class priors are known."""
        truth = truth_of(rows, self.splits.labels)
        priors = self.priors
        weights = class_weights(truth) * (np.array(list(priors.values()))[truth] if priors else 1)
        return float(weights @ (predictor.decide(predictor.probabilities(rows)) == truth))

    def _better(self, old: LabelPredictor, new: LabelPredictor) -> LabelPredictor:
        for each in {old, new} - self._accuracies.keys():
            self._accuracies[each] = self._accuracy(each, self._judges)
        return new if self._accuracies[new] > self._accuracies[old] else old
