"""KEY=VALUE overrides come from the command line, a user's YAML file or a Python mapping.

Values that hold users' text are read here, so that Hydra never reinterprets them. Such a value may be in quotes,
as for Hydra, but need not be. `007`, `no` and `${x}` keep their spelling.
"""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from promptopt.errors import UserError
from promptopt.prompts.messages import read_messages

# Each key's value is the text that would be typed.
Overrides = dict[str, str]

GROUPS = ("task", "task_lm", "learner", "experiment", "tracker", "workers", "proposer")
CONFIG = "config"
# These keys hold text or lists of it, and never reach Hydra.
TEXT_KEYS = {
    *("task.template", "task.masked_template", "task.manual", "task.stop", "task.description", "task.question"),
    *("task.target", "task.source", "task.judge_label", "task.fluency_label", "prompt.init", "policy_lm.context"),
    *("data.text", "data.label", "data.reference", "data.separator", "task.messages"),
}
WORD_RULES = {"prompt.banned", "prompt.required"}
LIST_KEYS = {"task.labels", "task.words", "task.descriptions", "task.readers", "task.shares", "data.no_label"}
LIST_KEYS |= WORD_RULES
DATA_PATHS = ("data.dir", "data.train", "data.dev", "data.test", "data.unlabelled", "data.teacher", "data.root")
DATA_SOURCES = (*(key for key in DATA_PATHS if key not in ("data.unlabelled", "data.teacher")), "data.hub")
# A user who types one of these has chosen the task LM.
TASK_LM_KEYS = ("task_lm", "task_lm.name", "task_lm.url", "task_lm.revision")
# The models that a task may use beside the task LM.
TASK_MODELS = ("task.judge", "task.content_model", "task.fluency_model", "task.perplexity_model", "task.embedder")
# Hydra only interpolates these, so that any file name works, and `${seed}` does too.
NAME_KEYS = {
    *(*DATA_PATHS, "data.hub", "data.split", "run.dir", "cache.dir", "hydra.sweep.dir", "tracker.project"),
    *(*TASK_MODELS, "task.name", "task.reward", "learner.name", "policy_lm.name", "policy_lm.revision"),
    *("task_lm.name", "task_lm.revision", "task_lm.url", "proposer.name", "proposer.url", "workers.address"),
}
# These keys and those under them hold any JSON, and never reach Hydra either.
EXTRAS = ("task_lm.extra", "proposer.extra")


def is_extra(key: str) -> bool:
    return any(f"{key}.".startswith(f"{extra}.") for extra in EXTRAS)


def is_text(key: str) -> bool:
    return key in TEXT_KEYS | LIST_KEYS or is_extra(key)


def text_value(key: str, value: str) -> Any:
    """Read the value of a key that never reaches Hydra."""
    if is_extra(key):
        with suppress(UserError, TypeError):  # those messages would quote the text, which may hold a key
            return {**(as_json(value) or {})} if key in EXTRAS else as_json(value)
        raise UserError(f"Could not read {key}. Write it as in task_lm.extra='{{reasoning_effort:low,top_k:20}}'.")
    if value == "null":
        return None
    if key in TEXT_KEYS:
        return read_messages(Path(unquote(value)).expanduser()) if key == "task.messages" else unquote(value)
    parsed = parse(f"[{value}]" if len(split(value, ",")) > 1 else value)
    if (key in WORD_RULES or (key == "task.readers" and parsed != "auto")) and isinstance(parsed, str):
        return [parsed] if parsed else []
    return parsed


def from_arguments(arguments: Sequence[str]) -> Overrides:
    overrides: Overrides = {}
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if not equals or not key:
            raise UserError(f"Expected KEY=VALUE, such as data.train=reviews.csv, but got {argument!r}.")
        # Every key already exists, so Hydra's `+` adds nothing.
        overrides[key.lstrip("+")] = value
    return overrides


def updated(overrides: Overrides, changes: Overrides) -> Overrides:
    """A change of preset, such as `workers=none`, replaces its whole section."""
    return {key: value for key, value in overrides.items() if key.split(".")[0] not in changes} | changes


def take_map(overrides: Overrides, name: str) -> tuple[Overrides, Overrides]:
    """Return the other overrides, and the entries of a map that is given as `name={a:b}` or as `name.a=b`."""
    text = unquote(overrides.get(name, "null"))
    if not isinstance(whole := {} if text == "null" else parse(text), dict):
        raise UserError(f"{name} must be a map. Write it as {name}.KEY=VALUE.")
    entries = {key: value if isinstance(value, str) else render(value) for key, value in whole.items()}
    entries |= {key.removeprefix(f"{name}."): value for key, value in overrides.items() if key.startswith(f"{name}.")}
    others = {key: value for key, value in overrides.items() if not f"{key}.".startswith(f"{name}.")}
    return others, {key.lstrip("+"): value for key, value in entries.items()}


def from_mapping(mapping: Mapping[str, object], prefix: str = "") -> Overrides:
    """Keys may be dotted or nested."""
    overrides: Overrides = {}
    for name, value in mapping.items():
        key = f"{prefix}{name}"
        if is_extra(key) and not (key in EXTRAS and isinstance(value, str)):
            overrides[key] = json.dumps(value, default=str)
        elif isinstance(value, Mapping) and key not in LIST_KEYS | TEXT_KEYS:
            overrides |= from_mapping(value, f"{key}.")
        elif key in TEXT_KEYS and isinstance(value, Mapping | list):
            raise UserError(f"{key} must be text. In YAML, put it in quotes.")
        elif value is None:
            overrides[key] = "null"
        elif key in WORD_RULES and isinstance(value, str):
            overrides[key] = value  # commas part the words, as on the command line
        elif key in TEXT_KEYS | LIST_KEYS | NAME_KEYS or isinstance(value, list | tuple):
            overrides[key] = render(value)
        else:
            overrides[key] = str(value)
    return overrides


class _TextLoader(yaml.BaseLoader):
    """Every scalar is text, so the labels `yes`, `no` and `1.0` keep their spelling. Only null is not."""

    def construct_scalar(self, node: yaml.Node) -> str | None:  # type: ignore[override]
        plain = isinstance(node, yaml.ScalarNode) and node.style is None
        return None if plain and node.value in ("", "~", "null") else node.value


def _read_yaml(path: Path, loader: Any) -> Any:
    try:
        return yaml.load(path.read_bytes(), loader)
    except OSError as error:
        raise UserError(f"Could not read the config {path}: {error.strerror}.") from error
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{path} is not valid YAML (a template needs quotes around it): {error}") from error


def from_file(path: Path) -> Overrides:
    """Read a user's YAML. Its data paths may be relative to it, and `defaults` picks presets."""
    content = _read_yaml(path, _TextLoader)
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold keys and values, such as `task: classify`.")
    overrides: Overrides = {}
    defaults = content.pop("defaults", None) or []
    for entry in defaults if isinstance(defaults, list) else [defaults]:
        if isinstance(entry, dict):
            overrides |= {key.removeprefix("override ").lstrip("/"): v for key, v in from_mapping(entry).items()}
        elif entry not in ("_self_", "config"):
            raise UserError(f"{path}: each entry of `defaults` must name a preset, such as `- task: sst2`.")
    overrides |= from_mapping(content)
    if any(map(is_extra, overrides)):  # a request's fields keep YAML's numbers and booleans
        typed = from_mapping(_read_yaml(path, yaml.SafeLoader))
        overrides |= {key: value for key, value in typed.items() if is_extra(key)}
    for key in (key for key in DATA_PATHS if overrides.get(key, "null") != "null"):
        listed = listed_files(key, overrides[key])
        names = listed or [unquote(overrides[key])]
        found = [beside if (beside := path.parent / name).exists() else name for name in names]
        overrides[key] = render(found if listed else found[0])
    return overrides


def listed_files(key: str, value: str) -> list[str] | None:
    """List the files of `data.train=[a.csv,b.csv]`. Any other key, or one file, gives None."""
    if key != "data.train" or value[:1] + value[-1:] != "[]" or os.path.exists(value):  # noqa: PTH110 (long names)
        return None
    return list(map(str, parse(value)))


def with_config(overrides: Overrides) -> Overrides:
    """Put the settings of the file that the key `config` names under the others. A sweep may vary that key."""
    if CONFIG not in overrides:
        return overrides
    rest = {key: value for key, value in overrides.items() if key != CONFIG}
    return from_file(Path(unquote(overrides[CONFIG])).expanduser()) | rest


Value = str | list["Value"] | dict[str, "Value"]

_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""", re.DOTALL)


def unquote(text: str) -> str:
    return re.sub(rf"\\([\\{text[0]}])", r"\1", text[1:-1]) if _QUOTED.fullmatch(text) else text


def split(text: str, separator: str) -> list[str]:
    """Split where the separator is outside brackets and quotes. A quote counts only at the start of an item."""
    items = []
    start = depth = at = 0
    fresh = True
    while at < len(text):
        char = text[at]
        if fresh and (quoted := _QUOTED.match(text, at)):
            at = quoted.end()
            fresh = False
            continue
        depth += (char in "[{") - (char in "]}")
        if char == separator and depth <= 0:
            items.append(text[start:at])
            start = at + 1
        fresh = char in "[{,:" or (fresh and char == " ")
        at += 1
    return [*items, text[start:]]


def parse(text: str) -> Value:
    """Read text, or nested `[a, b]` lists and `{a: b}` maps of it."""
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


def as_json(value: Value) -> Any:
    """Read each text in the value that is valid JSON, such as `0.5` or `false`, as JSON."""
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(as_json, value))
    with suppress(ValueError):
        return json.loads(value)
    return as_json(parse(value)) if value.startswith(("[", "{")) else unquote(value)


def render(value: object) -> str:
    """Write the text that `parse` reads back as this value, with its numbers as text."""
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{render(key)}:{render(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(render, value)) + "]"
    return "'" + re.sub(r"([\\'])", r"\\\1", str(value)) + "'"
