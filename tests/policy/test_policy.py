import pytest
import torch

from promptopt.prompts.words import is_plain_word, is_whole_word
from promptopt.search.sampling import generator

MODES = [
    [],
    ["search.propose=false"],
    ["prompt.fluent=true"],
    ["experiment=paper"],
    ["experiment=paper", "prompt.fluent=true"],
]


def sampled(problem, *overrides, count=8, trained=False):
    policy = problem(*overrides).search().learner.policy
    if trained:  # a new adaptor gives about 0 whatever it reads
        for layer in (policy.adaptor.first, policy.adaptor.last):
            torch.nn.init.normal_(layer.weight, std=0.1, generator=generator(1))
    texts, rollout = policy.sample(count, generator(0))
    choices = (
        rollout.states["allowed"].gather(-1, rollout.actions[..., None])[..., 0]
        if policy.prompt.fluent
        else rollout.actions
    )
    return policy, texts, rollout, policy.tokens[choices]


def whole_forward(policy, tokens):
    ids = torch.cat([torch.full((len(tokens), 1), policy.backbone.tokenizer.eos_token_id), tokens[:, :-1]], 1)
    return policy.backbone.model(ids, output_hidden_states=True)


@pytest.mark.parametrize("mode", MODES)
def test_a_rollout_is_enough_to_recompute_its_log_probs(problem, mode):
    policy, texts, rollout, tokens = sampled(problem, *mode, trained=True)
    again = policy.logits(rollout).log_softmax(-1).gather(-1, rollout.actions[..., None])[..., 0]
    torch.testing.assert_close(again, rollout.log_probs)
    decoded = policy.backbone.tokenizer.batch_decode(tokens)
    assert texts == (decoded if "experiment=paper" in mode else [text.strip() for text in decoded])


def test_incremental_decoding_matches_a_whole_forward(problem):
    policy, _, rollout, tokens = sampled(problem, "experiment=paper")
    torch.testing.assert_close(
        rollout.states["features"], whole_forward(policy, tokens).hidden_states[-1], atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("context", ["", "It was so good"])
def test_the_context_steers_the_states_and_is_no_part_of_the_rollout(problem, context):
    policy, texts, rollout, tokens = sampled(problem, "experiment=paper", "learner=ppo", f"policy_lm.context={context}")
    read = torch.tensor(policy.backbone.encode(f" {context}".rstrip()), dtype=torch.long).expand(len(tokens), -1)
    states = whole_forward(policy, torch.cat([read, tokens], 1)).hidden_states[-1]
    torch.testing.assert_close(rollout.states["features"], states[:, read.shape[1] :], atol=1e-4, rtol=0)
    assert {tensor.shape[:2] for tensor in rollout.tensors().values()} == {(8, 5)}
    assert texts == policy.backbone.tokenizer.batch_decode(tokens)


def test_each_token_passes_through_the_backbone_once(problem):
    search = problem("prompt.length=5", "search.prompts=16").search()
    shapes = []
    search.learner.policy.backbone.model.base_model.wte.register_forward_hook(lambda m, i, o: shapes.append(i[0].shape))
    next(search.steps())
    assert shapes == [(16, 1)] * 4  # the start was read once for the whole run, and the last token has no successor


def test_the_policy_starts_as_its_prior_and_samples_it(problem):
    policy, _, rollout, _ = sampled(problem, "search.words=2", "prompt.length=2", count=4000)
    prior = policy.vocabulary.prior.softmax(-1)
    torch.testing.assert_close(policy.logits(rollout)[0].softmax(-1), prior)
    shares = torch.nn.functional.one_hot(rollout.actions, prior.shape[1]).float().mean(0)
    torch.testing.assert_close(shares, prior, atol=0.03, rtol=0)


def test_top_k_limits_sampling_but_not_the_distribution(problem):
    policy, _, rollout, _ = sampled(problem, "policy_lm.top_k=2", count=200)
    assert all(len(actions.unique()) == 2 for actions in rollout.actions.T)
    whole = policy.logits(rollout).log_softmax(-1)
    assert whole.isfinite().all()
    torch.testing.assert_close(rollout.log_probs, whole.gather(-1, rollout.actions[..., None])[..., 0])


def test_fluent_mode_keeps_to_the_twenty_likeliest(problem):
    policy, _, _, tokens = sampled(problem, "prompt.fluent=true", count=64)
    logits = whole_forward(policy, tokens).logits
    better = (logits[..., policy.tokens] > logits.gather(-1, tokens[..., None])).sum(-1)
    assert 10 < better.max() < 20


def test_special_and_broken_tokens_are_never_offered(problem):
    backbone = problem().backbone
    assert backbone.tokenizer.eos_token_id not in backbone.pieces.values()
    assert 400 < len(backbone.pieces) < len(backbone.tokenizer) - 128
    assert all(backbone.encode(text) == [token] for text, token in backbone.pieces.items())


def test_plain_words():
    assert all(map(is_plain_word, [" Great", " a", " classic", " assess", " grape", " café"]))
    assert not any(map(is_plain_word, ["ing", " 12", " ${", " x", " Fucking", " ass", " nipples"]))


def test_prompts_are_made_of_whole_words(problem):
    assert all(map(is_whole_word, [" Great", " a", " I", " be", " consequence", " London", " VERY"]))
    assert not any(map(is_whole_word, [" consequ", " unavoid", " Synt", " didn", " Gl", " pl", " damn"]))
    backbone = problem().backbone
    assert " th" in backbone.pieces and " th" not in backbone.words and " the" in backbone.words


def test_inputs_of_mixed_lengths_are_read_as_if_alone(problem):
    policy = problem("search.propose=false").search().learner.policy
    torch.nn.init.normal_(policy.adaptor.last.weight, generator=generator(0))
    texts = ["Hm.", "The last train left before we had found the platform.", "on " * 500, "<|endoftext|>"]
    prompts, together = policy.sample(2, None, texts)
    for index, text in enumerate(texts * 2):
        (prompt,), alone = policy.sample(1, None, [text])
        assert prompt == prompts[index]
        torch.testing.assert_close(together.states["features"][index], alone.states["features"][0], atol=1e-3, rtol=0)
    assert len(set(prompts)) > 2
