"""Opening a tiny model as a task LM, without composing a run's settings."""

from promptopt.models.opening import open_lm
from promptopt.models.store import Store
from promptopt.settings import CacheSettings, TaskLMSettings

USUAL = {"revision": None, "max_length": 80, "precision": "fp32", "batch_tokens": 200, "prefix_cache_mb": 1}


def on_disk(folder="cache", max_mb=1, **options):
    return Store(CacheSettings(enabled=True, dir=str(folder), max_mb=max_mb), **options)


def opened(folder, store=None, device="cpu", **settings):
    return open_lm(TaskLMSettings(name=str(folder), **USUAL | settings), device, store or Store(None))
