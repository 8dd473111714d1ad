"""How many workers there are, and which gets what."""

import pytest

from promptopt.errors import UserError
from promptopt.models.cluster import Node
from promptopt.models.model import Request, Segment
from promptopt.models.workers import Shape, choose_shape, divide
from promptopt.settings import WorkerSettings

TEXTS = [f"text {i} " + "word " * (5 + 3 * (i % 4)) for i in range(12)]
PROMPTS = [f"prompt {i:02}" for i in range(16)]


def pairs(texts=TEXTS, prompts=PROMPTS, first="text"):
    both = [(Segment("text", text), Segment("prompt", prompt)) for prompt in prompts for text in texts]
    return [(Segment("template", "Read: "), *each[:: 1 if first == "text" else -1], Segment("answer")) for each in both]


@pytest.mark.parametrize("workers", [[0], [0, 1], [2, 5, 7], list(range(7))])
@pytest.mark.parametrize("inputs", [pairs(), pairs(first="prompt"), pairs(prompts=[f"p{i}" for i in range(99)])])
def test_every_item_goes_to_one_worker_and_the_loads_are_even(workers, inputs):
    parts = divide(inputs, workers, by_text=False)
    assert sorted(index for part in parts.values() for index in part) == list(range(len(inputs)))
    loads = [sum(len(each.text) for index in parts[worker] for each in inputs[index]) for worker in workers]
    assert max(loads) <= 1.1 * sum(loads) / len(workers)


@pytest.mark.parametrize("first", ["text", "prompt"])
def test_for_estimates_all_prompts_of_a_text_go_to_one_worker(first):
    inputs = pairs(first=first)
    parts = divide(inputs, [0, 1, 2], by_text=True).values()
    texts = [{each.text for index in part for each in inputs[index] if each.role == "text"} for part in parts]
    assert len(texts) == 3 and sorted(text for own in texts for text in own) == sorted(TEXTS)


def test_a_request_weighs_by_its_samples():
    requests = [Request(each, n, 0) for each, n in zip(pairs(TEXTS[:4], ["p"]), [64, 4, 4, 4], strict=True)]
    assert divide(requests, [0, 1], by_text=False) == {0: [0], 1: [1, 2, 3]}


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
