"""Write docs/reference/settings.md from the comments and defaults in configs/config.yaml, and the types in settings.py.

python scripts/settings_page.py
"""

from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from promptopt.config import DocumentedKey, documented_keys
from promptopt.settings import Settings

ROOT = Path(__file__).parent.parent
OPENING = """# Settings

<!-- scripts/settings_page.py writes this page. Edit configs/config.yaml instead. -->

```sh
promptopt train data.train=reviews.csv data.label=stars budget.minutes=5
```

Each setting is a `KEY=VALUE` after the command. [Commands](commands.md#settings-and-presets) shows how to write lists
and maps, and [the glossary](glossary.md) explains the terms. A default of `null` means that the key is unset.

A preset or [a recipe](commands.md#recipes) may change a default. The search ends at the first limit of `budget` that
it reaches. If the run's learner has no use for a `learner` key that you set, the run stops with an error.
"""
TITLES = {"main": "The main settings", None: "Other settings"}
HEADER = "| Key | Default | Named values | Meaning |\n|---|---|---|---|\n"


def named_values(kind: Any) -> list[str]:
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    return [value for each in get_args(kind) for value in named_values(each)]


def type_of(key: str) -> Any:
    kind: Any = Settings
    for name in key.split("."):
        kind = kind.model_fields[name].annotation
    return kind


def row(setting: DocumentedKey) -> str:
    values = ", ".join(f"`{each}`" for each in named_values(type_of(setting.key)))
    default = setting.default if setting.default.startswith("(") else f"`{setting.default}`"
    return f"| `{setting.key}` | {default} | {values} | {setting.meaning} |\n"


def page() -> str:
    settings = documented_keys()
    presets = sorted({each.listing for each in settings if each.listing and each.listing not in TITLES})
    text = OPENING
    for listing, title in (TITLES | {name: f"`{name}`" for name in presets}).items():
        text += f"\n## {title}\n\n{HEADER}" + "".join(row(each) for each in settings if each.listing == listing)
    return text


if __name__ == "__main__":
    (ROOT / "docs" / "reference" / "settings.md").write_text(page(), encoding="utf-8")
