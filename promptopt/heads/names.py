"""What the readers are told about the labels: their names, their descriptions and a question made from both."""

import re
from collections.abc import Mapping

from promptopt.prompts.instructions import either
from promptopt.prompts.prompt import LabelWords

# A name such as `0`, `B` or `CAT_7` says nothing, so the start of its description takes its place.
_CODE = re.compile(r"\W*(\w|[^\W\d]*[\s_.-]?\d+)\W*", re.ASCII)
DESCRIPTION_WORDS = 8
DESCRIPTION_CHARACTERS = 48
# A question lists the labels only up to this many, and up to this length.
LISTED_LABELS = 12
LISTED_CHARACTERS = 600
OPEN_QUESTION = "What is this about?"
# An entailment model's hypothesis is this, and then the label.
HYPOTHESIS = "This example is"
HYPOTHESIS_CHARACTERS = 200


class Names:
    """For each label, the `words` that a model may answer with, and the `meanings` that an embedder compares."""

    def __init__(self, given: LabelWords, descriptions: Mapping[str, str]) -> None:
        self.labels = list(given)
        self._descriptions = descriptions
        spoken = {label: [word.replace("_", " ") for word in own] for label, own in given.items()}
        self._names = {label: [word for word in own if not _CODE.fullmatch(word)] for label, own in spoken.items()}
        self.words = dict(spoken)
        self.meanings = dict(spoken)
        for label, text in descriptions.items():
            start = " " + " ".join(text.split()[:DESCRIPTION_WORDS])[:DESCRIPTION_CHARACTERS]
            self.words[label] = self._names[label] or [start]
            self.meanings[label] = [*self._names[label], text]

    @property
    def are_meaningful(self) -> bool:
        return all(self._names[label] or label in self._descriptions for label in self.labels)

    def question(self) -> str:
        if self.are_meaningful and len(self.labels) <= LISTED_LABELS:
            for options in (self._described("{} ({})"), [own[0].strip() for own in self.words.values()]):
                if len(listed := either(options, "or")) <= LISTED_CHARACTERS:
                    return f"Which fits best: {listed}?"
        return OPEN_QUESTION

    def claims(self) -> list[str]:
        """For each label, what ends the hypothesis."""
        return [text[:HYPOTHESIS_CHARACTERS] for text in self._described("{}: {}")]

    def _described(self, form: str) -> list[str]:
        found = []
        for label in self.labels:
            name = self.words[label][0].strip()
            text = self._descriptions.get(label, "").rstrip(".")
            found.append(form.format(name, text) if text and self._names[label] else text or name)
        return found
