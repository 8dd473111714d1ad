"""Labelled examples, and the splits that a run works on."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Example:
    """One row. `fields` holds the user's text for each slot of the template, such as `text`."""

    fields: Mapping[str, str]
    label: str


@dataclass(frozen=True)
class Splits:
    """Train and dev are never empty, and train has every label. Test is empty when there is none."""

    train: Sequence[Example]
    dev: Sequence[Example]
    test: Sequence[Example]
    labels: Sequence[str]


def fingerprint(examples: Sequence[Example]) -> str:
    """A hash of the texts and labels, whatever file format they came in."""
    digest = hashlib.sha256()
    for example in examples:
        digest.update(json.dumps([sorted(example.fields.items()), example.label]).encode())
    return digest.hexdigest()
