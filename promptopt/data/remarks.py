"""What reading the data has to tell the user, and the wording that its messages share."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Remarks:
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def quoted(text: str, width: int = 50) -> str:
    return repr(text if len(text) <= width else text[: width - 3] + "...")


def listed(items: Sequence[object], most: int = 8) -> str:
    """The first few items, with texts in quotes so that stray spaces show."""
    shown = ", ".join(quoted(item) if isinstance(item, str) else str(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
