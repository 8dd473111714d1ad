"""What reading the data has to tell the user, and the wording that its messages share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from promptopt.errors import UserError


@dataclass(frozen=True)
class Remarks:
    """The notes and warnings that reading has gathered so far."""

    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@contextmanager
def explained(problem: str, fix: str, caught: tuple[type[Exception], ...] = (Exception,)) -> Iterator[None]:
    """Turns whatever a library raises on bad input into a UserError."""
    try:
        yield
    except UserError:
        raise
    except caught as error:
        raise UserError(f"{problem} ({' '.join(str(error.__cause__ or error).split())[:400]}). {fix}") from None


def quoted(text: str, width: int = 50) -> str:
    return repr(text if len(text) <= width else text[: width - 3] + "...")


def listed(items: Sequence[object], most: int = 8) -> str:
    """The first few items, with texts in quotes so that stray spaces show."""
    shown = ", ".join(quoted(item) if isinstance(item, str) else str(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
