"""Checkpoints: one safetensors file each, with a JSON state and a checksum in its header."""

import hashlib
import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from promptopt.errors import RunError
from promptopt.runs import migrate
from promptopt.runs.storage import check_format, write_atomically, writing

log = logging.getLogger(__name__)

KEEP = 2


@dataclass(frozen=True)
class Checkpoint:
    """A search's state, as JSON and named tensors."""

    state: str
    tensors: Mapping[str, Tensor]


def save_checkpoint(folder: Path, step: int, checkpoint: Checkpoint) -> None:
    tensors = {name: t.detach().to("cpu", copy=True).contiguous() for name, t in checkpoint.tensors.items()}
    # The state is a tensor because the size of a header is limited.
    tensors["state"] = torch.frombuffer(bytearray(checkpoint.state.encode()), dtype=torch.uint8)
    with writing(folder):
        folder.mkdir(exist_ok=True)
        header = {"format": str(migrate.FORMAT), "sha256": _checksum(tensors)}
        write_atomically(folder / f"step-{step:08d}.safetensors", save(tensors, header))
        for old in [*_newest_first(folder)[KEEP:], *folder.glob(".*.partial")]:
            old.unlink()


def load_checkpoint(folder: Path) -> Checkpoint | None:
    """The newest whole checkpoint. Damaged ones are renamed, so that they never push a good one out."""
    files = _newest_first(folder)
    for path in files:
        if checkpoint := _read(path):
            return checkpoint
        with writing(path):
            path.replace(path.with_suffix(".damaged"))
        log.warning("The checkpoint %s is damaged, and is set aside.", path)
    if files:
        raise RunError(
            f"Every checkpoint in {folder} is damaged. The run's other files are untouched. "
            "Resume again to repeat the search from its start."
        )
    return None


def _newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-*.safetensors"), reverse=True)


def _read(path: Path) -> Checkpoint | None:
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
            version = int(header["format"]) if header.get("format", "").isdecimal() else 0
            check_format(version, path)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError:
        return None
    if header.get("sha256") != _checksum(tensors):
        return None
    state = tensors.pop("state").numpy().tobytes().decode()
    return Checkpoint(*migrate.upgraded_checkpoint(version, state, tensors, path))


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, str(tensor.dtype), tensor.shape]).encode())
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()
