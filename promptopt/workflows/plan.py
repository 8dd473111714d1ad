"""What `--dry-run` prints: a run's plan, and estimates of its requests, minutes and memory. No weights load."""

import math
import timeit

import torch

from promptopt import onednn
from promptopt.config.recipes import has_head
from promptopt.data.examples import counted
from promptopt.heads.building import UNLABELLED_ROWS
from promptopt.heads.readers import Reader
from promptopt.policy.instruction_policy import BRIEF_TOKENS
from promptopt.pretrained import Pretrained, pick_device
from promptopt.runs.formatting import aligned, quoted
from promptopt.search.sampling import Minibatches
from promptopt.tasks.labels import LabelTask
from promptopt.tasks.task import Task
from promptopt.tasks.tokens import mean_tokens

# The two turns of an example take about this many tokens beside its text.
TURN_TOKENS = 16
# A model reaches this fraction of the speed of one large product, and the policy LM, with its small batches, this.
EFFICIENCY = 0.9
POLICY_EFFICIENCY = 0.4
# Python and the libraries take this much before any model runs.
START_SECONDS = 30
START_BYTES = 0.9e9
# A weight takes four bytes, and its activations and copies add to that.
BYTES_A_WEIGHT = 5


def describe(task: Task) -> str:
    """Return what `--dry-run` prints."""
    settings = task.settings
    splits = task.splits
    limits = [f"{key}={value}" for key, value in settings.budget if value is not None]
    rows = [
        ["Task", settings.task.name + (f", with {len(splits.labels)} labels" if splits.labels else "")],
        ["Recipe", f"{settings.recipe.name}, because {settings.recipe.reason}" if settings.recipe else "none"],
        [
            "Rows",
            f"{len(splits.train):,} train, {len(splits.dev):,} dev, {len(splits.test):,} test",
        ],
        ["Task LM", settings.task_lm.name if task.lm else "none"],
        ["Template", quoted(task.template.text())],
        ["Policy", f"{settings.policy_lm.name}, trained by {settings.learner.name}"],
        ["Budget", ", ".join(limits)],
    ]
    return f"{aligned(rows, left=(0, 1))}\n\n{estimate(task)}\n{_time_and_memory(task)}"


def estimate(task: Task) -> str:
    """Return the requests and tokens of a search that uses all of its budget, and of the final evaluation."""
    if task.lm is None:
        return "No task LM is used, so there are no requests."
    work = task.workload()
    read = _input_tokens(task)
    tokens = read + (work.output_tokens or read)
    searching = min(_queries(task) * work.requests_a_query, task.budget.max_tokens / tokens)
    final = work.final_queries * work.requests_a_query
    if math.isinf(searching):
        return (
            f"Only time or patience limits the search, and each request takes about {tokens:,.0f} tokens. "
            f"The final evaluation adds about {final:,} requests."
        )
    return (
        f"Estimate: about {searching + final:,.0f} requests and {(searching + final) * tokens:,.0f} tokens, "
        f"of which {final:,} requests are outside the search. Any tokens spent on reasoning come on top."
    )


def _time_and_memory(task: Task) -> str:
    """Each token takes one multiplication for each weight, and one large product shows how fast those are here."""
    settings = task.settings
    readers = _readers(task)
    sources = [reader.model.source for reader in readers if reader.model]
    uses_lm = task.searches or not readers or settings.task.effort != "fast"
    sources += [task.lm.source] if task.lm and uses_lm else []
    sources += [task.shortlist.source] if task.searches else []
    gigabytes = (START_BYTES + BYTES_A_WEIGHT * sum(map(_weights, filter(None, sources)))) / 1e9
    splits = task.splits
    rows = len(splits.train) + len(splits.dev) + min(len(splits.unlabelled), UNLABELLED_ROWS)
    rows += len(splits.test) if settings.task.verbalizer == "fitted" else 0
    work = rows * mean_tokens(task) * sum(reader.cost for reader in readers) / EFFICIENCY
    work += _search_work(task) if uses_lm else 0
    minutes = (START_SECONDS + work / _multiplications_a_second(settings.device)) / 60
    limit = settings.budget.minutes
    if limit and limit < minutes:
        time = f"budget.minutes={limit:g} will cut the run short, and the run will say what it left out"
    elif math.isinf(minutes):
        time = "Only patience ends the run"
    else:
        others = "the server's time" if settings.task_lm.url else "the judges' time" if splits.styles else "downloads"
        time = f"With an empty cache, the run takes roughly {counted(math.ceil(minutes), 'minute')} here, plus {others}"
    return f"{time}. It needs about {gigabytes:.1f} GB of memory."


def _search_work(task: Task) -> float:
    """Return the multiplications of the policy LM and of the task LM, with the final evaluation."""
    settings = task.settings
    prompt = settings.prompt
    queries = _queries(task)
    if math.isinf(queries):
        return math.inf
    steps = (1 - settings.search.race) * queries / (settings.search.prompts * max(task.minibatches.size, 1))
    written = steps * (settings.search.prompts * prompt.length + BRIEF_TOKENS * prompt.is_instruction)
    work = written * task.shortlist.source.size / POLICY_EFFICIENCY
    if lm := task.lm:
        load = task.workload()
        # A causal model reads what precedes the text only once, and cheap steps read each text once for all prompts.
        is_causal = lm.kind == "causal"
        read = mean_tokens(task) + prompt.length if is_causal else _input_tokens(task)
        tokens = read + load.requests_a_query * (load.output_tokens or read)
        shares_text = (settings.search.estimate and lm.can.fill_masks) or (is_causal and not prompt.is_instruction)
        searched = tokens - read + prompt.length + read / settings.search.prompts if shares_text else tokens
        work += (queries * searched + load.final_queries * tokens) * lm.size / EFFICIENCY
    return work


def _queries(task: Task) -> float:
    settings = task.settings
    search = settings.search
    rows = task.splits.train or task.splits.unlabelled
    step = search.prompts * Minibatches(rows, search.examples, settings.seed, search.estimate).size
    steps = (settings.budget.steps or math.inf) if task.searches else 0
    return min(task.budget.max_queries, step * steps / (1 - search.race))


def _input_tokens(task: Task) -> float:
    """Messages will gain examples, each of which is about as long as a row's own turn."""
    prompt = task.settings.prompt
    shown = prompt.shots * (mean_tokens(task) + TURN_TOKENS) if task.settings.task.messages else 0
    return shown + mean_tokens(task, task.prompt(prompt.init or " ".join(["word"] * prompt.length)))


def _readers(task: Task) -> list[Reader]:
    """Return the readers that a head tries, beside the task LM."""
    if not (isinstance(task, LabelTask) and has_head(task.settings)):
        return []
    return [*filter(None, [task.models.embedder]), *task.models.others.values()]


def _weights(source: Pretrained) -> int:
    config = source.config.get_text_config()
    embeddings = getattr(config, "vocab_size", 0) * getattr(config, "hidden_size", 0)
    return int((1 + source.config.is_encoder_decoder) * source.size + embeddings)


def _multiplications_a_second(device: str) -> float:
    matrix = torch.ones(1024, 1024, device=pick_device(device))
    seconds = timeit.repeat(lambda: onednn.linear(matrix, matrix, None)[0, 0].item(), number=4, repeat=3)
    return 4 * len(matrix) ** 3 / min(seconds)
