"""Labelled examples, and the splits that a run works on."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

SPLIT_NAMES = {"train": ("train",), "dev": ("dev", "validation", "valid", "val"), "test": ("test",)}
JOINER = "; "


@dataclass(frozen=True)
class Example:
    """One row. `fields` holds the user's text for each slot of the template, such as `text`."""

    fields: Mapping[str, str]
    label: str
    reference: str = ""  # in generation, the output that is wanted, if it is known; the label is then empty

    @property
    def labels(self) -> list[str]:
        """Its one label or, in a task with several a row, those that `reference` lists."""
        return [self.label] if self.label else list(filter(None, self.reference.split(JOINER)))

    def text(self, slots: Sequence[str]) -> str:
        return " ".join(self.fields[slot] for slot in slots)


@dataclass(frozen=True)
class Splits:
    """The examples of a run. Test may be empty. Train has every label, unless there are unlabelled rows."""

    train: Sequence[Example]
    dev: Sequence[Example]
    test: Sequence[Example]
    labels: Sequence[str]
    styles: Mapping[str, Sequence[Example]] = field(default_factory=dict)  # train and dev rows for a style judge
    unlabelled: Sequence[Example] = ()  # texts without a label, none of which is a text of dev or test
    test_was_drawn: bool = False  # whether test is a share of the training file, which the user gave to learn from


def fingerprint(examples: Sequence[Example]) -> str:
    """A hash of the texts and labels, whatever file format they came in."""
    rows = (json.dumps([sorted(each.fields.items()), each.label or each.reference]) for each in examples)
    return hashlib.sha256("".join(rows).encode()).hexdigest()


def split_of(name: str) -> str | None:
    """The split that a name such as `Validation` or `training` means, if any."""
    return next((key for key, names in SPLIT_NAMES.items() if name.strip().lower().removesuffix("ing") in names), None)
