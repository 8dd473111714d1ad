"""The figures of finished runs, kept in runs.jsonl beside this file so that no run is made twice."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path

from promptopt.config.compose import compose
from promptopt.config.overrides import from_arguments

FILE = Path(__file__).with_name("runs.jsonl")


@dataclass(frozen=True)
class Figures:
    overrides: list[str]
    # Figures count only while the overrides still resolve to the same settings.
    settings: str
    prompt: str
    queries: int
    seconds: float
    stop_reason: str
    test: float
    empty: float
    manual: float
    hardware: str
    format: int = 1


def fingerprint(overrides: list[str]) -> str:
    settings = compose(from_arguments(overrides)).model_dump_json(exclude_defaults=True, exclude={"recipe"})
    return hashlib.sha256(settings.encode()).hexdigest()[:12]


def current() -> dict[tuple[str, ...], Figures]:
    return {key: each for key, each in _stored().items() if each.settings == fingerprint(each.overrides)}


def add(run: Figures) -> None:
    """The file is read again, since another process may be making other runs."""
    runs = _stored() | {tuple(run.overrides): run}
    lines = (json.dumps(asdict(runs[key]), ensure_ascii=False) + "\n" for key in sorted(runs))
    FILE.write_text("".join(lines), encoding="utf-8")


def _stored() -> dict[tuple[str, ...], Figures]:
    lines = FILE.read_text(encoding="utf-8").splitlines() if FILE.exists() else []
    return {tuple(each.overrides): each for each in (Figures(**json.loads(line)) for line in lines)}
