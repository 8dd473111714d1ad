"""Write docs/reference/settings.md from the comments and defaults in configs/config.yaml, and the types in settings.py.

python scripts/settings_page.py
"""

import re
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from promptopt.config.compose import known_keys
from promptopt.settings import Settings

ROOT = Path(__file__).parent.parent
KEY = re.compile(r"( *)(?:# (?=\w+: \(from))?(\w+):(?: (.*))?")
OPENING = """# Settings

<!-- scripts/settings_page.py writes this page. Edit configs/config.yaml instead. -->

[Commands](commands.md#settings-and-presets) says how to write a value, and [the glossary](glossary.md) explains the
terms. A preset or [a recipe](commands.md#recipes) may change a default. The first limit of the budget that is reached
ends the search.

| Key | Default | Named values | Meaning |
|---|---|---|---|
"""


def named_values(kind: Any) -> list[str]:
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    return [value for each in get_args(kind) for value in named_values(each)]


def type_of(key: str) -> Any:
    kind: Any = Settings
    for name in key.split("."):
        kind = kind.model_fields[name].annotation
    return kind


def page() -> str:
    rows, section, comment, known = [], "", list[str](), known_keys()
    for line in (ROOT / "configs" / "config.yaml").read_text(encoding="utf-8").splitlines():
        if found := KEY.fullmatch(line):
            indent, name, default = found.groups()
            key, section = (f"{section}.{name}", section) if indent else (name, name)
            if key in known:
                values = ", ".join(f"`{each}`" for each in named_values(type_of(key)))
                shown = default if default.startswith("(") else f"`{default}`"
                rows.append(f"| `{key}` | {shown} | {values} | {' '.join(comment)} |\n")
            comment = []
        elif line.lstrip().startswith("#"):
            comment.append(line.lstrip().removeprefix("# "))
    return OPENING + "".join(rows)


if __name__ == "__main__":
    (ROOT / "docs" / "reference" / "settings.md").write_text(page(), encoding="utf-8")
