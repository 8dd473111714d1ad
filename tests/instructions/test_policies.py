import copy

import pytest
import torch

from promptopt.config.compose import compose
from promptopt.learners import learner_class
from promptopt.policy.backbone import Backbone, find_backbone
from promptopt.policy.instruction_policy import InstructionPolicy
from promptopt.policy.lora import LoraWordPolicy
from promptopt.prompts.instructions import Brief, Parts, Shown, whole_sentences
from promptopt.prompts.words import Vocabulary

PARTS = Parts(["bad", "good", "so-so"], [f"Text: row {number}\nLabel: bad" for number in range(5)], 2)
BRIEF = ["Judge the review."]


def random(seed=0):
    return torch.Generator().manual_seed(seed)


def build(folder, adaptor, checkpointing=False, style="instruction", value_head=False):
    keys = {"policy_lm.adaptor": adaptor, "policy_lm.gradient_checkpointing": str(checkpointing), "prompt.length": "6"}
    settings = compose(keys | {"prompt.style": style, "policy_lm.hidden": "8"})
    backbone = Backbone(find_backbone(folder, None), torch.device("cpu"))
    kind, parts = (InstructionPolicy, PARTS)
    if style == "words":
        kind, parts = LoraWordPolicy, Vocabulary(list(backbone.words)[:20])
    return kind(backbone, parts, settings.policy_lm, settings.prompt, random(), value_head), backbone, settings


def nudge(policy):
    for name, tensor in policy.adaptor.named_parameters():
        tensor.data += (1e-3 if name == "order" else 0.05) * torch.randn(tensor.shape, generator=random(1))


def test_a_cut_off_sentence_and_quotes_are_dropped():
    assert whole_sentences('"Name the topic.  Be brief!\nThen ex') == "Name the topic. Be brief!"
    assert whole_sentences("Name the") == ""


def test_the_labels_are_listed_unless_the_sentences_name_them_all():
    prompt = PARTS.joined("Judge it.", [2, 0, 1], [4])
    assert prompt == "Judge it. Answer with only so-so, bad or good.\n\nText: row 4\nLabel: bad"
    assert PARTS.sentences(prompt) == "Judge it."
    assert PARTS.joined("Is it Good, bad or so-so?", [0, 1, 2], []) == "Is it Good, bad or so-so?"


def test_a_brief_shows_mistakes_and_sheds_its_description_last():
    brief = Brief("Sort reviews.", "Judge it.", ["bad", "good"], [Shown("Fine", "good")], [Shown("Meh", "bad", "good")])
    assert "Text: Meh\nLabel: bad (not good)" in brief.text() and '"Judge it."' in brief.text()
    while shorter := brief.shorter():
        brief = shorter
    assert "Sort reviews." in brief.text() and "Meh" not in brief.text()


@pytest.mark.parametrize(
    ("family", "adaptor"),
    [("long_instruct", "mlp"), ("long_instruct", "lora"), ("long_gpt2", "lora"), ("mamba", "mlp")],
)
def test_an_update_sees_the_probabilities_that_were_sampled_from(tiny, family, adaptor):
    policy, _, _ = build(tiny(family), adaptor)
    nudge(policy)
    texts, rollout = policy.sample(8, random(), BRIEF)
    again = policy.logits(rollout).log_softmax(-1).gather(-1, rollout.actions[..., None])[..., 0]
    torch.testing.assert_close(again, rollout.log_probs, atol=1e-3, rtol=0)
    assert all(len(set(text.split("\n\n")[1:])) == 2 and "so-so" in text for text in texts)
    _, greedy = policy.sample(1, None, BRIEF)
    assert torch.equal(policy.logits(greedy).argmax(-1), greedy.actions)


@pytest.mark.parametrize("style", ["instruction", "words"])
def test_the_reference_of_lora_is_the_model_with_the_adapter_off(tiny, style):
    policy, backbone, _ = build(tiny("long_instruct"), "lora", style=style)
    start, plain = copy.deepcopy(policy.adaptor), Backbone(backbone.source, torch.device("cpu")).model
    nudge(policy)
    _, rollout = policy.sample(4, random(), BRIEF)
    prior = policy.prior(rollout).expand_as(policy.logits(rollout))
    torch.testing.assert_close(policy.logits(rollout, start), prior, atol=1e-4, rtol=0)
    assert not torch.allclose(policy.logits(rollout), prior, atol=1e-2)
    if style == "instruction":
        ids = rollout.states["ids"][0]
        own = plain.base_model(input_ids=ids[ids >= 0][None]).last_hidden_state[0, -1]
        torch.testing.assert_close(rollout.states["hidden"][0, -1], own)


@pytest.mark.parametrize(("family", "style"), [("long_instruct", "instruction"), ("long_gpt2", "words")])
def test_checkpointing_gives_every_lora_tensor_the_same_gradient_and_keeps_less(tiny, family, style):
    gradients, kept = [], []
    for checkpointing in (False, True):
        policy, backbone, _ = build(tiny(family), "lora", checkpointing, style)
        nudge(policy)
        _, rollout = policy.sample(4, random(), BRIEF)
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda each, to=saved: to.append(each) or each, lambda x: x):
            logits = policy.logits(rollout)
        logits.log_softmax(-1).gather(-1, rollout.actions[..., None]).sum().backward()
        gradients.append({name: each.grad for name, each in policy.adaptor.named_parameters() if "lora" in name})
        kept.append(len(saved))
        assert all(each.grad is None for name, each in backbone.model.named_parameters() if "lora" not in name)
    assert any("-1-" in name for name in gradients[0]) and all(each.any() for each in gradients[1].values())
    torch.testing.assert_close(*gradients)
    assert kept[1] < kept[0] / 2


@pytest.mark.parametrize("name", ["sql", "reinforce", "ppo"])
@pytest.mark.parametrize("adaptor", ["mlp", "lora"])
def test_each_learner_changes_every_tensor_and_learns_the_rewarded_order(tiny, name, adaptor):
    policy, _, settings = build(tiny("long_instruct", 1), adaptor, adaptor == "lora", value_head=name == "ppo")
    learner = learner_class(name)(policy, settings.learner.model_copy(update={"replay": 1, "updates": 1, "lr": 4e-4}))
    before = copy.deepcopy(policy.adaptor.state_dict())
    for step in range(6):
        texts, rollout = policy.sample(6, random(step), BRIEF)
        learner.update(rollout, torch.tensor([float("only so-so" in text) for text in texts]), 0.0, random())
    assert not [key for key, tensor in policy.adaptor.state_dict().items() if torch.equal(tensor, before[key])]
    assert "only so-so" in policy.sample(1, None, BRIEF)[0][0]
