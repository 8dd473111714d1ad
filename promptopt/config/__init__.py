"""Settings come from the presets in configs/ and the overrides that a user types, through Hydra."""

import re
from pathlib import Path
from typing import NamedTuple

_PACKAGE = Path(__file__).parent.parent
# A wheel holds configs/ inside the package. A checkout holds it beside.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
# A key whose value only a preset gives is commented out.
_KEY_LINE = re.compile(r"( *)(?:# (?=\w+: \(from))?(\w+):(?: (.*?))?(?:  # (\S+))?")


class DocumentedKey(NamedTuple):
    """A setting as config.yaml describes it. Its `listing` is `main`, a preset such as `learner=ppo`, or None."""

    key: str
    default: str
    meaning: str
    listing: str | None


def documented_keys() -> list[DocumentedKey]:
    found = []
    section = ""
    comment: list[str] = []
    for line in (CONFIGS / "config.yaml").read_text(encoding="utf-8").splitlines():
        if match := _KEY_LINE.fullmatch(line):
            indent, name, default, listing = match.groups()
            if default is None:
                section = name
            else:
                key = f"{section}.{name}" if indent else name
                found.append(DocumentedKey(key, default, " ".join(comment), listing))
            comment = []
        elif line.lstrip().startswith("#"):
            comment.append(line.lstrip().removeprefix("# "))
    return found


def presets(group: str) -> dict[str, str]:
    """Map each preset's name to its description. A preset's file opens with its command, and then has that line."""
    found = {}
    for path in sorted((CONFIGS / group).glob("*.yaml")):
        lines = [line for line in path.read_text(encoding="utf-8").splitlines() if "@package" not in line]
        found[path.stem] = lines[1].removeprefix("# ")
    return found
