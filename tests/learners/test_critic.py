import torch

from promptopt.learners.fitted_q import Critic, entropy, soft_policy


def test_the_critic_finds_each_words_value_though_every_step_has_its_own_zero():
    random = torch.Generator().manual_seed(0)
    embeddings = torch.randn(50, 8, generator=random)
    true, critic = torch.stack([embeddings[:, 0], -embeddings[:, 1]]), Critic(embeddings, 2)
    for _ in range(30):
        # The last ten words are never sampled, and get their values from the words that are like them.
        actions = torch.randint(40, (16, 2), generator=random)
        scores = true[torch.arange(2), actions].sum(1) + torch.randn(16, generator=random)
        values = critic.learn(actions, scores - scores.mean())
    for words in (slice(40), slice(40, 50)):
        assert torch.corrcoef(torch.stack([values[:, words].flatten(), true[:, words].flatten()]))[0, 1] > 0.9


def test_the_soft_policy_has_the_entropy_that_is_asked_for():
    values = torch.randn(3, 50, generator=torch.Generator().manual_seed(0))
    policy = soft_policy(torch.zeros(3, 50).log_softmax(-1), values, 1.5)
    assert abs(entropy(policy) - 1.5) < 0.05 and torch.equal(policy.argmax(1), values.argmax(1))
