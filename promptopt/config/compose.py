"""Overrides become checked settings here, through Hydra and the presets in configs/."""

import copy
import difflib
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from promptopt.config import CONFIGS, documented_keys, presets
from promptopt.config import overrides as keys
from promptopt.config.overrides import GROUPS, Overrides, split, unquote, with_config
from promptopt.config.recipes import LEARNER_KEYS, Mismatch, check_learner_keys, check_together, choose_recipe
from promptopt.data.loading import Loaded
from promptopt.data.sources import SAMPLE
from promptopt.errors import UserError
from promptopt.models.checks import about_the_proposer, check_url
from promptopt.models.keys import approve, check_no_secret_in_path
from promptopt.settings import Section, Settings
from promptopt.writing_systems import is_english

log = logging.getLogger(__name__)

Checked = TypeVar("Checked", bound=Section)

OmegaConf.register_new_resolver("promptopt_data", lambda name: str(SAMPLE.parent / name), replace=True)


def compose(overrides: Overrides, in_sweep: bool = False) -> Settings:
    """Return the checked settings. A sweep's job may ignore a key of `learner` that another job's learner reads."""
    typed = _canonical(with_config(overrides))
    critic = typed.pop("learner.critic", None)
    settings = _checked(_by_recipe(typed), typed)
    if critic is not None:
        meant = "fitted_q" if critic.lower() == "true" else "sql"
        named = {"learner": meant} if settings.learner.name in ("sql", "fitted_q") else {}
        raise Mismatch("The learner with a critic is learner=fitted_q.", {"learner.critic": None, **named})
    if not in_sweep:
        check_learner_keys([settings], typed)
    return settings


def compose_jobs(jobs: Sequence[Overrides]) -> list[Settings]:
    """Return the checked settings of a sweep's jobs. Some job must read each key of `learner` that was typed."""
    runs = [compose(job, in_sweep=True) for job in jobs]
    check_learner_keys(runs, {key: value for job in jobs for key, value in with_config(job).items()})
    return runs


def amend(settings: Settings, overrides: Overrides) -> Settings:
    """Return stored settings with only the overridden keys and groups changed."""
    content = settings.model_dump()
    typed = _canonical(overrides)
    composed = _by_recipe(typed)
    for key in sorted(typed.keys() - {"experiment"}, key=len):
        name = key.rpartition(".")[2]
        _section_of(content, key)[name] = _section_of(composed, key)[name]
    return _checked(content, {})


def settings_for_rows(settings: Settings, typed: Overrides, loaded: Loaded) -> Settings:
    """Compose a new run's settings again, since its rows decide the kind of task and the models for their language."""
    typed = with_config(typed)
    changes = {"task": loaded.kind} if loaded.kind else {}
    recipe = settings.recipe and settings.recipe.name
    embedder = typed.get("task.embedder", "auto")
    # A model that the user has chosen stays.
    models = {"task_lm": "multilingual"} if typed.keys().isdisjoint(keys.TASK_LM_KEYS) else {}
    if embedder == "auto" and recipe != "words" and typed.get("task_lm") != "multilingual":
        # An experiment's embedder, such as a student's, would win over the preset's.
        models["task.embedder"] = _compose({"task_lm": "multilingual"})["task"]["embedder"]
    rows = [*loaded.splits.train, *loaded.splits.dev, *loaded.splits.unlabelled]
    is_open = models and recipe in ("head", "multilabel", "taught", "words") and embedder in ("auto", "null")
    if is_open and not is_english([" ".join(row.fields.values()) for row in rows]):
        used = "multilingual models are" if "task_lm" in models else "a multilingual embedder is"
        log.info("These texts are not in English, so %s used.", used)
        changes |= models
    # The first composition has checked the keys of `learner`.
    return compose(typed | changes, in_sweep=True) if changes else settings


def approve_urls(overrides: Overrides) -> None:
    """Let the endpoints that the user has named get the user's keys. Never pass overrides that a run has stored.

    A URL that holds a secret is refused here, before a sweep can print it in the name of a job.
    """
    files = split(overrides[keys.CONFIG], ",") if keys.CONFIG in overrides else []
    for given in [with_config(overrides | {keys.CONFIG: file}) for file in files] or [overrides]:
        for key in ("task_lm.url", "proposer.url"):
            urls = []
            for choice in split(given.get(key, "null"), ","):
                with suppress(UserError):  # one that refers to another setting is checked with the whole config
                    urls += [] if choice == "null" else [interpolated(choice)]
            with about_the_proposer() if key == "proposer.url" else nullcontext():
                for url in urls:
                    check_url(url)
                    check_no_secret_in_path(url)
                    approve(url)


def choices(key: str, value: str) -> list[str]:
    """List the values that an override stands for in a sweep. An interval gives its two ends."""
    if keys.is_text(key) or key in (*keys.NAME_KEYS, keys.CONFIG):
        return split(value, ",")
    if key in GROUPS and not value.startswith(("glob(", "choice(")):
        return value.split(",")
    if found := interval(key, value):
        return [str(found.start), str(found.end)]
    with _hydra():
        override = _parsed(key, value)
        return list(override.sweep_string_iterator()) if override.is_sweep_override() else [value]


def interval(key: str, value: str) -> IntervalSweep | None:
    if keys.is_text(key) or key in keys.NAME_KEYS or "interval(" not in value:
        return None
    with _hydra(f"{key}={value}"):
        found: Any = _parsed(key, value).value()
    if not isinstance(found, IntervalSweep):
        return None
    if not (found.start or 0) < (found.end or 0) or ("log" in found.tags and (found.start or 0) <= 0):
        raise UserError(f"In {key}={value}, the lower end must come first, and with tag(log,...) be above 0.")
    return found


def interpolated(value: str) -> str:
    """Read a name in which Hydra's `${now:...}` and `${oc.env:...}` work."""
    with _hydra():
        return str(OmegaConf.create({"name": unquote(value)}).name)


def validated(kind: type[Checked], content: Mapping[str, Any], prefix: str = "") -> Checked:
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        # A key that takes several types has one complaint for each.
        problems = error.errors()
        depth = 1 if prefix else 2
        place = problems[0]["loc"][:depth]
        wanted = dict.fromkeys(p["msg"].removeprefix("Input should be ") for p in problems if p["loc"][:depth] == place)
        key = prefix + ".".join(map(str, place))
        raise UserError(f"{key} is {problems[0]['input']!r}. Expected: {', or '.join(wanted)}.") from error


def _checked(content: dict[str, Any], typed: Overrides) -> Settings:
    if content["prompt"]["mode"] == "per_input":
        content["search"]["shared"] = False
    settings = validated(Settings, content)
    check_together(settings, typed)
    return settings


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
    if any(key in overrides for key in (*keys.DATA_PATHS, "data.hub")):
        overrides = {"task": "classify", **overrides}
    for group in ("task_lm", "proposer"):
        if overrides.get(f"{group}.url", "null") != "null":
            overrides = {group: "endpoint", **overrides}
    recipe, decided = choose_recipe(_compose(overrides), overrides)
    return _compose(decided) | {"recipe": recipe}


def _compose(overrides: Overrides) -> dict[str, Any]:
    """Compose the chosen presets, and set the other overrides on top. Users' text goes in after Hydra is done."""
    known = [*GROUPS, *(each.key for each in documented_keys())]
    for key, value in overrides.items():
        _check(key, value, known)
    chosen = tuple(f"{key}={overrides[key]}" for key in GROUPS if overrides.get(key, "null") != "null")
    texts = [key for key, value in overrides.items() if keys.is_text(key) or keys.listed_files(key, value)]
    with _hydra():
        config = copy.deepcopy(_presets_composed(CONFIGS, chosen))
        for key, value in overrides.items():
            if key in keys.NAME_KEYS and key not in texts:
                OmegaConf.update(config, key, None if value == "null" else unquote(value))
            elif key not in (*GROUPS, *texts):
                if (override := _parsed(key, value)).is_sweep_override():
                    raise UserError(f"{key} has several values. To sweep over them, add -m.")
                OmegaConf.update(config, key, override.value())
        content: Any = OmegaConf.to_container(config, resolve=True)
    for key in sorted(texts, key=len):
        _section_of(content, key)[key.rpartition(".")[2]] = keys.text_value(key, overrides[key])
    if isinstance(readers := content["task"]["readers"], list):
        names = [_compose({"task_lm": x})["task_lm"]["name"] if str(x) in presets("task_lm") else x for x in readers]
        content["task"]["readers"] = names
    return dict(content)


@cache
def _presets_composed(folder: Path, chosen: tuple[str, ...]) -> DictConfig:
    """Reading the presets is most of the work, and the jobs of a sweep share them. `folder` only keys the cache."""
    return hydra.compose("config", list(chosen))


def _check(key: str, value: str, known: Sequence[str]) -> None:
    if key.startswith(("hydra.", "hydra/")):
        raise UserError(f"{key} has no effect here. The hydra keys need `train -m`. A single run's folder is run.dir.")
    if key not in known and not key.startswith("task.hub.") and not keys.is_extra(key):
        close = difflib.get_close_matches(key, known, 1) or [k for k in known if k.endswith(f".{key}")]
        hint = f"Did you mean {close[0]}?" if close else "docs/reference/settings.md lists the keys."
        raise UserError(f"There is no setting {key}. {hint}")
    if key not in keys.TEXT_KEYS | keys.LIST_KEYS and len(parts := split(value, ",")) > 1 and not Path(value).exists():
        raise UserError(f"{key} has {len(parts)} values. To sweep over them, add -m to `promptopt train`.")
    if key in GROUPS and value not in presets(key) and (key, value) != ("experiment", "null"):
        hints = {"task_lm": " For any other model, set task_lm.name.", "learner": " Name your own as file.py:Class."}
        raise UserError(f"There is no {key} {value!r}. Choose from: {', '.join(presets(key))}.{hints.get(key, '')}")


def _section_of(content: Any, key: str) -> Any:
    for name in key.split(".")[:-1]:
        if not isinstance(content := content.setdefault(name, {}), dict):
            raise UserError(f"Could not read {key}, because {name} is not a map.")
    return content


def _parsed(key: str, value: str) -> Override:
    parser = OverridesParser.create(config_loader=GlobalHydra.instance().config_loader())
    return parser.parse_overrides([f"{key}={value}"])[0]


@contextmanager
def _hydra(subject: str = "the settings") -> Iterator[None]:
    """Use Hydra without disturbing a caller who uses it too."""
    shared = GlobalHydra.instance()
    theirs = shared.hydra
    shared.hydra = None
    try:
        with hydra.initialize_config_dir(str(CONFIGS), job_name="promptopt", version_base="1.3"):
            yield
    except (HydraException, OmegaConfBaseException) as error:
        reason = " ".join(str(error).split("\nSee https")[0].split("\n    full_key")[0].split())
        raise UserError(f"Could not read {subject}: {reason}") from error
    finally:
        GlobalHydra.instance().hydra = theirs
