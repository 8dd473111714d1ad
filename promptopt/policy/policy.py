"""The distribution over prompts, and the one loop that decodes from it."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

import torch
from torch import Tensor
from torch.nn import functional

from promptopt.policy.adaptor import Adaptor
from promptopt.policy.backbone import Backbone
from promptopt.prompts.wording import Wording
from promptopt.settings import PolicySettings, PromptSettings

FLUENT_CHOICES = 20
WRITING_BATCH = 32
# How strongly the adaptor is told which position it is at, beside inputs of deviation 1.
POSITION_WEIGHT = 8.0


@dataclass(frozen=True)
class Vocabulary:
    """The texts of the tokens that a prompt may use, and how promising each is at each position."""

    pieces: Sequence[str]
    prior: Tensor | None = None  # [positions, pieces], unnormalised log-probabilities


@dataclass(frozen=True)
class Rollout:
    """What sampling saw and chose. Nothing here has a graph, and updates re-run only the adaptor on it.

    Each tensor starts with [prompts, positions].
    """

    features: Tensor  # [..., adaptor inputs]
    # Only in fluent mode do the choices depend on the state. Otherwise these two are [..., 0].
    prior: Tensor  # [..., choices]
    allowed: Tensor  # [..., choices], indices into the vocabulary
    actions: Tensor  # indices into the choices
    log_probs: Tensor
    entropies: Tensor
    values: Tensor  # of the state before each token

    def tensors(self) -> dict[str, Tensor]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def select(self, prompts: Tensor) -> "Rollout":
        return Rollout(**{name: tensor[prompts] for name, tensor in self.tensors().items()})

    @staticmethod
    def stack(rollouts: Sequence["Rollout"], dim: int = 0) -> "Rollout":
        names = rollouts[0].tensors()
        return Rollout(**{name: torch.stack([getattr(each, name) for each in rollouts], dim) for name in names})


class Policy:
    def __init__(
        self,
        backbone: Backbone,
        vocabulary: Vocabulary,
        settings: PolicySettings,
        prompt: PromptSettings,
        generator: torch.Generator,
        value_head: bool = False,
    ) -> None:
        self.backbone = backbone
        self.vocabulary = vocabulary
        self.settings = settings
        self.prompt = prompt
        self.tokens = torch.tensor([backbone.pieces[piece] for piece in vocabulary.pieces], device=backbone.device)
        self.rows = backbone.head[self.tokens]  # [vocabulary, width]
        self._wording = Wording(prompt)
        self._start = backbone.decoding(settings.context or "")
        self._paper = settings.init == "paper"
        flat = torch.full((prompt.length, 1), 0.0 if self._paper else -math.log(len(self.tokens)))
        self._prior = (flat if vocabulary.prior is None else vocabulary.prior.log_softmax(-1)).to(backbone.device)
        self._choice_count = min(FLUENT_CHOICES, len(self.tokens)) if prompt.fluent else len(self.tokens)
        width = self.rows.shape[1]
        inputs = width if self._paper else width + prompt.length
        self.adaptor = Adaptor(inputs, settings.hidden, width, settings.init, generator, value_head)
        self.adaptor.to(backbone.device)
        if not self._paper:
            # GPT-2's states and rows share a few huge directions, which would drown what tells tokens apart.
            self.rows = self.rows - self.rows.mean(0)
            states = self._typical_states(generator)
            self._mean, self._deviation = states.mean(0), states.std(0) + 1e-3

    def prior(self, rollout: Rollout) -> Tensor:
        """The log-prior in a rollout's states, to broadcast against its logits."""
        return rollout.prior if self.prompt.fluent else self._prior

    def logits(self, rollout: Rollout, adaptor: Adaptor | None = None) -> Tensor:
        """[..., choices]: the logits in the states of a rollout, under this adaptor or another."""
        return self._logits(rollout.features, self.prior(rollout), rollout.allowed, adaptor or self.adaptor)

    @torch.no_grad()
    def sample(
        self, count: int, generator: torch.Generator | None, inputs: Sequence[str] = ()
    ) -> tuple[list[str], Rollout]:
        """Prompts, and how they came about. Without a generator, decoding is greedy.

        With `inputs`, the policy reads each and writes `count` prompts for it, in the order [count, inputs].
        """
        context = self.settings.context or ""
        start = self.backbone.decoding(context, inputs, self.prompt.length) if inputs else self._start
        decoding = start.repeated(count)
        steps, chosen = [], []
        noise = self._noise(len(decoding.hidden), generator)
        for position in range(self.prompt.length):
            features = self._features(decoding.hidden, position)
            own_prior, allowed = self._choices(decoding.hidden)
            prior = own_prior if self.prompt.fluent else self._prior[position]
            log_probs = self._logits(features, prior, allowed, self.adaptor).log_softmax(-1)
            actions = (_top_k(log_probs, self.settings.top_k) + noise[position]).argmax(-1, keepdim=True)
            entropies = -(log_probs.exp() * log_probs).sum(-1)
            taken = log_probs.gather(-1, actions)
            values = self.adaptor.values(features)
            steps.append(Rollout(features, own_prior, allowed, actions[:, 0], taken[:, 0], entropies, values))
            chosen.append((allowed.gather(-1, actions) if self.prompt.fluent else actions)[:, 0])
            if position + 1 < self.prompt.length:
                decoding.advance(self.tokens[chosen[-1]])
        texts = ["".join(self.vocabulary.pieces[i] for i in row) for row in torch.stack(chosen, 1).tolist()]
        texts = [self._wording.enforce(text.strip() if self.prompt.strip else text) for text in texts]
        return texts, Rollout.stack(steps, dim=1)

    def write(self, inputs: Sequence[str]) -> list[str]:
        """The greedy prompt for each input."""
        batches = (inputs[start : start + WRITING_BATCH] for start in range(0, len(inputs), WRITING_BATCH))
        return [prompt for batch in batches for prompt in self.sample(1, None, batch)[0]]

    def weights(self) -> dict[str, Tensor]:
        """A copy of all that `with_weights` needs to write as this policy does now."""
        scaling = {} if self._paper else {"mean": self._mean, "deviation": self._deviation}
        own = {name: tensor for name, tensor in self.adaptor.state_dict().items() if not name.startswith("value")}
        return {name: tensor.to("cpu", copy=True) for name, tensor in (own | scaling).items()}

    def with_weights(self, weights: Mapping[str, Tensor]) -> "Policy":
        other, tensors = copy.copy(self), {name: tensor.to(self.backbone.device) for name, tensor in weights.items()}
        other.adaptor = copy.deepcopy(self.adaptor)
        other.adaptor.value = None
        if not self._paper:
            other._mean, other._deviation = tensors.pop("mean"), tensors.pop("deviation")
        other.adaptor.load_state_dict(tensors)
        return other

    def _logits(self, features: Tensor, prior: Tensor, allowed: Tensor, adaptor: Adaptor) -> Tensor:
        output, prior = adaptor(features), prior + self.settings.logit_bias
        if self.prompt.fluent:
            return prior + (self.rows[allowed] @ output[..., None])[..., 0]
        return prior + output @ self.rows.T

    def _features(self, hidden: Tensor, position: int) -> Tensor:
        if self._paper:
            return hidden
        features = functional.pad((hidden - self._mean) / self._deviation, (0, self.prompt.length))
        features[:, hidden.shape[1] + position] = POSITION_WEIGHT
        return features

    def _choices(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """In fluent mode: the prior over the tokens that may come next, and which those are."""
        if not self.prompt.fluent:
            return hidden.new_empty(len(hidden), 0), self.tokens.new_empty(len(hidden), 0)
        prior, allowed = (hidden @ self.backbone.head.T)[:, self.tokens].topk(self._choice_count)
        return torch.zeros_like(prior) if self._paper else prior.log_softmax(-1), allowed

    def _noise(self, count: int, generator: torch.Generator | None) -> Tensor:
        """Gumbel noise, drawn on the CPU in one go: adding it and taking the maximum samples a softmax."""
        noise = torch.zeros(self.prompt.length, count, self._choice_count)
        if generator is not None:
            noise = -noise.exponential_(generator=generator).clamp_(min=1e-20).log()
        return noise.to(self.backbone.device)

    def _typical_states(self, generator: torch.Generator) -> Tensor:
        decoding = self._start.repeated(64)
        states = []
        for drawn in torch.randint(len(self.tokens), (self.prompt.length, 64), generator=generator):
            decoding.advance(self.tokens[drawn.to(self.tokens.device)])
            states.append(decoding.hidden)
        return torch.cat([*states, self._start.hidden.expand(64, -1)])


def _top_k(log_probs: Tensor, k: int | None) -> Tensor:
    if k is None or k >= log_probs.shape[-1]:
        return log_probs
    kept = log_probs.topk(k)
    return torch.full_like(log_probs, -torch.inf).scatter(-1, kept.indices, kept.values)
