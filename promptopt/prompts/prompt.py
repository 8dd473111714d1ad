"""A prompt as a value, and how it turns a row into the task LM's input."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from promptopt.data.examples import Example
from promptopt.models.interface import Input, Segment
from promptopt.prompts.template import Part, Template


class PromptSource(Protocol):
    """Whatever gives each row its prompt: a fixed `Prompt`, or a policy that writes one for each input."""

    @property
    def text(self) -> str:
        """The prompt's words or, where they vary from row to row, a name for the source."""

    @property
    def template(self) -> Template: ...

    def for_rows(self, rows: Sequence[Example]) -> list["Prompt"]: ...

    def exported(self) -> dict[str, Any]:
        """The fields that an export needs for this source, beside its text and its template."""


@dataclass(frozen=True)
class Prompt:
    """The words that the search learns, with the template that places them beside the text and the answer."""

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
    """A template's parts as an input. A slot takes its entry in `fills`, or else the row's field of that name."""
    found = []
    for is_slot, text in parts:
        if is_slot:
            found += fills.get(text) or [Segment("text", row.fields[text])]
        else:
            found.append(Segment("template", text))
    return tuple(found)
