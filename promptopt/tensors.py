"""Flat dictionaries of named tensors, which is how checkpoints hold them."""

from collections.abc import Mapping

from torch import Tensor


def with_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name[len(prefix) + 1 :]: tensor for name, tensor in tensors.items() if name.startswith(f"{prefix}.")}


def numbered(prefix: str, tensors: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    """The groups `prefix.0`, `prefix.1` and so on."""
    groups: list[dict[str, Tensor]] = []
    while group := under(f"{prefix}.{len(groups)}", tensors):
        groups.append(group)
    return groups
