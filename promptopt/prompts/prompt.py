"""A template places a prompt beside a row's text, and a verbalizer reads the answer."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple, Protocol

import numpy as np

from promptopt.data.examples import Example
from promptopt.errors import UserError
from promptopt.models.model import Input, Segment

# Braces around anything but a name are ordinary text.
_SLOT = re.compile(r"\{([^\W\d][\w .-]*)\}")


class Part(NamedTuple):
    """A part of a template is a slot or a stretch of literal text."""

    is_slot: bool
    text: str  # a slot's name, or literal text


@dataclass(frozen=True)
class Template:
    """A template is literal text, with slots for the row's fields, the `{prompt}` and the answer, which is `{mask}`."""

    parts: tuple[Part, ...]

    @staticmethod
    def unchecked(source: str) -> "Template":
        return Template(tuple(Part(i % 2 == 1, text) for i, text in enumerate(_SLOT.split(source)) if text))

    @staticmethod
    def parse(source: str, generating: bool = False) -> "Template":
        """A template for generation may leave out `{mask}`, which then comes last, and may do without data."""
        template = Template.unchecked(source + "{mask}" if generating and "{mask}" not in source else source)
        if not (template.slots or generating) or any(
            template.parts.count(Part(True, name)) != 1 for name in ("prompt", "mask")
        ):
            raise UserError(
                f"task.template is {source!r}, but it needs one {{prompt}}, one {{mask}} for the answer, and "
                "{text} or another column's name. For example: '{text} {prompt} {mask} .'"
            )
        return template

    @property
    def slots(self) -> list[str]:
        """The data fills these slots."""
        return list(dict.fromkeys(p.text for p in self.parts if p.is_slot and p.text not in ("prompt", "mask")))

    @property
    def stop(self) -> str:
        """A generated answer ends at the text after it, the quote that it opens with, or a line break."""
        before, _, after = self.text().partition("{mask}")
        return after.strip(" ") or ('"' if before.endswith('"') and before.count('"') % 2 else "\n")

    def for_causal(self) -> "Template":
        """Drop the text after the answer, which a causal model never sees."""
        end = self.parts.index(Part(True, "mask")) + 1
        if late := [part.text for part in self.parts[end:] if part.is_slot]:
            raise UserError(
                f"task.template has {{{late[0]}}} after {{mask}}, where a causal model cannot see it. "
                "Put {mask} last, as in '{text} {prompt} {mask}'."
            )
        return Template(self.parts[:end])

    def before_answer(self) -> "Template":
        return Template(tuple(takewhile(Part(True, "mask").__ne__, self.parts)))

    def around(self, prompt: str) -> tuple[Part, ...]:
        """Return the parts to use with this prompt. An empty prompt takes its slot and one neighbouring space away."""
        if prompt:
            return self.parts
        at = self.parts.index(Part(True, "prompt"))
        before = list(self.parts[:at])
        after = list(self.parts[at + 1 :])
        if before and not before[-1].is_slot and before[-1].text.endswith(" "):
            before[-1] = Part(False, before[-1].text[:-1])
        elif after and not after[0].is_slot:
            after[0] = Part(False, after[0].text.removeprefix(" "))
        return tuple(part for part in before + after if part.text)

    def text(self, prompt: str | None = None) -> str:
        """Write the template as a string, with the prompt filled in if there is one."""
        parts = self.parts if prompt is None else self.around(prompt)
        fills = {} if prompt is None else {"prompt": prompt}
        return "".join(fills.get(text, f"{{{text}}}") if is_slot else text for is_slot, text in parts)


class PromptSource(Protocol):
    """A source gives each row its prompt. It is a fixed `Prompt`, or a policy that writes one for each input."""

    @property
    def text(self) -> str:
        """This is the prompt's words or, where they vary from row to row, a name for the source."""

    @property
    def template(self) -> Template: ...

    def for_rows(self, rows: Sequence[Example]) -> list["Prompt"]: ...

    def exported(self) -> dict[str, Any]:
        """Return the fields that an export needs for this source, beside its text and its template."""


@dataclass(frozen=True)
class Prompt:
    """A prompt is the words that the search learns, with the template that places them."""

    text: str
    template: Template

    def for_rows(self, rows: Sequence[Example]) -> list["Prompt"]:
        return [self] * len(rows)

    def exported(self) -> dict[str, Any]:
        return {}

    def render(self, row: Example) -> Input:
        fills = {"prompt": [Segment("prompt", self.text)], "mask": [Segment("answer")]}
        return segments(self.template.around(self.text), row, fills)


Pair = tuple[Prompt, Example]


def paired(source: PromptSource, rows: Sequence[Example]) -> list[Pair]:
    return list(zip(source.for_rows(rows), rows, strict=True))


def segments(parts: Sequence[Part], row: Example, fills: Mapping[str, list[Segment]]) -> Input:
    """Turn a template's parts into an input. A slot takes its entry in `fills`, or else the row's field."""
    found = []
    for is_slot, text in parts:
        if is_slot:
            found += fills.get(text) or [Segment("text", row.fields[text])]
        else:
            found.append(Segment("template", text))
    return tuple(found)


# For each label, in order, the exact strings that are scored.
LabelWords = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Verbalizer:
    """A verbalizer has each label's words, and the offsets that calibration adds to the labels' scores."""

    words: LabelWords
    offsets: dict[str, float] | None = None

    def adjust(self, scores: np.ndarray) -> np.ndarray:
        return scores if self.offsets is None else scores + [self.offsets[label] for label in self.words]


def listed_words(words: LabelWords) -> dict[str, list[str]]:
    """Return label words in the form in which they are stored."""
    return {label: list(synonyms) for label, synonyms in words.items()}


_OWN_SLOTS = (Part(True, "prompt"), Part(True, "mask"))
_CAUSAL = ("{text} {prompt} {mask}", "{prompt} {text} {mask}")
_MASKED = (
    "{text} {prompt} {mask} .",
    "{prompt} {mask} : {text}",
    "{mask} {prompt} {text}",
    "{text} {mask} {prompt}",
    "{prompt} {text} {mask} .",
)


def layouts(template: Template, causal: bool) -> list[Template]:
    """List the template itself, then its texts with the prompt and the answer in each usual place."""
    places = [i for i, part in enumerate(template.parts) if part.is_slot and part not in _OWN_SLOTS]
    span = template.parts[places[0] : places[-1] + 1]
    if any(part in span for part in _OWN_SLOTS):
        texts = " ".join(f"{{{slot}}}" for slot in template.slots)
    else:
        texts = Template(span).text()
    others = (Template.parse(layout.replace("{text}", texts)) for layout in (_CAUSAL if causal else _MASKED))
    return list(dict.fromkeys([template, *others]))


def demonstration(template: Template, fields: dict[str, str], answer: str) -> str:
    """Lay out a row with its answer, as the template lays out the row that is asked about."""
    at = template.parts.index(Part(True, "prompt"))
    if any(part.is_slot for part in template.parts[:at]):
        raise UserError("With prompt.shots, task.template must have {prompt} before the text, as the default has.")
    fills = {**fields, "mask": answer}
    return "".join(fills[text] if is_slot else text for is_slot, text in template.parts[at + 1 :]).strip()
