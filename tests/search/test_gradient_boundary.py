"""The proof, on real searches, that no gradient passes through the task LM."""

import numpy as np
import pytest
import torch


@pytest.fixture(
    params=[
        ("roberta", "learner=sql"),
        ("gpt2", "learner=sql"),
        ("gpt2", "learner=fitted_q"),
        ("roberta", "experiment=taught"),  # learner=fitted_q, on estimated scores
        ("bert", "search.estimate=true"),
        ("bert", "learner=ppo"),
        ("neox", "learner=reinforce"),  # the plain path
        ("roberta", "experiment=paper"),
        ("llama", "prompt.fluent=true"),
    ],
    ids="-".join,
)
def built(request, problem, tiny):
    family, mode = request.param
    built = problem(mode, f"task_lm.name={tiny(family)}", "search.prompts=4", "budget.steps=3")
    # Thawed on purpose: the boundary must not rest on requires_grad alone.
    built.lm.loaded.model.requires_grad_(True)
    return built


def trained_names(built):
    layers = ["first", "last", "value"] if built.settings.learner.name == "ppo" else ["first", "last"]
    return [f"{layer}.{tensor}" for layer in layers for tensor in ("weight", "bias")]


def run(built):
    search = built.search()
    before = {name: tensor.clone() for name, tensor in search.learner.policy.adaptor.state_dict().items()}
    assert search.task.objective.is_estimate == built.settings.search.estimate
    assert len(list(search.steps())) == 3
    list(search.selection.rounds(search.stop_reason))
    return search, before


def test_the_task_lm_runs_with_grad_off_and_saves_nothing_for_backward(built, monkeypatch):
    grad_modes = []
    saved = {"task": 0, "elsewhere": 0}
    running = []
    called = set()

    def watch(name):
        method = getattr(built.lm, name)

        def watched(*arguments, **options):
            called.add(name)
            running.append(name)
            output = method(*arguments, **options)
            running.pop()
            assert isinstance(output, np.ndarray)
            return output

        monkeypatch.setattr(built.lm, name, watched)

    def pack(tensor):
        saved["task" if running else "elsewhere"] += 1
        return tensor

    for name in ("score", "estimate", "fill"):
        watch(name)
    for module in built.lm.loaded.model.modules():
        module.register_forward_hook(lambda *_: grad_modes.append(torch.is_grad_enabled()))
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        run(built)
    assert "score" in called and ("estimate" in called) == built.settings.search.estimate
    assert grad_modes and not any(grad_modes)
    assert saved["task"] == 0 < saved["elsewhere"]


def test_rewards_and_rollouts_carry_no_graph(built, monkeypatch):
    search, given = built.search(), []
    update = search.learner.update
    monkeypatch.setattr(search.learner, "update", lambda *arguments: given.append(arguments) or update(*arguments))
    list(search.steps())
    tensors = [tensor for rollout, rewards, *_ in given for tensor in (rewards, *rollout.tensors().values())]
    assert len(given) == 3
    assert not any(tensor.requires_grad or tensor.grad_fn for tensor in tensors)


def leaves(node):
    if hasattr(node, "variable"):
        return {id(node.variable)}
    return {leaf for parent, _ in node.next_functions if parent is not None for leaf in leaves(parent)}


def test_the_losss_leaves_are_exactly_the_adaptors_parameters(built, monkeypatch):
    found, backward = [], torch.Tensor.backward
    monkeypatch.setattr(torch.Tensor, "backward", lambda loss: found.append(leaves(loss.grad_fn)) or backward(loss))
    search, _ = run(built)
    expected = {id(parameter) for parameter in search.learner.policy.adaptor.parameters()}
    assert len(expected) == len(trained_names(built)) and len(found) >= 3
    assert all(each == expected for each in found)


def test_both_lms_stay_bit_identical_and_every_adaptor_tensor_changes(built):
    models = (built.lm.loaded.model, built.backbone.model)

    def bits():
        return [{name: t.numpy().tobytes() for name, t in model.state_dict().items()} for model in models]

    frozen = bits()
    search, before = run(built)
    assert bits() == frozen
    assert all(parameter.grad is None for model in models for parameter in model.parameters())
    changed = [
        name for name, tensor in search.learner.policy.adaptor.state_dict().items() if not tensor.equal(before[name])
    ]
    assert changed == trained_names(built)
