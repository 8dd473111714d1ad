"""Templates: where the user's text, the prompt and the answer stand."""

import re
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from promptopt.errors import UserError

# Braces around anything but a name are ordinary text.
_SLOT = re.compile(r"\{([^\W\d][\w .-]*)\}")


class Part(NamedTuple):
    """A slot or a stretch of literal text."""

    is_slot: bool
    text: str  # a slot's name, or literal text


@dataclass(frozen=True)
class Template:
    """Literal text, with slots for the row's fields, the `{prompt}` and the answer, which is `{mask}`."""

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
        """The slots that the data fills."""
        return list(dict.fromkeys(p.text for p in self.parts if p.is_slot and p.text not in ("prompt", "mask")))

    @property
    def stop(self) -> str:
        """What ends a generated answer: the text after it, the quote that it opens with, or a line break."""
        before, _, after = self.text().partition("{mask}")
        return after.strip(" ") or ('"' if before.endswith('"') and before.count('"') % 2 else "\n")

    def for_causal(self) -> "Template":
        """Without the text after the answer, which a causal model never sees."""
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
        """The parts to use with this prompt. An empty prompt takes its slot and one neighbouring space away."""
        if prompt:
            return self.parts
        at = self.parts.index(Part(True, "prompt"))
        before, after = list(self.parts[:at]), list(self.parts[at + 1 :])
        if before and not before[-1].is_slot and before[-1].text.endswith(" "):
            before[-1] = Part(False, before[-1].text[:-1])
        elif after and not after[0].is_slot:
            after[0] = Part(False, after[0].text.removeprefix(" "))
        return tuple(part for part in before + after if part.text)

    def text(self, prompt: str | None = None) -> str:
        """The template as a string, with the prompt filled in if there is one."""
        parts = self.parts if prompt is None else self.around(prompt)
        fills = {} if prompt is None else {"prompt": prompt}
        return "".join(fills.get(text, f"{{{text}}}") if is_slot else text for is_slot, text in parts)
