"""The policy that writes a few words, with LoRA in place of the MLP."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from promptopt.policy.backbone import Backbone
from promptopt.policy.interface import Rollout, gumbel_noise
from promptopt.policy.lora import LoraModel
from promptopt.prompts.vocabulary import Vocabulary
from promptopt.prompts.wording import Wording
from promptopt.settings import PolicySettings, PromptSettings


class LoraWordPolicy:
    """A `Policy` whose logits are the vocabulary's prior, plus the change that LoRA makes in the policy LM's own.

    Its rollouts' states are `frozen`, the hidden states with the adapter off.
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
        self.vocabulary, self.prompt, device = vocabulary, prompt, backbone.device
        self._model = LoraModel(backbone.model, generator, settings.gradient_checkpointing, value_head)
        self.adaptor = self._model.adaptor
        self._tokens, rows = backbone.tokens_and_rows(vocabulary.pieces)
        self._rows = rows - rows.mean(0)
        self._start = torch.tensor(backbone.start(settings.context or ""), device=device)
        prior = torch.zeros(prompt.length, len(self._tokens)) if vocabulary.prior is None else vocabulary.prior
        self._prior = prior.log_softmax(-1).to(device)

    @torch.no_grad()
    def sample(
        self, count: int, generator: torch.Generator | None, inputs: Sequence[str] = ()
    ) -> tuple[list[str], Rollout]:
        actions = self._tokens.new_zeros(count, self.prompt.length)
        noise = gumbel_noise((*actions.shape, len(self._tokens)), generator).to(actions.device)
        # No state depends on a later word, so the last pass has them all right.
        for position in range(self.prompt.length):
            frozen = self._model.frozen_states(self._ids(actions))[:, -self.prompt.length :]
            logits = self._logits(actions, frozen, self.adaptor)
            actions[:, position] = (logits + noise)[:, position].argmax(-1)
        texts = ["".join(self.vocabulary.pieces[i] for i in row) for row in actions.tolist()]
        texts = [Wording(self.prompt).enforce(text.strip() if self.prompt.strip else text) for text in texts]
        return texts, Rollout.sampled(logits, actions, self._values(frozen), {"frozen": frozen})

    def logits(self, rollout: Rollout, adaptor: nn.Module | None = None) -> Tensor:
        return self._logits(rollout.actions, rollout.states["frozen"], adaptor or self.adaptor)

    def prior(self, rollout: Rollout) -> Tensor:
        return self._prior

    def values(self, rollout: Rollout) -> Tensor:
        return self._values(rollout.states["frozen"])

    def constants(self) -> dict[str, Tensor]:
        return {} if self.vocabulary.prior is None else {"prior": self.vocabulary.prior.contiguous()}

    def _values(self, frozen: Tensor) -> Tensor:
        return self.adaptor.values(nn.functional.layer_norm(frozen, frozen.shape[-1:]))

    def _logits(self, actions: Tensor, frozen: Tensor, adaptor: nn.Module) -> Tensor:
        states = self._model.states(self._ids(actions.flatten(0, -2)), adaptor)[:, -self.prompt.length :]
        return self._prior + (states.reshape_as(frozen) - frozen) @ self._rows.T

    def _ids(self, actions: Tensor) -> Tensor:
        return torch.cat([self._start.expand(len(actions), -1), self._tokens[actions[:, :-1]]], 1)
