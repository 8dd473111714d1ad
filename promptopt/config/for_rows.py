"""Some defaults depend on the rows: the kind of task, and the models for their language."""

import logging

from promptopt.config.compose import compose
from promptopt.config.overrides import Overrides, with_config
from promptopt.data.loading import Loaded
from promptopt.settings import Settings
from promptopt.writing_systems import is_english

log = logging.getLogger(__name__)

MULTILINGUAL = {"task_lm": "multilingual"}
# A user who types one of these has chosen the task LM.
TASK_LM_KEYS = ("task_lm", "task_lm.name", "task_lm.url", "task_lm.revision")
# These recipes can use an embedder.
EMBEDDING_RECIPES = ("head", "multilabel", "taught")


def settings_for_rows(settings: Settings, typed: Overrides, loaded: Loaded) -> Settings:
    """Compose a new run's settings again, now that its rows are read. `typed` are the overrides that gave them."""
    typed = with_config(typed)
    models = _multilingual_models(settings, typed)
    rows = [*loaded.splits.train, *loaded.splits.dev, *loaded.splits.unlabelled]
    changes = {"task": loaded.kind} if loaded.kind else {}
    if models and not is_english([" ".join(row.fields.values()) for row in rows]):
        used = "multilingual models are" if "task_lm" in models else "a multilingual embedder is"
        log.info("These texts are not in English, so %s used.", used)
        changes |= models
    # The first composition has checked the keys of `learner`.
    return compose(typed | changes, in_sweep=True) if changes else settings


def _multilingual_models(settings: Settings, typed: Overrides) -> Overrides:
    """Return the overrides that replace the English models of a classifier, unless the user chose those."""
    recipe = settings.recipe.name if settings.recipe else None
    embedder = typed.get("task.embedder", "auto")
    if recipe not in (*EMBEDDING_RECIPES, "words") or embedder not in ("auto", "null"):
        return {}
    models = {} if any(key in typed for key in TASK_LM_KEYS) else dict(MULTILINGUAL)
    if embedder == "auto" and recipe in EMBEDDING_RECIPES and typed.get("task_lm") != MULTILINGUAL["task_lm"]:
        # An experiment's embedder, such as a student's, would win over the preset's.
        models["task.embedder"] = str(compose(MULTILINGUAL).task.embedder)
    return models
