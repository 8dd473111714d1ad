"""Top-k sampling of many continuations at once. Samples that agree so far share a row, and finished rows leave."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from promptopt.errors import RunError
from promptopt.models.encoding import Row, Tokens
from promptopt.models.interface import Decoding
from promptopt.models.local.steppers import Stepper
from promptopt.models.outputs import cut


@dataclass(frozen=True)
class SamplingJob:
    """One input to sample from. `source` is the user's text in it."""

    row: Row
    samples: int
    seed: int
    max_tokens: int
    source: str


@dataclass(frozen=True)
class _Branch:
    """The samples of one job that have drawn the same tokens so far."""

    job: int
    tokens: Tokens
    samples: np.ndarray


def sample(
    stepper: Stepper,
    jobs: Sequence[SamplingJob],
    decoding: Decoding,
    decode: Callable[[list[Tokens]], list[str]],
    end_ids: frozenset[int | None],
) -> list[list[str]]:
    # A sample's draws depend on its job's seed and its own number alone.
    draws = [np.random.default_rng(job.seed).random((job.samples, job.max_tokens)) for job in jobs]
    outputs = [[""] * job.samples for job in jobs]
    branches = [_Branch(index, (), np.arange(job.samples)) for index, job in enumerate(jobs)]
    logits = stepper.start([job.row for job in jobs])
    while True:
        top = logits.topk(min(decoding.top_k, logits.shape[1]))
        bounds, choices = top.values.float().softmax(-1).cumsum(-1).cpu().numpy(), top.indices.tolist()
        if not np.isfinite(bounds).all():
            raise RunError("The task LM gave NaN or infinite logits while generating. Check the model's weights.")
        grown = []
        for parent, branch in enumerate(branches):
            ranks = bounds[parent, :-1].searchsorted(draws[branch.job][branch.samples, len(branch.tokens)])
            for rank in np.unique(ranks):
                tokens = (*branch.tokens, choices[parent][rank])
                grown.append((parent, _Branch(branch.job, tokens, branch.samples[ranks == rank])))
        texts = decode([each.tokens[:-1] if each.tokens[-1] in end_ids else each.tokens for _, each in grown])
        parents, branches = [], []
        for (parent, branch), raw in zip(grown, texts, strict=True):
            job = jobs[branch.job]
            text, done = cut(raw, decoding, job.source)
            if done or branch.tokens[-1] in end_ids or len(branch.tokens) >= job.max_tokens:
                for number in branch.samples:
                    outputs[branch.job][number] = text
            else:
                parents.append(parent)
                branches.append(branch)
        if not branches:
            return outputs
        logits = stepper.advance(parents, [branch.tokens[-1] for branch in branches])
