"""Labelled rows become examples in a chat: a user's turn with the text, and an assistant's turn with its answer."""

from collections.abc import Callable, Sequence

import numpy as np

from promptopt.data.examples import Example, counted
from promptopt.errors import UserError
from promptopt.models.chat import ChatLM, Messages
from promptopt.prompts.messages import SLOT, Conversation, with_turns
from promptopt.search.sampling import balanced, by_class, seeded

# Examples must leave room for this fraction of the texts, and for this many more tokens, such as learned words.
FITTING = 0.98
SPARE_TOKENS = 48
# They are drawn from this fraction of each class's rows, the shortest.
SHORTER = 2 / 3
# The examples may take this share of the time that is left, and each of their rounds this share of the tokens.
EXAMPLES_SHARE = 0.4


def has_room(lm: ChatLM, conversation: Conversation, tokens: int, text: str = "") -> bool:
    try:
        return not lm.is_cut(conversation.opening_with("a").render(Example({"text": text + " a" * tokens}, "")))
    except UserError:
        return False


def checked_conversation(lm: ChatLM, messages: Messages, learned_tokens: int) -> Conversation:
    conversation = Conversation.of(lm, messages)
    if not has_room(lm, conversation, learned_tokens):
        raise UserError(
            f"The messages leave no room for the text within {lm.max_length:,} tokens. "
            "Shorten them, or raise task_lm.max_length."
        )
    return conversation


def example_sets(
    lm: ChatLM,
    messages: Messages,
    rows: Sequence[Example],
    answer: Callable[[Example], str],
    count: int,
    shots: int,
    seed: int,
) -> dict[Conversation, list[Example]]:
    """Draw `count` class-balanced sets of examples. Each is at most half of the rows, and as large as fits.

    In every other set the classes take turns. The rest are shuffled, since a small model may copy that pattern.
    """
    # An example can only imitate a message of the user's.
    if not rows or next(each for each in messages if SLOT in each["content"])["role"] != "user":
        return {}
    long = sorted((row.fields["text"] for row in rows), key=len)[int(FITTING * len(rows))]
    marks = [SLOT, *lm.control_texts()]
    rows = [row for row in rows if not any(mark in row.fields["text"] + answer(row) for mark in marks)]
    shorter = []
    for members in by_class(rows, seed):
        longest = np.quantile([len(row.fields["text"]) for row in members], SHORTER)
        shorter += [row for row in members if len(row.fields["text"]) <= longest]
    sets = {}
    for number in range(count):
        drawn = balanced(shorter, count * seed + number)[: min(shots, len(rows) // 2)]
        while drawn:
            ordered = seeded(seed, "turns", number).sample(drawn, len(drawn)) if number % 2 else drawn
            shown = Conversation.of(lm, with_turns(messages, [(row.fields["text"], answer(row)) for row in ordered]))
            if has_room(lm, shown, SPARE_TOKENS, long):
                sets[shown] = drawn
                break
            drawn.pop()
    return sets


def shown_rows_note(own: Messages, exported: Messages) -> list[str]:
    """Return a note for the result if the exported messages hold some of the user's rows."""
    rows = (len(exported) - len(own)) // 2
    return [f"An export shows {counted(rows, 'row')} of yours. prompt.shots=0 keeps them out."] if rows else []
