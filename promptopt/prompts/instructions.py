"""A model writes an instruction from a brief. The labels and the demonstrations then follow its sentences."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from textwrap import shorten
from typing import NamedTuple

# A brief shows at most this much of an example's text.
SHOWN_CHARACTERS = 140
# The policy's reply is made to begin in this way, so that it goes straight to the instruction.
OPENING = 'Here is the instruction:\n\n"'
_SENTENCES = re.compile(r".*[.?!。]['\")]?(?=\s|$)", re.DOTALL)


class Shown(NamedTuple):
    """A brief shows this example. `said` is its wrong answer under the current instruction, if that is known."""

    text: str
    answer: str
    said: str = ""


@dataclass(frozen=True)
class Brief:
    """A brief is what the writer of an instruction is told."""

    description: str | None
    current: str | None
    labels: Sequence[str]
    examples: Sequence[Shown] = ()
    mistakes: Sequence[Shown] = ()

    def text(self) -> str:
        given = "Text" if self.labels else "Input"
        wanted = "Label" if self.labels else "Output"

        def listed(title: str, rows: Sequence[Shown]) -> str:
            blocks = (
                f"{given}: {_short(text)}\n{wanted}: {_short(answer)}" + (f" (not {said})" if said else "")
                for text, answer, said in rows
            )
            return "\n\n".join([title, *blocks]) if rows else ""

        goal = "choose the label of any such text" if self.labels else "write the output for any such input"
        parts = [
            f"The task: {self.description}" if self.description not in (None, self.current) else "",
            f"The labels are {either(self.labels, 'and')}." if self.labels else "",
            listed("Here are examples of the task.", self.examples),
            f'The current instruction is: "{self.current}"' if self.current else "",
            listed("It gets these examples wrong.", self.mistakes),
            f"Write {'a better' if self.current else 'an'} instruction of one or two sentences, "
            f"which tells an assistant how to {goal}.",
        ]
        return "\n\n".join(filter(None, parts))

    def shorter(self) -> "Brief | None":
        """Return the brief with one part less, or None if only the description and the request are left."""
        if self.examples or self.mistakes:
            fewer = "examples" if len(self.examples) >= len(self.mistakes) else "mistakes"
            return replace(self, **{fewer: getattr(self, fewer)[:-1]})
        if self.labels[2:]:
            return replace(self, labels=self.labels[:-1])
        return replace(self, current=None) if self.current else None


@dataclass(frozen=True)
class Parts:
    """The labels, and `shots` of the demonstrations, follow the policy's own sentences in a prompt."""

    labels: Sequence[str] = ()
    demonstrations: Sequence[str] = ()
    shots: int = 0
    # A line for each label that has a description.
    glossary: str = ""

    def joined(self, sentences: str, labels: Sequence[int], demonstrations: Sequence[int]) -> str:
        """Add the labels and the demonstrations in these orders. Sentences that name every label need no list."""
        named = all(re.search(rf"(?<!\w){re.escape(label)}(?!\w)", sentences, re.I) for label in self.labels)
        closing = "" if named else f"Answer with only {either([self.labels[i] for i in labels], 'or')}."
        return "\n\n".join(
            [f"{sentences} {closing}".strip() + self.glossary, *(self.demonstrations[i] for i in demonstrations)]
        )

    def around(self, sentences: str) -> str:
        """Add the labels and the demonstrations as they come."""
        return self.joined(sentences, range(len(self.labels)), range(self.shots))

    def sentences(self, prompt: str) -> str:
        """This is the inverse of `joined`."""
        for demonstration in sorted(self.demonstrations, key=len, reverse=True):
            prompt = prompt.replace(f"\n\n{demonstration}", "")
        prompt = prompt.removesuffix(self.glossary)
        return (prompt.rpartition(" Answer with only ")[0] if self.labels else "") or prompt


def whole_sentences(text: str) -> str:
    """Put a written instruction on one line, without quotes around it or a last sentence that was cut off."""
    found = _SENTENCES.match(" ".join(text.split()).strip('"“”'))
    return found[0] if found else ""


def either(words: Sequence[str], conjunction: str) -> str:
    return f"{', '.join(words[:-1])} {conjunction} {words[-1]}" if words[1:] else "".join(words)


def _short(text: str) -> str:
    short = shorten(text[: 2 * SHOWN_CHARACTERS], SHOWN_CHARACTERS, placeholder="…")
    return text[:SHOWN_CHARACTERS] if short == "…" else short
