"""From settings to a task LM, in two stages, so that mistakes surface before the weights load."""

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import jinja2
import torch
import transformers

from promptopt import onednn
from promptopt.chat import around_a_message, empty_thought
from promptopt.errors import UserError
from promptopt.models.encoding import Chat, Encoder, Tokens
from promptopt.models.fingerprints import PROBE
from promptopt.models.interface import Kind, Segment
from promptopt.models.local.lm import LocalLM
from promptopt.models.local.precisions import has_bf16, widen_all_but_linear_layers
from promptopt.pretrained import Pretrained, find

AUTO_CLASSES = {"masked": "AutoModelForMaskedLM", "causal": "AutoModelForCausalLM", "seq2seq": "AutoModelForSeq2SeqLM"}
# On a CPU, a batch's activations should stay near the cache. A GPU needs large batches to be busy.
BATCH_TOKENS = {"cpu": 1536, "mps": 4096, "cuda": 32768}
KEPT_IN_BF16 = ("llama", "mistral", "qwen2", "qwen3")
# A tag such as `<think>` or `[THINK]` takes at most this many tokens.
THOUGHT_TOKENS = 6


@dataclass(frozen=True)
class ModelPlan:
    """A local model's config and tokenizer, from which its weights can be loaded in any process."""

    source: Pretrained
    encoder: Encoder
    # No template says whether a chat model opens a thought by itself, so the model is tried as it loads.
    probes_thought: bool = False

    def input_limit(self, max_length: int, answer_tokens: int) -> int:
        """At most `max_length` tokens, and few enough to leave the model room for the answer."""
        positions = self.source.positions
        kept = 0 if self.encoder.kind == "seq2seq" else min(answer_tokens, positions // 2) - 1
        return min(max_length, positions - kept)

    @property
    def framing(self) -> str:
        """What surrounds every input, for the score cache's key. The config's own start token adds nothing."""
        start, usual = self.encoder.decoder_start, getattr(self.source.config, "decoder_start_token_id", None) or 0
        return (
            "".join(self.encoder.chat or ())
            + (" probed for thoughts" if self.probes_thought else "")
            + ("" if start in ((), (usual,)) else str(start))
        )

    def load(
        self,
        device: torch.device,
        max_length: int,
        batch_tokens: int | None,
        prefix_cache_mb: int,
        keep_bf16: bool = False,
    ) -> LocalLM:
        """`keep_bf16` halves a bf16 checkpoint's memory, but would slow generation, which is always in fp32."""
        config = self.source.config
        # Other families may cast their states to their weights' type, or scale by a constant of that type.
        narrow = keep_bf16 and config.dtype == torch.bfloat16 and has_bf16(device) and config.model_type in KEPT_IN_BF16
        narrow = narrow and not hasattr(config, "quantization_config")
        auto_class = getattr(transformers, AUTO_CLASSES[self.encoder.kind])
        model = self.source.load(auto_class, device, torch.bfloat16 if narrow else torch.float32)
        if narrow:
            widen_all_but_linear_layers(model)
        onednn.speed_up(model)
        batch_tokens = batch_tokens or BATCH_TOKENS[device.type]
        encoder = self.encoder_for(model, max_length)
        return LocalLM(model, encoder, max_length, self.source.positions, batch_tokens, prefix_cache_mb * 2**20)

    @torch.no_grad()
    def encoder_for(self, model: Any, max_length: int) -> Encoder:
        """For a model that would think first, the encoder writes an empty thought."""
        if not (self.probes_thought and self.encoder.chat):
            return self.encoder
        ids, reply = self.encoder.encode([(Segment("text", PROBE), Segment("answer"))], max_length)[0].ids, list[int]()
        for _ in range(min(THOUGHT_TOKENS, self.source.positions - len(ids))):
            logits = model(input_ids=torch.tensor([[*ids, *reply]], device=model.device)).logits
            reply.append(int(logits[0, -1].argmax()))
            if self.source.tokenizer.decode(reply).lstrip()[:1] not in ("", "<", "["):
                break
        encoder, (before, after) = copy.copy(self.encoder), self.encoder.chat
        encoder.chat = before, after + empty_thought(self.source.tokenizer.decode(reply))
        return encoder


def plan_model(name: str, revision: str | None, chat: bool | Literal["auto"] = False) -> ModelPlan:
    return planned(find(name, revision, "task_lm.name"), chat)


def planned(source: Pretrained, chat: bool | Literal["auto"], probes_thought: bool = True) -> ModelPlan:
    name, kind = source.name, _kind(source)
    can_chat = kind == "causal" and bool(source.tokenizer.chat_template)
    if chat is True and not can_chat:
        raise UserError(f"task_lm.chat is true, but {name} has no chat template. Set task_lm.chat=auto.")
    start = _decoder_start(source) if kind == "seq2seq" else ()
    around = _chat(source, probes_thought) if chat and can_chat else None
    return ModelPlan(source, Encoder(source.tokenizer, kind, around, start), probes_thought and around is not None)


def _kind(source: Pretrained) -> Kind:
    config = source.config
    if config.is_encoder_decoder:
        if type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
            return "seq2seq"
    elif type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        if source.tokenizer.mask_token is not None:
            return "masked"
    elif type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return "causal"
    raise UserError(
        f"{source.name} is a {config.model_type} model. The task LM must be a masked model with a mask token "
        "(such as RoBERTa), a causal one (such as GPT-2) or a seq2seq one (such as T5). Check task_lm.name."
    )


def _decoder_start(source: Pretrained) -> Tokens:
    """The tokens that transformers' `generate` gives a decoder before the first one that it may choose."""
    read = partial(transformers.GenerationConfig.from_pretrained, source.name, revision=source.hub_revision)
    try:
        generation = read()
    except OSError:  # older checkpoints keep these settings with the model's
        generation = read(config_file_name="config.json")
    decoder = source.config.get_text_config(decoder=True)
    places = [(each, key) for key in ("decoder_start_token_id", "bos_token_id") for each in (generation, decoder)]
    start = next((token for each, key in places if (token := getattr(each, key, None)) is not None), None)
    if start is None:
        raise UserError(f"{source.name} does not say how its decoder starts: it needs a decoder_start_token_id.")
    return (start,) if generation.forced_bos_token_id is None else (start, generation.forced_bos_token_id)


def _chat(source: Pretrained, probes_thought: bool) -> Chat:
    try:
        before, after = around_a_message(source.tokenizer)
    except (ValueError, jinja2.TemplateError) as error:
        raise UserError(f"Cannot use the chat template of {source.name} ({error}). Set task_lm.chat=false.") from error
    # Exports without a fingerprint were made under this guess, and their heads need the same input.
    if not probes_thought and "</think>" in source.tokenizer.get_chat_template() and "</think>" not in after:
        after += empty_thought("<think>")
    return before, after
