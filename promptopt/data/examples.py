"""What loading gives: examples, their splits, and remarks for the user with the wording that those share."""

import hashlib
import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

log = logging.getLogger(__name__)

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
        """This is its one label or, in a task with several a row, those that `reference` lists."""
        return [self.label] if self.label else list(filter(None, self.reference.split(JOINER)))

    @property
    def size(self) -> int:
        """This is the number of characters in its texts."""
        return sum(map(len, self.fields.values()))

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


@dataclass(frozen=True)
class Remarks:
    """The notes and warnings that reading has gathered so far."""

    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Loaded:
    """A run's splits, the column that filled each slot, and what to tell the user about reading them."""

    splits: Splits
    columns: dict[str, str]
    notes: list[str]
    warnings: list[str]
    label_column: str | None = None
    kind: str | None = None  # the kind of task that the data calls for, if that is not the one in the settings

    def announce(self) -> None:
        for note in self.notes:
            log.info(note)
        for warning in self.warnings:
            log.warning(warning)


def fingerprint(examples: Sequence[Example]) -> str:
    """Return a hash of the texts and labels, whatever file format they came in."""
    rows = (json.dumps([sorted(each.fields.items()), each.label or each.reference]) for each in examples)
    return hashlib.sha256("".join(rows).encode()).hexdigest()


def split_of(name: str) -> str | None:
    """Return the split that a name such as `Validation` or `training` means, if any."""
    return next((key for key, names in SPLIT_NAMES.items() if name.strip().lower().removesuffix("ing") in names), None)


def quoted(text: str, width: int = 50) -> str:
    return repr(text if len(text) <= width else text[: width - 3] + "...")


def listed(items: Sequence[object], most: int = 8) -> str:
    """Return the first few items, with texts in quotes so that stray spaces show."""
    shown = ", ".join(quoted(item) if isinstance(item, str) else str(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def counted(count: int, one: str, many: str | None = None) -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"
