"""A policy's tensors as text, so that the JSON export of a per-input run is whole."""

import base64
from collections.abc import Sequence

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save

from promptopt.errors import UserError
from promptopt.policy.backbone import Backbone
from promptopt.policy.policy import Policy, Vocabulary
from promptopt.settings import PolicySettings, PromptSettings


def pack(policy: Policy) -> str:
    """Safetensors, in base64."""
    prior = policy.vocabulary.prior
    tensors = policy.weights() | ({} if prior is None else {"prior": prior.contiguous()})
    return base64.b64encode(save(tensors)).decode()


def unpack(
    packed: str, pieces: Sequence[str], backbone: Backbone, settings: PolicySettings, prompt: PromptSettings
) -> Policy:
    try:
        tensors = load(base64.b64decode(packed))
        vocabulary = Vocabulary(pieces, tensors.pop("prior", None))
        return Policy(backbone, vocabulary, settings, prompt, torch.Generator()).with_weights(tensors)
    except (KeyError, RuntimeError, SafetensorError, ValueError) as error:
        raise UserError(f"The export's policy is damaged, or was not made for {settings.name}: {error}") from error
