"""The values of overrides that hold users' text. They are read here, so that Hydra never reinterprets them.

A value may be wrapped in quotes, as for Hydra, but need not be. `007`, `no` and `${x}` keep their spelling.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from promptopt.errors import UserError

Value = str | list["Value"] | dict[str, "Value"]

_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""", re.DOTALL)


def unquote(text: str) -> str:
    return re.sub(rf"\\([\\{text[0]}])", r"\1", text[1:-1]) if _QUOTED.fullmatch(text) else text


def split(text: str, separator: str) -> list[str]:
    """Split where the separator is outside brackets and quotes. A quote counts only at the start of an item."""
    items, start, depth, at, fresh = [], 0, 0, 0, True
    while at < len(text):
        char = text[at]
        if fresh and (quoted := _QUOTED.match(text, at)):
            at, fresh = quoted.end(), False
            continue
        depth += (char in "[{") - (char in "]}")
        if char == separator and depth <= 0:
            items.append(text[start:at])
            start = at + 1
        fresh = char in "[{,:" or (fresh and char == " ")
        at += 1
    return [*items, text[start:]]


def parse(text: str) -> Value:
    """Text, or nested `[a, b]` lists and `{a: b}` maps of it."""
    text = text.strip()
    if not text.startswith(("[", "{")):
        return unquote(text)
    if text[0] + text[-1] not in ("[]", "{}"):
        raise UserError(f"The brackets in {text} do not match. Write a list as [a,b] and a map as {{a:x,b:y}}.")
    items = split(text[1:-1], ",") if text[1:-1].strip() else []
    if text[0] == "[":
        return [parse(item) for item in items]
    entries = [split(item, ":") for item in items]
    if any(len(entry) < 2 for entry in entries):
        raise UserError(f"Each entry of {text} needs a colon, as in {{negative:bad,positive:good}}.")
    return {unquote(key.strip()): parse(":".join(rest)) for key, *rest in entries}


def typed(value: Value) -> Any:
    """The value, with each text that is valid JSON, such as `0.5` or `false`, read as JSON."""
    if isinstance(value, dict):
        return {key: typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(typed, value))
    with suppress(ValueError):
        return json.loads(value)
    return typed(parse(value)) if value.startswith(("[", "{")) else unquote(value)


def render(value: object) -> str:
    """The text that `parse` reads back as this value, with its numbers as text."""
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{render(key)}:{render(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(render, value)) + "]"
    return "'" + re.sub(r"([\\'])", r"\\\1", str(value)) + "'"
