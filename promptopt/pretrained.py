"""Finding a pretrained model on the hub or on disk, and loading it frozen, without pickles or remote code."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal
from unittest import mock

import jinja2
import torch
import transformers
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import RemoteEntryNotFoundError
from safetensors import SafetensorError
from transformers import AutoConfig, AutoTokenizer
from transformers.quantizers import AutoHfQuantizer
from transformers.utils import cached_file, logging

from promptopt.errors import UserError

SAFE_LOADING = {
    "dtype": torch.float32,
    "use_safetensors": True,
    "trust_remote_code": False,
    "use_kernels": False,
    # A model's config.json can name a hub kernel in either of these.
    "attn_implementation": None,
    "experts_implementation": None,
}
# Some templates print today's date, which would change a model's answers every day.
DATE = datetime(2024, 7, 26)
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_TAG = r"[\w:]*(?:think|thought|reason)\w*"
_OPENING = rf"<{_TAG}>|\[THINK\]|<\|channel>(?:thought)?"
_OPEN_THOUGHT = re.compile(rf"({_OPENING})\s*$")
# Of a file larger than the first number of bytes, only the start of each stride is hashed.
_READ_WHOLE = 2**30
_STRIDE = 2**18
_SAMPLE = 2**12
# Chat templates differ in what they call the switch for thinking.
NO_THOUGHT = {"enable_thinking": False, "thinking": False}
_MESSAGE = "\ufdd3"


@dataclass(frozen=True)
class Pretrained:
    """All that is known of a model before its weights load."""

    name: str
    # A hub commit, or for a folder `local-` and a hash that changes when its files do.
    revision: str
    config: Any
    # What a user can do if the model's files are missing.
    fix: str

    @cached_property
    def tokenizer(self) -> Any:
        with _finding(self.name, self.fix):
            tokenizer = AutoTokenizer.from_pretrained(self.name, revision=self.hub_revision, trust_remote_code=False)
        if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.all_special_ids):
            raise UserError(f"{self.name} has no usable tokenizer: promptopt needs its tokenizer.json. {self.fix}")
        return tokenizer

    @property
    def hub_revision(self) -> str | None:
        return hub_revision(self.revision)

    @property
    def positions(self) -> int:
        """Return the longest sequence that the model takes."""
        config = self.config
        # XLNet, which has no limit, gives -1.
        positions = max(getattr(config, "max_position_embeddings", 0) or 0, 0) or self.tokenizer.model_max_length
        # These families' positions start at 2.
        return int(positions) - 2 * ("roberta" in config.model_type or config.model_type in {"camembert", "mpnet"})

    @property
    def size(self) -> int:
        """Return about how many weights each token of an input passes through."""
        config = self.config.get_text_config()
        return int(12 * getattr(config, "num_hidden_layers", 0) * getattr(config, "hidden_size", 0) ** 2)

    def kind(self) -> Literal["masked", "causal", "seq2seq"]:
        config = self.config
        if config.is_encoder_decoder:
            if type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
                return "seq2seq"
        elif type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
            if self.tokenizer.mask_token is not None:
                return "masked"
        elif type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return "causal"
        raise UserError(
            f"{self.name} is a {config.model_type} model. The task LM must be a masked model with a mask token "
            "(such as RoBERTa), a causal one (such as GPT-2) or a seq2seq one (such as T5). Check task_lm.name."
        )

    def decoder_start(self) -> tuple[int, ...]:
        """Return the tokens that transformers' `generate` gives a decoder before the first one that it may choose."""
        read = partial(transformers.GenerationConfig.from_pretrained, self.name, revision=self.hub_revision)
        try:
            generation = read()
        except OSError:  # older checkpoints keep these settings with the model's
            generation = read(config_file_name="config.json")
        decoder = self.config.get_text_config(decoder=True)
        places = [(each, key) for key in ("decoder_start_token_id", "bos_token_id") for each in (generation, decoder)]
        start = next((token for each, key in places if (token := getattr(each, key, None)) is not None), None)
        if start is None:
            raise UserError(f"{self.name} does not say how its decoder starts: it needs a decoder_start_token_id.")
        return (start,) if generation.forced_bos_token_id is None else (start, generation.forced_bos_token_id)

    def chat(self, guesses_thought: bool) -> tuple[str, str]:
        """Return what the chat template puts before and after a user's message."""
        try:
            before, after = around_a_message(self.tokenizer)
        except (ValueError, jinja2.TemplateError) as error:
            raise UserError(
                f"Cannot use the chat template of {self.name} ({error}). Set task_lm.chat=false."
            ) from error
        # Exports without a fingerprint were made under this guess, and their heads need the same input.
        if guesses_thought and "</think>" in self.tokenizer.get_chat_template() and "</think>" not in after:
            after += empty_thought("<think>")
        return before, after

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

    def load(self, auto_class: Any, device: torch.device, **options: object) -> Any:
        with self.loading():
            model, report = auto_class.from_pretrained(
                self.name, revision=self.hub_revision, output_loading_info=True, **SAFE_LOADING, **options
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
            with _quietly_without_hub_kernels():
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
    with _finding(name, fix):
        if Path(name).is_dir():
            revision = _folder_revision(Path(name))
        else:
            revision = Path(cached_file(name, "config.json", revision=revision)).parent.name
        config = AutoConfig.from_pretrained(name, revision=hub_revision(revision), trust_remote_code=False)
    source = Pretrained(name, revision, config, fix)
    # A tokenizer can take a second to load, and a saved head may never reach its later readers.
    if key:
        _ = source.tokenizer
    return source


@contextmanager
def _finding(name: str, fix: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise UserError(f"{name} needs a package that is not installed: {_gist(error)}") from error
    except (OSError, ValueError) as error:
        raise UserError(f"Could not find the model {name!r}. {fix} ({_gist(error)})") from error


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


def around_messages(tokenizer: Any, messages: Sequence[Mapping[str, str]]) -> tuple[list[str], bool]:
    """Return the chat template's own text before, between and after these messages, and whether it trims them.

    A last message of the assistant's is left open.
    """
    continues = messages[-1]["role"] == "assistant"
    marked = [{"role": each["role"], "content": f"\u2029{_MESSAGE}\u2029"} for each in messages]
    if continues:
        marked[-1]["content"] = _MESSAGE + "."
    ending = {"continue_final_message": continues, "add_generation_prompt": not continues}
    try:
        text = _templated(tokenizer, marked, **ending)
        around = text.removesuffix("." * continues).replace("\u2029", "").split(_MESSAGE)
        if len(around) != len(messages) + 1:
            raise ValueError("it drops or repeats a message")
    except (ValueError, jinja2.TemplateError) as error:
        raise UserError(f"The model's chat template refuses these messages ({error}). See task.messages.") from error
    if not continues and _closed(tokenizer, around[-1]) != around[-1]:
        raise UserError(
            "This model opens each reply with a thought, and no request can turn that off. "
            "Set prompt.style=instruction without task.messages, or serve the model and set task_lm.url."
        )
    return around, "\u2029" not in text


def around_a_message(tokenizer: Any) -> tuple[str, str]:
    """It raises ValueError or jinja2's TemplateError for a template that cannot be used."""
    asking = [{"role": "user", "content": _MESSAGE}]
    before, after = _templated(tokenizer, asking, add_generation_prompt=True).split(_MESSAGE)
    return before, _closed(tokenizer, after)


def _templated(tokenizer: Any, messages: Sequence[Mapping[str, str]], **ending: bool) -> str:
    template = _TODAY.sub(lambda call: json.dumps(DATE.strftime(call[2])), tokenizer.get_chat_template())
    return str(tokenizer.apply_chat_template(messages, tokenize=False, chat_template=template, **NO_THOUGHT, **ending))


def _closed(tokenizer: Any, after: str) -> str:
    """Return the template's text before a reply, with any thought that it opens closed again."""
    if opened := _OPEN_THOUGHT.search(after):
        if re.fullmatch(f"<{_TAG}>", opened[1]):  # DeepSeek-R1, QwQ
            return f"{after}\n</{opened[1][1:]}\n\n"
        return after[: opened.start()] + empty_thought(opened[1])
    if "<|channel|>final<|message|>" in tokenizer.get_chat_template() and "<|channel|>" not in after:  # gpt-oss
        return f"{after}<|channel|>final<|message|>"
    return after


def empty_thought(reply: str) -> str:
    """If a reply starts by opening a thought, return the empty one that makes the model go straight to its answer."""
    opened = re.match(_OPENING, reply.lstrip())
    if opened is None:
        return ""
    if opened[0] == "[THINK]":  # Ministral
        return "[THINK][/THINK]"
    if opened[0].startswith("<|channel>"):  # Gemma 4
        return "<|channel>thought\n<channel|>"
    return f"{opened[0]}\n\n</{opened[0][1:]}\n\n"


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


@contextmanager
def _quietly_without_hub_kernels() -> Iterator[None]:
    """Kernels from the hub are remote code. RWKV and some quantisers fetch theirs in spite of `use_kernels`."""
    os.environ.setdefault("USE_HUB_KERNELS", "NO")  # Some are fetched in the first forward pass.
    refusal = ImportError("it needs a kernel from the hub, and promptopt loads no remote code.")
    # transformers' loading report and bar are hidden. The hub's download bars stay.
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda factory, args, options: factory(*args, **{**options, "disable": True}))
    try:
        with mock.patch("transformers.integrations.hub_kernels.get_kernel_hub", side_effect=refusal, create=True):
            yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)


def _gist(error: Exception) -> str:
    return str(error).strip().split("\n")[0]
