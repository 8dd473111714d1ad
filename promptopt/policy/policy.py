"""The policy samples prompts. The default one writes a few words, with an MLP between a frozen GPT-2 and its head."""

import base64
import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, nn
from torch.nn import functional

from promptopt.errors import UserError
from promptopt.policy.backbone import Backbone
from promptopt.prompts.words import Vocabulary, Wording
from promptopt.settings import PolicySettings, PromptSettings


@dataclass(frozen=True)
class Rollout:
    """A rollout holds the choices that made a batch of prompts. Each tensor starts with [prompts, positions].

    Nothing here has a graph. An update asks the policy for the logits of these states again.
    """

    actions: Tensor  # indices into the logits
    log_probs: Tensor
    entropies: Tensor
    values: Tensor  # of the state before each token
    # These are whatever the policy needs to compute its logits again.
    states: Mapping[str, Tensor]

    @staticmethod
    def of(tensors: Mapping[str, Tensor]) -> "Rollout":
        """This is the inverse of `tensors`."""
        rest = dict(tensors)
        return Rollout(rest.pop("actions"), rest.pop("log_probs"), rest.pop("entropies"), rest.pop("values"), rest)

    @staticmethod
    def sampled(logits: Tensor, actions: Tensor, values: Tensor, states: Mapping[str, Tensor]) -> "Rollout":
        log_probs = logits.log_softmax(-1)
        entropies = -(log_probs.exp() * log_probs).sum(-1)
        return Rollout(actions, taken(log_probs, actions), entropies, values, states)

    def tensors(self) -> dict[str, Tensor]:
        own = {"actions": self.actions, "log_probs": self.log_probs, "entropies": self.entropies, "values": self.values}
        return {**self.states, **own}

    def select(self, prompts: Tensor) -> "Rollout":
        return Rollout.of({name: tensor[prompts] for name, tensor in self.tensors().items()})

    @staticmethod
    def stack(rollouts: Sequence["Rollout"], dim: int = 0) -> "Rollout":
        tensors = [each.tensors() for each in rollouts]
        return Rollout.of({name: torch.stack([each[name] for each in tensors], dim) for name in tensors[0]})


def gumbel_noise(shape: Sequence[int], generator: torch.Generator | None) -> Tensor:
    """Adding it to logits and taking the maximum samples their softmax. Without a generator it is 0, which is greedy.

    It is drawn on the CPU, so a seed gives the same prompts on every device.
    """
    noise = torch.zeros(*shape)
    return noise if generator is None else -noise.exponential_(generator=generator).clamp_(min=1e-20).log()


class Policy(Protocol):
    """A policy is a distribution over prompts, whose `adaptor` is the only thing that a run trains."""

    @property
    def adaptor(self) -> nn.Module: ...

    def sample(
        self, count: int, generator: torch.Generator | None, inputs: Sequence[str] = ()
    ) -> tuple[list[str], Rollout]:
        """Return the texts of `count` prompts, and how they came about. Without a generator, decoding is greedy.

        With `inputs`, the policy reads each and writes `count` prompts for it, in the order [count, inputs].
        """

    def logits(self, rollout: Rollout, adaptor: nn.Module | None = None) -> Tensor:
        """Return the logits [..., positions, choices] in a rollout's states, under the adaptor or a copy of it."""

    def prior(self, rollout: Rollout) -> Tensor | None:
        """Return the fixed log-probabilities that the logits include, in a shape that broadcasts against them."""

    def values(self, rollout: Rollout) -> Tensor:
        """Return the reward [..., positions] that is expected from each state on, with a graph."""

    def constants(self) -> dict[str, Tensor]:
        """Return what a checkpoint needs, beside the adaptor, to build this policy again."""


def taken(values: Tensor, actions: Tensor) -> Tensor:
    return values.gather(-1, actions[..., None])[..., 0]


def new_value_head(width: int) -> nn.Module:
    """Return a value head that starts at 0."""
    layer = nn.utils.skip_init(nn.Linear, width, 1)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class Adaptor(nn.Module):
    """The adaptor is all that is trained: two linear layers, and a value head for the learners that need one."""

    def __init__(
        self,
        inputs: int,
        hidden: int,
        outputs: int,
        init: Literal["zero", "paper"],
        generator: torch.Generator,
        value_head: bool = False,
    ) -> None:
        """With `zero`, the output starts at exactly 0, so that the policy starts as its prior."""
        super().__init__()
        # skip_init leaves torch's global random state alone.
        self.first = nn.utils.skip_init(nn.Linear, inputs, hidden)
        self.last = nn.utils.skip_init(nn.Linear, hidden, outputs)
        gains = (1e-4, 1e-4) if init == "paper" else (1.0, 0.0)
        for layer, gain in zip((self.first, self.last), gains, strict=True):
            nn.init.xavier_uniform_(layer.weight, gain, generator)
            nn.init.constant_(layer.bias, -1e-4 if init == "paper" else 0.0)
        self.value = new_value_head(hidden) if value_head else None

    def forward(self, features: Tensor) -> Tensor:
        return self.last(self.first(features).relu())

    def values(self, features: Tensor) -> Tensor:
        """Return the reward that is expected from each state on. Without a value head, it is 0."""
        if self.value is None:
            return features.new_zeros(features.shape[:-1])
        return self.value(self.first(features).relu())[..., 0]


FLUENT_CHOICES = 20
# How strongly the adaptor is told which position it is at, beside inputs of deviation 1.
POSITION_WEIGHT = 8.0


class WordPolicy:
    """This `Policy` picks each of a prompt's tokens from a vocabulary.

    Its rollouts' states are `features`, the adaptor's inputs. In fluent mode the choices depend on the state, so
    `allowed` holds their indices in the vocabulary and `prior` their log-prior. Otherwise those two are empty.
    """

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
        self.tokens, self.rows = backbone.tokens_and_rows(vocabulary.pieces)
        self._wording = Wording(prompt)
        self._start = backbone.decoding(settings.context or "")
        self._paper = settings.init == "paper"
        flat = torch.full((prompt.length, 1), 0.0 if self._paper else -math.log(len(self.tokens)))
        self.log_prior = (flat if vocabulary.prior is None else vocabulary.prior.log_softmax(-1)).to(backbone.device)
        self._choice_count = min(FLUENT_CHOICES, len(self.tokens)) if prompt.fluent else len(self.tokens)
        width = self.rows.shape[1]
        inputs = width if self._paper else width + prompt.length
        self.adaptor = Adaptor(inputs, settings.hidden, width, settings.init, generator, value_head)
        self.adaptor.to(backbone.device)
        self._scaling: dict[str, Tensor] = {}
        if not self._paper:
            # GPT-2's states and rows share a few huge directions, which would drown what tells tokens apart.
            self.rows = self.rows - self.rows.mean(0)
            states = self._typical_states(generator)
            self._scaling = {"mean": states.mean(0), "deviation": states.std(0) + 1e-3}

    def prior(self, rollout: Rollout) -> Tensor:
        return rollout.states["prior"] if self.prompt.fluent else self.log_prior

    def logits(self, rollout: Rollout, adaptor: nn.Module | None = None) -> Tensor:
        states = rollout.states
        return self._logits(states["features"], self.prior(rollout), states["allowed"], adaptor or self.adaptor)

    def values(self, rollout: Rollout) -> Tensor:
        return self.adaptor.values(rollout.states["features"])

    @torch.no_grad()
    def sample(
        self, count: int, generator: torch.Generator | None, inputs: Sequence[str] = ()
    ) -> tuple[list[str], Rollout]:
        context = self.settings.context or ""
        start = self.backbone.decoding(context, inputs, self.prompt.length) if inputs else self._start
        sequences = start.repeated(count)
        steps = []
        chosen = []
        noise = gumbel_noise((self.prompt.length, len(sequences.hidden), self._choice_count), generator)
        noise = noise.to(self.backbone.device)
        for position in range(self.prompt.length):
            features = self._features(sequences.hidden, position)
            own_prior, allowed = self._choices(sequences.hidden)
            prior = own_prior if self.prompt.fluent else self.log_prior[position]
            logits = self._logits(features, prior, allowed, self.adaptor)
            actions = (_top_k(logits.log_softmax(-1), self.settings.top_k) + noise[position]).argmax(-1)
            states = {"features": features, "prior": own_prior, "allowed": allowed}
            steps.append(Rollout.sampled(logits, actions, self.adaptor.values(features), states))
            chosen.append(taken(allowed, actions) if self.prompt.fluent else actions)
            if position + 1 < self.prompt.length:
                sequences.advance(self.tokens[chosen[-1]])
        texts = [self.vocabulary.spell(row, self._wording) for row in torch.stack(chosen, 1).tolist()]
        return texts, Rollout.stack(steps, dim=1)

    def constants(self) -> dict[str, Tensor]:
        return {} if self.vocabulary.prior is None else {"prior": self.vocabulary.prior.contiguous()}

    def weights(self) -> dict[str, Tensor]:
        """Copy all that `with_weights` needs to write as this policy does now."""
        own = {name: tensor for name, tensor in self.adaptor.state_dict().items() if not name.startswith("value")}
        return {name: tensor.to("cpu", copy=True) for name, tensor in (own | self._scaling).items()}

    def with_weights(self, weights: Mapping[str, Tensor]) -> Self:
        tensors = {name: tensor.to(self.backbone.device) for name, tensor in weights.items()}
        other = copy.copy(self)
        other._scaling = {name: tensors.pop(name) for name in self._scaling}
        other.adaptor = copy.deepcopy(self.adaptor)
        other.adaptor.value = None
        other.adaptor.load_state_dict(tensors)
        return other

    def exported(self) -> dict[str, Any]:
        """Return the `policy` field of the export of a run that writes a prompt for each input."""
        return {
            "policy_lm": self.settings.model_copy(update={"revision": self.backbone.revision}),
            "prompt": self.prompt,
            "pieces": list(self.vocabulary.pieces),
            "tensors": base64.b64encode(save(self.weights() | self.constants())).decode(),
        }

    @staticmethod
    def from_export(
        backbone: Backbone, policy_lm: PolicySettings, prompt: PromptSettings, pieces: Sequence[str], tensors: str
    ) -> "WordPolicy":
        try:
            weights = load(base64.b64decode(tensors))
            vocabulary = Vocabulary(pieces, weights.pop("prior", None))
            return WordPolicy(backbone, vocabulary, policy_lm, prompt, torch.Generator()).with_weights(weights)
        except (KeyError, RuntimeError, SafetensorError, ValueError) as error:
            raise UserError(f"The export's policy is damaged, or was not made for {policy_lm.name}: {error}") from error

    def _logits(self, features: Tensor, prior: Tensor, allowed: Tensor, adaptor: nn.Module) -> Tensor:
        output = adaptor(features)
        prior = prior + self.settings.logit_bias
        if self.prompt.fluent:
            return prior + (self.rows[allowed] @ output[..., None])[..., 0]
        return prior + output @ self.rows.T

    def _features(self, hidden: Tensor, position: int) -> Tensor:
        if self._paper:
            return hidden
        standardised = (hidden - self._scaling["mean"]) / self._scaling["deviation"]
        features = functional.pad(standardised, (0, self.prompt.length))
        features[:, hidden.shape[1] + position] = POSITION_WEIGHT
        return features

    def _choices(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """In fluent mode, return the prior over the tokens that may come next, and which those are."""
        if not self.prompt.fluent:
            return hidden.new_empty(len(hidden), 0), self.tokens.new_empty(len(hidden), 0)
        prior, allowed = (hidden @ self.backbone.head.T)[:, self.tokens].topk(self._choice_count)
        return torch.zeros_like(prior) if self._paper else prior.log_softmax(-1), allowed

    def _typical_states(self, generator: torch.Generator) -> Tensor:
        sequences = self._start.repeated(64)
        states = []
        for drawn in torch.randint(len(self.tokens), (self.prompt.length, 64), generator=generator):
            sequences.advance(self.tokens[drawn.to(self.tokens.device)])
            states.append(sequences.hidden)
        return torch.cat([*states, self._start.hidden.expand(64, -1)])


def _top_k(log_probs: Tensor, k: int | None) -> Tensor:
    if k is None or k >= log_probs.shape[-1]:
        return log_probs
    kept = log_probs.topk(k)
    return torch.full_like(log_probs, -torch.inf).scatter(-1, kept.indices, kept.values)
