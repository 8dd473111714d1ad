"""How many workers there are, and which gets what."""

import random

import pytest

from promptopt.errors import UserError
from promptopt.models.interface import Segment
from promptopt.models.workers.actors import Shape, choose_shape
from promptopt.models.workers.cluster import Node
from promptopt.models.workers.shares import Divider, reading, writing
from promptopt.settings import WorkerSettings

TEXTS = [f"text {i} " + "word " * (5 + 3 * (i % 4)) for i in range(12)]
PROMPTS = [f"prompt {i:02}" for i in range(16)]


def pairs(texts=TEXTS, prompts=PROMPTS, first="text"):
    both = [(Segment("text", text), Segment("prompt", prompt)) for prompt in prompts for text in texts]
    return [(Segment("template", "Read: "), *each[:: 1 if first == "text" else -1], Segment("answer")) for each in both]


def owners(divider, inputs, workers):
    found = {}
    for worker, share in divider.divide([reading(each, "causal") for each in inputs], workers).items():
        for index in share:
            found.setdefault(inputs[index][1].text, set()).add(worker)
    return found


@pytest.mark.parametrize("workers", [[0], [0, 1], [2, 5, 7], list(range(7))])
@pytest.mark.parametrize("kind", ["masked", "causal"])
@pytest.mark.parametrize("inputs", [pairs(), pairs(first="prompt"), pairs(TEXTS * 20, PROMPTS[:1], "prompt")])
def test_every_item_goes_to_one_worker_and_the_loads_are_even(workers, kind, inputs):
    work, divider = [reading(each, kind) for each in inputs], Divider()
    for _ in range(2):
        shares = divider.divide(work, workers)
        assert sorted(index for share in shares.values() for index in share) == list(range(len(work)))
        loads = [sum(work[index].cost for index in shares[worker]) for worker in workers]
        assert max(loads) <= 1.1 * sum(loads) / len(workers)


@pytest.mark.parametrize("first", ["text", "prompt"])
def test_a_shared_start_stays_on_the_worker_that_has_seen_it(first):
    divider, inputs = Divider(), pairs(first=first)
    before = owners(divider, inputs, [0, 1])
    assert all(len(workers) == 1 for workers in before.values())
    random.Random(0).shuffle(inputs)
    assert owners(divider, inputs, [1, 0]) == before


def test_balance_comes_before_a_warm_cache():
    divider = Divider()
    owners(divider, pairs(), [0])
    assert sorted(worker for (worker,) in owners(divider, pairs(), [0, 1]).values()).count(1) >= 5


def test_a_request_weighs_by_its_samples():
    work = [writing(each, n, "causal") for each, n in zip(pairs(TEXTS[:4], ["p"]), [64, 4, 4, 4], strict=True)]
    assert sorted(Divider().divide(work, [0, 1]).values()) == [[0], [1, 2, 3]]


@pytest.mark.parametrize(
    ("nodes", "given", "shape"),
    [
        ([Node(2, 0)], {}, Shape(2, 1, False)),
        ([Node(0, 0), Node(32, 0), Node(32, 0)], {}, Shape(16, 4, False)),
        ([Node(0, 1), Node(32, 0)], {}, Shape(8, 4, False)),
        ([Node(8, 0), Node(4, 0)], {"count": 3}, Shape(3, 4, False)),
        ([Node(8, 0)], {"threads": 3}, Shape(2, 3, False)),
        ([Node(4, 0), Node(16, 8)], {}, Shape(8, 2, True)),
    ],
)
def test_the_defaults_fill_the_cluster(nodes, given, shape):
    assert choose_shape(nodes, WorkerSettings(name="ray", **given)) == shape


@pytest.mark.parametrize("given", [{"count": 5}, {"threads": 3}])
def test_workers_that_can_never_fit_are_refused(given):
    with pytest.raises(UserError, match="4 CPUs"):
        choose_shape([Node(2, 0), Node(2, 0)], WorkerSettings(name="ray", **given))
