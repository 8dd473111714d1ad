"""The user's rules for a prompt's words."""

import re
from collections.abc import Sequence

from promptopt.errors import UserError
from promptopt.settings import PromptSettings


class Wording:
    """The words that a prompt must and must not hold. They match as whole words, in any case."""

    def __init__(self, settings: PromptSettings) -> None:
        self.settings = settings
        self.required = [word.strip() for word in settings.required or []]
        self._banned = _any_of(settings.banned or [])

    def check(self) -> None:
        if clash := self._banned.search(" ".join(self.required)):
            raise UserError(f"{clash[0]!r} is in prompt.required, but prompt.banned forbids it.")
        init = self.settings.init
        lines = (init or "").split() if self.settings.is_instruction else [init or ""]
        if not all(text.isprintable() for text in [*lines, *self.required]):
            raise UserError("prompt.init and prompt.required must be printable text, with no tabs or line breaks.")
        if init is not None and self.enforce(init) != init:
            raise UserError(
                f"prompt.init is {init!r}, which has a word of prompt.banned or lacks one of prompt.required. "
                f"{self.enforce(init)!r} would do."
            )

    def bans(self, text: str) -> bool:
        return self._banned.search(text) is not None

    def enforce(self, prompt: str) -> str:
        """Banned tokens are never sampled, but several may still spell a banned word or phrase, which then goes.

        A required word that the policy did not write goes in front.
        """
        while self.bans(prompt):
            prompt = " ".join(self._banned.sub("", prompt).split())
        missing = [word for word in self.required if not _any_of([word]).search(prompt)]
        if not missing:
            return prompt
        completed = " ".join([*missing, *prompt.split()])
        return " ".join(self.required) if self.bans(completed) else completed


def _any_of(phrases: Sequence[str]) -> re.Pattern[str]:
    patterns = [r"\s+".join(map(re.escape, phrase.split())) for phrase in phrases]
    return re.compile(rf"(?<!\w)(?:{'|'.join(patterns) or '(?!)'})(?!\w)", re.IGNORECASE)
