"""Settings come from the presets in configs/ and the overrides that a user types, through Hydra."""

from pathlib import Path

_PACKAGE = Path(__file__).parent.parent
# A wheel holds configs/ inside the package. A checkout holds it beside.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def presets(group: str) -> dict[str, str]:
    """Each preset's name and description."""
    found = {}
    for path in sorted((CONFIGS / group).glob("*.yaml")):
        lines = [line for line in path.read_text(encoding="utf-8").splitlines() if "@package" not in line]
        found[path.stem] = lines[1].removeprefix("# ")
    return found
