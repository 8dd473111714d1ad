"""Labelled examples, and the splits that a run works on."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Example:
    """One row. `fields` holds the user's text for each slot of the template, such as `text`."""

    fields: Mapping[str, str]
    label: str
    # In generation, the output that is wanted, if it is known. The label is then empty.
    reference: str = ""

    def text(self, slots: Sequence[str]) -> str:
        return " ".join(self.fields[slot] for slot in slots)


@dataclass(frozen=True)
class Splits:
    """The examples of a run. Train and dev are never empty, and train has every label. Test may be empty."""

    train: Sequence[Example]
    dev: Sequence[Example]
    test: Sequence[Example]
    labels: Sequence[str]
    # For fitting a style judge: `train` and `dev` examples, labelled by style.
    styles: Mapping[str, Sequence[Example]] = field(default_factory=dict)
    # Texts without a label, for training. None of them is a text of dev or test.
    unlabelled: Sequence[Example] = ()


def fingerprint(examples: Sequence[Example]) -> str:
    """A hash of the texts and labels, whatever file format they came in."""
    digest = hashlib.sha256()
    for example in examples:
        digest.update(json.dumps([sorted(example.fields.items()), example.label or example.reference]).encode())
    return digest.hexdigest()
