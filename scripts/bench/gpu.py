"""A step and a prediction on a GPU, against the time that their arithmetic needs. The models' weights are random."""

import time
import warnings
from collections.abc import Callable
from pathlib import Path
from statistics import median

from case import Case, Figures, Method, columns

REPEATS = 7
PREDICTED_ROWS = 800
MODELS = {
    "distilroberta": ("distilbert/distilroberta-base", "AutoModelForMaskedLM"),
    "roberta-large": ("FacebookAI/roberta-large", "AutoModelForMaskedLM"),
    "smollm2-135m": ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"),
    "policy": ("distilbert/distilgpt2", "AutoModelForCausalLM"),
    "embedder": ("sentence-transformers/all-mpnet-base-v2", "AutoModel"),
    "flan-t5": ("google/flan-t5-base", "AutoModelForSeq2SeqLM"),
    "deberta": ("MoritzLaurer/deberta-v3-base-zeroshot-v2.0", "AutoModelForSequenceClassification"),
}


def random_model(case: Case, key: str) -> Path:
    import transformers

    name, kind = MODELS[key]
    folder = case.runs / f"random-{key}"
    if not folder.exists():
        getattr(transformers, kind).from_config(transformers.AutoConfig.from_pretrained(name)).save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return folder


def timed(work: Callable[[], object]) -> Figures:
    """The limit is the time of as many operations in one large product of matrices, in bf16."""
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    def seconds(each: Callable[[], object]) -> float:
        torch.cuda.synchronize()
        started = time.perf_counter()
        each()
        torch.cuda.synchronize()
        return time.perf_counter() - started

    square = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    rate = 2 * len(square) ** 3 / min(seconds(lambda: square @ square) for _ in range(REPEATS))
    taken = median(seconds(work) for _ in range(REPEATS))
    with FlopCounterMode(display=False) as counter:
        work()
    with warnings.catch_warnings(record=True) as waits:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        work()
        torch.cuda.set_sync_debug_mode("default")
    return {"ms": 1000 * taken, "limit_ms": 1000 * counter.get_total_flops() / rate, "waits_on_host": len(waits)}


def emotion(case: Case) -> list[str]:
    folder = case.data / "suite" / "emotion"
    files = [f"data.train={folder / 'labelled-100.csv'}", f"data.test={folder / 'test.csv'}", "data.max_test=16"]
    return [*files, f"policy_lm.name={random_model(case, 'policy')}", "device=cuda", "cache.enabled=false"]


def step_of(case: Case) -> Callable[[], object]:
    from promptopt.config.compose import compose
    from promptopt.config.overrides import from_arguments
    from promptopt.learners import learner_class
    from promptopt.search.loop import Search
    from promptopt.tasks import open_task
    from promptopt.workflows.splits import read_splits

    recipe = ["experiment=chat"] if "smollm2" in case.task else ["experiment=taught", "task.words=names"]
    model = [f"task_lm.name={random_model(case, case.task)}", "task_lm.precision=bf16"]
    settings = compose(from_arguments([*emotion(case), *recipe, *model, *case.settings]))
    task = open_task(settings, read_splits(settings).splits)
    list(task.stages())
    task.set_up(None)
    return Search(task, learner_class(settings.learner.name)).steps().__next__


def prediction_of(case: Case) -> Callable[[], object]:
    import promptopt

    readers = f"task.readers=[{random_model(case, 'flan-t5')},{random_model(case, 'deberta')}]"
    models = [f"task_lm.name={random_model(case, 'distilroberta')}", f"task.embedder={random_model(case, 'embedder')}"]
    run = case.train(*emotion(case), *models, readers, "task.effort=accurate", "budget.steps=0")
    classifier = promptopt.load(run.path, device="cuda")
    texts, _ = columns(case.data / "suite" / "emotion" / "test.csv")
    # Each call gets other texts, since a classifier remembers the last ones.
    marks = iter(range(1000))
    return lambda: classifier.predict([f"{text} {mark}" for mark in [next(marks)] for text in texts[:PREDICTED_ROWS]])


def gpu_step(case: Case) -> Figures:
    return timed(step_of(case))


def gpu_predict(case: Case) -> Figures:
    found = timed(prediction_of(case))
    return found | {"rows_a_second": 1000 * PREDICTED_ROWS / found["ms"]}


METHODS = {
    "gpu_step": Method("A whole step of the search on a GPU", gpu_step, list(MODELS)[:3], score="ms"),
    "gpu_predict": Method("A head over every default reader on a GPU", gpu_predict, ["emotion"], score="ms"),
}
