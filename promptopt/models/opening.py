"""From settings to a task LM. No weights load here, so mistakes surface early."""

from promptopt.errors import UserError
from promptopt.models.endpoint import EndpointLM, probed
from promptopt.models.local import LocalLM
from promptopt.models.model import TaskLM
from promptopt.models.store import Store
from promptopt.models.text_model import EntailmentLM
from promptopt.models.workers import check_workers
from promptopt.onednn import has_int8
from promptopt.pretrained import find, pick_device
from promptopt.settings import TaskLMSettings, WorkerSettings

__all__ = ["open_lm", "probed"]


def open_lm(
    settings: TaskLMSettings,
    device: str,
    store: Store,
    *,
    workers: WorkerSettings | None = None,
    key: str | None = "task_lm.name",
    skips_thought: bool = True,
) -> TaskLM:
    """An endpoint's settings must have been through `probed`. `key` is the setting that a message names."""
    picked = pick_device(device)
    workers = workers or WorkerSettings()
    check_workers(workers)
    if settings.url is not None:
        return EndpointLM(settings, store)
    if settings.precision == "int8" and not (picked.type == "cpu" and has_int8()):
        raise UserError("task_lm.precision=int8 is for CPUs, with a build of torch that has oneDNN. Set it to auto.")
    source = find(settings.name, settings.revision, key)
    if not any(name.endswith("ForSequenceClassification") for name in source.config.architectures or ()):
        return LocalLM(settings, source, picked, store, workers, skips_thought)
    if workers.name != "none":
        raise UserError("An entailment model runs in one process. Set workers=none.")
    return EntailmentLM(settings, source, picked, store)
