"""Overrides become checked settings here, through Hydra and the presets in configs/."""

import copy
import difflib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel, ValidationError

from promptopt.config import CONFIGS, presets
from promptopt.config.checks import LEARNER_KEYS, check_learner_keys, check_together
from promptopt.config.overrides import (
    CONFIG,
    DATA_PATHS,
    EXTRAS,
    GROUPS,
    LIST_KEYS,
    NAME_KEYS,
    TEXT_KEYS,
    WORD_RULES,
    Overrides,
    Value,
    as_json,
    is_extra,
    listed_files,
    parse,
    split,
    unquote,
    with_config,
)
from promptopt.config.recipes import Mismatch, choose_recipe
from promptopt.data.sources import SAMPLE
from promptopt.errors import UserError
from promptopt.prompts.messages import read_messages
from promptopt.settings import Settings

OmegaConf.register_new_resolver("promptopt_data", lambda name: str(SAMPLE.parent / name), replace=True)


def compose(overrides: Overrides, in_sweep: bool = False) -> Settings:
    """Return the checked settings. A sweep's job may ignore a key of `learner` that another job's learner reads."""
    typed = _canonical(with_config(overrides))
    critic = typed.pop("learner.critic", None)
    settings = _validate(_by_recipe(typed), typed)
    if critic is not None:
        meant = "fitted_q" if critic.lower() == "true" else "sql"
        named = {"learner": meant} if settings.learner.name in ("sql", "fitted_q") else {}
        raise Mismatch("The learner with a critic is learner=fitted_q.", {"learner.critic": None, **named})
    if not in_sweep:
        check_learner_keys([settings], typed)
    return settings


def check_sweep(jobs: Sequence[Overrides]) -> None:
    """Refuse a key of `learner` that is typed for a sweep, but that none of its jobs would read."""
    typed = {key: value for job in jobs for key, value in with_config(job).items()}
    if any(key.startswith("learner.") for key in typed):
        check_learner_keys([compose(job, in_sweep=True) for job in jobs], typed)


def amend(settings: Settings, overrides: Overrides) -> Settings:
    """Return stored settings with only the overridden keys and groups changed."""
    content = settings.model_dump()
    typed = _canonical(overrides)
    composed = _by_recipe(typed)
    for key in sorted(typed.keys() - {"experiment"}, key=len):
        *sections, name = key.split(".")
        _section(content, sections)[name] = _section(composed, sections)[name]
    return _validate(content, {})


def choices(key: str, value: str) -> list[str]:
    """List the values that an override stands for in a sweep."""
    if key in TEXT_KEYS | LIST_KEYS | NAME_KEYS | {CONFIG} or is_extra(key):
        return split(value, ",")
    if key in GROUPS and not value.startswith(("glob(", "choice(")):
        return value.split(",")
    with _hydra():
        parser = OverridesParser.create(config_loader=GlobalHydra.instance().config_loader())
        (override,) = parser.parse_overrides([f"{key}={value}"])
        return list(override.sweep_string_iterator()) if override.is_sweep_override() else [value]


def resolve_path(value: str) -> Path:
    """Read a folder's name, in which Hydra's `${now:...}` and `${oc.env:...}` work."""
    with _hydra():
        return Path(OmegaConf.create({"path": unquote(value)}).path).expanduser()


def known_keys(section: type[BaseModel] = Settings, prefix: str = "") -> list[str]:
    keys = []
    for name, field in section.model_fields.items():
        kind = field.annotation
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            keys += known_keys(kind, f"{prefix}{name}.")
        elif name != "recipe":
            keys.append(prefix + name)
    return keys


def _canonical(overrides: Overrides) -> Overrides:
    """A model's id or the user's own learner may stand for a preset, and our learners' names pick their presets."""
    typed = dict(overrides)
    if "/" in typed.get("task_lm", ""):
        typed["task_lm.name"] = typed.pop("task_lm")
    if ":" in typed.get("learner", ""):
        typed["learner.name"] = typed.pop("learner")
    if unquote(typed.get("learner.name", "")) in LEARNER_KEYS:
        typed["learner"] = unquote(typed.pop("learner.name"))
    return {"learner": "sql"} | typed if "learner.name" in typed else typed


def _by_recipe(overrides: Overrides) -> dict[str, Any]:
    if any(key in overrides for key in (*DATA_PATHS, "data.hub")):
        overrides = {"task": "classify", **overrides}
    if overrides.get("task_lm.url", "null") != "null":
        overrides = {"task_lm": "endpoint", **overrides}
    if overrides.get("proposer.url", "null") != "null":
        overrides = {"proposer": "endpoint", **overrides}
    recipe, decided = choose_recipe(_compose(overrides), overrides)
    return _compose(decided) | {"recipe": recipe}


def _compose(overrides: Overrides) -> dict[str, Any]:
    arguments = []
    texts: dict[str, Value | None] = {}
    for key, value in overrides.items():
        _check(key, value)
        if key in TEXT_KEYS | LIST_KEYS:
            texts[key] = None if value == "null" else _text_value(key, value)
        elif files := listed_files(key, value):
            texts[key] = list(files)
        elif key in NAME_KEYS and value != "null":
            arguments.append(f"{key}={QuotedString(unquote(value), Quote.single).with_quotes()}")
        elif (key, value) != ("experiment", "null") and not is_extra(key):
            arguments.append(f"{key}={value}")
    content = _resolved(arguments)
    for key, text in texts.items():
        section, name = key.split(".")
        content[section][name] = text
    if isinstance(readers := content["task"]["readers"], list):
        known = presets("task_lm")
        content["task"]["readers"] = [
            _resolved([f"task_lm={x}"])["task_lm"]["name"] if str(x) in known else x for x in readers
        ]
    for key in sorted(filter(is_extra, overrides), key=len):
        _set_extra(content, key, overrides[key])
    return dict(content)


def _resolved(arguments: list[str]) -> Any:
    """Compose the chosen presets, and set the other overrides on top of them as Hydra would."""
    chosen = tuple(each for each in arguments if each.partition("=")[0] in GROUPS)
    with _hydra():
        config = copy.deepcopy(_presets_composed(CONFIGS, chosen))
        for override in OverridesParser.create().parse_overrides([each for each in arguments if each not in chosen]):
            if override.is_sweep_override():
                raise UserError(f"{override.key_or_group} has several values. To sweep over them, add -m.")
            OmegaConf.update(config, override.key_or_group, override.value(), merge=True)
        return OmegaConf.to_container(config, resolve=True)


@cache
def _presets_composed(folder: Path, chosen: tuple[str, ...]) -> DictConfig:
    """Reading the presets is most of the work, and the jobs of a sweep share them. `folder` only keys the cache."""
    return hydra.compose("config", list(chosen))


def _set_extra(content: Any, key: str, text: str) -> None:
    *sections, name = key.split(".")
    with suppress(UserError, AttributeError, TypeError):  # those messages would quote the text, which may hold a key
        value = as_json(text)
        _section(content, sections)[name] = {**(value or {})} if key in EXTRAS else value
        return
    raise UserError(f"Could not read {key}. Write it as in task_lm.extra='{{reasoning_effort:low,top_k:20}}'.")


def _text_value(key: str, value: str) -> Any:
    if key == "task.messages":
        return read_messages(Path(unquote(value)).expanduser())
    if key in TEXT_KEYS:
        return unquote(value)
    parsed = parse(f"[{value}]" if len(split(value, ",")) > 1 else value)
    if (key in WORD_RULES or (key == "task.readers" and parsed != "auto")) and isinstance(parsed, str):
        return [parsed] if parsed else []
    return parsed


def _check(key: str, value: str) -> None:
    if key.startswith(("hydra.", "hydra/")):
        raise UserError(f"{key} has no effect here. The hydra keys need `train -m`. A single run's folder is run.dir.")
    known = [*GROUPS, *known_keys()]
    if key not in known and not key.startswith("task.hub.") and not is_extra(key):
        close = difflib.get_close_matches(key, known, 1) or [k for k in known if k.endswith(f".{key}")]
        hint = f"Did you mean {close[0]}?" if close else "docs/reference/settings.md lists the keys."
        raise UserError(f"There is no setting {key}. {hint}")
    if key not in TEXT_KEYS | LIST_KEYS and len(parts := split(value, ",")) > 1 and not Path(value).exists():
        raise UserError(f"{key} has {len(parts)} values. To sweep over them, add -m to `promptopt train`.")
    if key in GROUPS and value not in presets(key) and (key, value) != ("experiment", "null"):
        hints = {"task_lm": " For any other model, set task_lm.name.", "learner": " Name your own as file.py:Class."}
        other = hints.get(key, "")
        raise UserError(f"There is no {key} {value!r}. Choose from: {', '.join(presets(key))}.{other}")


def _validate(content: Mapping[str, Any], typed: Overrides) -> Settings:
    try:
        settings = Settings.model_validate(content)
    except ValidationError as error:
        # A key that takes several types has one complaint for each.
        problems = error.errors()
        place = problems[0]["loc"][:2]
        wanted = dict.fromkeys(p["msg"].removeprefix("Input should be ") for p in problems if p["loc"][:2] == place)
        raise UserError(
            f"{'.'.join(map(str, place))} is {problems[0]['input']!r}. Expected: {', or '.join(wanted)}."
        ) from error
    if settings.prompt.mode == "per_input":
        settings = settings.model_copy(update={"search": settings.search.model_copy(update={"shared": False})})
    check_together(settings, typed)
    return settings


def _section(content: Any, path: list[str]) -> Any:
    return _section(content.setdefault(path[0], {}), path[1:]) if path else content


@contextmanager
def _hydra() -> Iterator[None]:
    """Use Hydra without disturbing a caller who uses it too."""
    shared = GlobalHydra.instance()
    theirs = shared.hydra
    shared.hydra = None
    try:
        with hydra.initialize_config_dir(str(CONFIGS), job_name="promptopt", version_base="1.3"):
            yield
    except (HydraException, OmegaConfBaseException) as error:
        reason = " ".join(str(error).split("\nSee https")[0].split("\n    full_key")[0].split())
        raise UserError(f"Could not read the settings: {reason}") from error
    finally:
        GlobalHydra.instance().hydra = theirs
