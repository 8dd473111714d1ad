"""A few numbers that a model computes on a fixed text. An export keeps them, so that a swapped model is noticed."""

from collections.abc import Iterable, Sequence

from promptopt.errors import UserError

PROBE = "The last train left before we had found the right platform."
# Devices and releases of torch differ by a hundredth of this, and two trained models by ten times as much.
TOLERANCE = 0.1


def rounded(values: Iterable[float]) -> list[float]:
    return [round(float(each), 4) for each in values]


def check_fingerprint(name: str, stored: Sequence[float], found: Sequence[float] | None) -> None:
    if len(stored) != len(found or ()) or any(abs(a - b) > TOLERANCE for a, b in zip(stored, found or (), strict=True)):
        raise UserError(
            f"{name} no longer computes what it did when this run was trained, so its predictions would be wrong. "
            "Put that model back, or train again."
        )
