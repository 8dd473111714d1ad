"""`policy_lm.adaptor=lora` trains low-rank updates inside the policy LM (Hu et al. 2021), through peft."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from promptopt.errors import UserError
from promptopt.policy.backbone import Backbone
from promptopt.policy.policy import Rollout, gumbel_noise, new_value_head
from promptopt.prompts.words import Vocabulary, Wording
from promptopt.settings import PolicySettings, PromptSettings

RANK = 8


class Lora(nn.Module):
    """This module holds the LoRA tensors alone. The frozen model is no part of it, or of a copy of it."""

    def __init__(self, layers: dict[str, nn.Module], width: int, value_head: bool) -> None:
        super().__init__()
        self.paths = list(layers)
        self.layers = nn.ModuleDict({path.removesuffix(".default").replace(".", "-"): layers[path] for path in layers})
        self.value = new_value_head(width) if value_head else None

    def values(self, features: Tensor) -> Tensor:
        return features.new_zeros(features.shape[:-1]) if self.value is None else self.value(features)[..., 0]


class LoraModel:
    """This policy LM has LoRA in each of its linear layers. It runs with the trained tensors, a copy's, or none."""

    def __init__(self, model: Any, generator: torch.Generator, checkpointing: bool, value_head: bool) -> None:
        from peft import LoraConfig, inject_adapter_in_model

        self._base = model.base_model
        if not hasattr(self._base, "peft_config"):
            config = LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
            try:
                with torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):
                    inject_adapter_in_model(config, self._base)
            except ValueError as error:
                raise UserError(f"peft cannot adapt this policy LM. Set policy_lm.adaptor=mlp. ({error})") from error
            self._base.eval()
            if checkpointing:
                _checkpoint_layers(self._base)
        layers = {path: each for path, each in self._base.named_modules() if _is_lora(path)}
        for path, layer in layers.items():
            start = torch.empty(layer.weight.shape).normal_(0, layer.in_features**-0.5, generator=generator)
            layer.weight.data.copy_(start * (".lora_A." in path))
        self.adaptor = Lora(layers, model.get_output_embeddings().weight.shape[1], value_head).to(model.device)

    def states(self, ids: Tensor, adaptor: nn.Module) -> Tensor:
        """Return the last hidden states [sequences, tokens, width], with a graph only for the trained adaptor."""
        if adaptor is self.adaptor:
            return self._base(input_ids=ids, use_cache=False).last_hidden_state
        assert isinstance(adaptor, Lora)
        return self._with(ids, list(adaptor.layers.parameters()))

    def frozen_states(self, ids: Tensor) -> Tensor:
        """Return the last hidden states with the adapter off."""
        return self._with(ids, [torch.zeros_like(each) for each in self.adaptor.layers.parameters()])

    @torch.no_grad()
    def _with(self, ids: Tensor, tensors: list[Any]) -> Tensor:
        replaced = {f"{path}.weight": tensor for path, tensor in zip(self.adaptor.paths, tensors, strict=True)}
        return functional_call(self._base, replaced, kwargs={"input_ids": ids, "use_cache": False}).last_hidden_state


def _is_lora(path: str) -> bool:
    return path.endswith((".lora_A.default", ".lora_B.default"))


def _checkpoint_layers(model: nn.Module) -> None:
    """transformers' own switch needs training mode, which would turn dropout on.

    Re-entrant checkpointing gives a layer gradients only if its input needs one, and the embeddings are frozen.
    """
    layers = [each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)]
    if not layers:
        raise UserError("This policy LM has no layers to checkpoint. Set policy_lm.gradient_checkpointing=false.")
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)


class LoraWordPolicy:
    """The logits of this `Policy` are the vocabulary's prior, plus the change that LoRA makes in the policy LM's own.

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
        self.vocabulary = vocabulary
        self.prompt = prompt
        self._model = LoraModel(backbone.model, generator, settings.gradient_checkpointing, value_head)
        self.adaptor = self._model.adaptor
        self._tokens, rows = backbone.tokens_and_rows(vocabulary.pieces)
        self._rows = rows - rows.mean(0)
        self._start = torch.tensor(backbone.start(settings.context or ""), device=backbone.device)
        prior = torch.zeros(prompt.length, len(self._tokens)) if vocabulary.prior is None else vocabulary.prior
        self._prior = prior.log_softmax(-1).to(backbone.device)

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
        texts = [self.vocabulary.spell(row, Wording(self.prompt)) for row in actions.tolist()]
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
