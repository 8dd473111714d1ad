"""Finding a pretrained model on the hub or on disk, and loading it frozen, without pickles or remote code."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import RemoteEntryNotFoundError
from safetensors import SafetensorError
from transformers import AutoConfig, AutoTokenizer
from transformers.quantizers import AutoHfQuantizer
from transformers.utils import cached_file, logging

from promptopt.errors import UserError

SAFE_LOADING = {
    "use_safetensors": True,
    "trust_remote_code": False,
    "use_kernels": False,
    # A model's config.json can name a hub kernel in either of these.
    "attn_implementation": None,
    "experts_implementation": None,
}


@dataclass(frozen=True)
class Pretrained:
    """All that is known of a model before its weights load."""

    name: str
    # A hub commit, or for a folder `local-` and a hash that changes when its files do.
    revision: str
    config: Any
    tokenizer: Any

    @property
    def hub_revision(self) -> str | None:
        return hub_revision(self.revision)

    @property
    def positions(self) -> int:
        """The longest sequence that the model takes."""
        config = self.config
        # XLNet, which has no limit, gives -1.
        positions = max(getattr(config, "max_position_embeddings", 0) or 0, 0) or self.tokenizer.model_max_length
        # These families' positions start at 2.
        return int(positions) - 2 * ("roberta" in config.model_type or config.model_type in {"camembert", "mpnet"})

    @property
    def size(self) -> int:
        """About how many weights each token of an input passes through."""
        config = self.config.get_text_config()
        return int(12 * getattr(config, "num_hidden_layers", 0) * getattr(config, "hidden_size", 0) ** 2)

    def unknown_pieces(self, text: str) -> list[str]:
        """Return the parts of a text that the tokenizer turns into its unknown token."""
        found = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        tokens = zip(found["input_ids"], found["offset_mapping"], strict=True)
        return [text[start:end].strip() for token, (start, end) in tokens if token == self.tokenizer.unk_token_id]

    def file(self, name: str) -> Path | None:
        """Return one of the model's files, or None if it has none. A file that cannot be fetched is an error."""
        if Path(self.name).is_dir():
            return path if (path := Path(self.name, name)).is_file() else None
        if known := try_to_load_from_cache(self.name, name, revision=self.revision):
            return Path(known) if isinstance(known, str) else None
        try:
            return Path(hf_hub_download(self.name, name, revision=self.revision))
        except RemoteEntryNotFoundError:
            return None
        except OSError as error:
            raise UserError(f"Could not fetch {name} of {self.name}. Go online, and try again.") from error

    def load(self, auto_class: Any, device: torch.device, dtype: torch.dtype = torch.float32, **options: object) -> Any:
        with self.loading():
            model, report = auto_class.from_pretrained(
                self.name, revision=self.hub_revision, dtype=dtype, output_loading_info=True, **SAFE_LOADING, **options
            )
            model.to(device)
        # A pooler serves only classifiers, whose own head is then missing too.
        if missing := [key for key in report["missing_keys"] if not key.startswith("pooler.")]:
            raise UserError(
                f"{self.name} is not a whole {type(model).__name__}: it has no weights for {min(missing)}. "
                "Use a checkpoint that has the head for this use."
            )
        return model.eval().requires_grad_(False)

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Load weights quietly and without remote code, and explain a failure."""
        quantised = getattr(self.config, "quantization_config", None)
        try:
            # transformers would load an unknown format's numbers as if they were plain weights.
            if quantised and not AutoHfQuantizer.supports_quant_method(quantised):
                raise ValueError("transformers does not know its quantisation method.")
            with _quiet(), _without_hub_kernels():
                yield
        except (ImportError, OSError, RuntimeError, SafetensorError, ValueError) as error:
            if quantised:
                raise UserError(
                    f"{self.name} is quantised and cannot be loaded here: {_gist(error)} "
                    "Install what it needs, use an unquantised checkpoint, or serve it and set task_lm.url."
                ) from error
            if isinstance(error, RuntimeError):
                raise
            rule = "" if isinstance(error, ImportError) else ", which must be safetensors"
            raise UserError(
                f"Could not load the weights of {self.name}{rule}. If a download was cut short, delete it and try "
                f"again. ({_gist(error)})"
            ) from error


def find(name: str, revision: str | None, key: str | None) -> Pretrained:
    """Read a model's config and tokenizer. `key` is the setting to name in a message, or None for a saved model."""
    saved = "A saved run needs it: put its folder back, or go online so that it can be downloaded."
    fix = f"Set {key} to a hub id or a model's folder." if key else saved
    try:
        if Path(name).is_dir():
            revision = _folder_revision(Path(name))
        else:
            revision = Path(cached_file(name, "config.json", revision=revision)).parent.name
        options = {"revision": hub_revision(revision), "trust_remote_code": False}
        config = AutoConfig.from_pretrained(name, **options)
        tokenizer = AutoTokenizer.from_pretrained(name, **options)
    except ImportError as error:
        raise UserError(f"{name} needs a package that is not installed: {_gist(error)}") from error
    except (OSError, ValueError) as error:
        raise UserError(f"Could not find the model {name!r}. {fix} ({_gist(error)})") from error
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{name} has no usable tokenizer: promptopt needs its tokenizer.json. {fix}")
    return Pretrained(name, revision, config, tokenizer)


def hub_revision(revision: str) -> str | None:
    return None if revision.startswith("local-") else revision


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    device = torch.device(name)
    counts = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    if (device.index or 0) >= counts[device.type]:
        raise UserError(f"device={name} is not available on this machine. Use device=auto or device=cpu.")
    return device


def _folder_revision(folder: Path) -> str:
    """Hash the model's files. Large ones are sampled, so that a copied folder keeps its revision cheaply."""
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        if path.suffix in {".safetensors", ".json", ".txt", ".model"}:
            size = path.stat().st_size
            digest.update(f"{path.name}:{size}".encode())
            with path.open("rb") as file:
                for offset in range(0, size, _STRIDE):
                    file.seek(offset, os.SEEK_SET)
                    digest.update(file.read(_SAMPLE if size > _READ_WHOLE else _STRIDE))
    return f"local-{digest.hexdigest()[:16]}"


_READ_WHOLE, _STRIDE, _SAMPLE = 2**30, 2**18, 2**12


@contextmanager
def _without_hub_kernels() -> Iterator[None]:
    """Kernels from the hub are remote code. RWKV and some quantisers fetch theirs in spite of `use_kernels`."""
    os.environ.setdefault("USE_HUB_KERNELS", "NO")  # for those that are fetched in the first forward pass
    refusal = ImportError("it needs a kernel from the hub, and promptopt loads no remote code.")
    with mock.patch("transformers.integrations.hub_kernels.get_kernel_hub", side_effect=refusal, create=True):
        yield


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide transformers' loading report and bar. The hub's download bars stay."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda factory, args, options: factory(*args, **{**options, "disable": True}))
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)


def _gist(error: Exception) -> str:
    return str(error).strip().split("\n")[0]
