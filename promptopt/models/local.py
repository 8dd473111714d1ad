"""A masked, causal or seq2seq model whose weights promptopt loads itself, in this process or on Ray's workers."""

import copy
import logging
import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
import transformers

from promptopt.errors import UserError
from promptopt.models import backends
from promptopt.models.chat import ChatLM, Messages
from promptopt.models.encoding import WHOLE_CHAT, Encoder, Tokens
from promptopt.models.model import PROBE, Abilities, Decoding, Input, Precision, Request, Segment
from promptopt.models.runner import Runner
from promptopt.models.store import Store
from promptopt.models.workers import on_workers
from promptopt.pretrained import NO_THOUGHT, Pretrained, around_messages, empty_thought
from promptopt.settings import TaskLMSettings, WorkerSettings

log = logging.getLogger(__name__)

AUTO_CLASSES = {"masked": "AutoModelForMaskedLM", "causal": "AutoModelForCausalLM", "seq2seq": "AutoModelForSeq2SeqLM"}
# A tag such as `<think>` or `[THINK]` takes at most this many tokens.
THOUGHT_TOKENS = 6
# A vocabulary lists its commonest words first, and `next_words` takes this many.
NEXT_WORDS = 15_000


class LocalLM(ChatLM):
    """It answers from the tokenizer and the store where it can, and otherwise asks a `Runner`."""

    def __init__(
        self,
        settings: TaskLMSettings,
        source: Pretrained,
        device: torch.device,
        store: Store,
        workers: WorkerSettings,
        skips_thought: bool,
    ) -> None:
        super().__init__(source.name, store, source)
        self.settings = settings
        self.device = device
        self.workers = workers
        self.kind = source.kind()
        can_chat = self.kind == "causal" and bool(source.tokenizer.chat_template)
        if settings.chat is True and not can_chat:
            raise UserError(f"task_lm.chat is true, but {self.name} has no chat template. Set task_lm.chat=auto.")
        chat = source.chat(guesses_thought=not skips_thought) if settings.chat and can_chat else None
        self.encoder = Encoder(
            source.tokenizer, self.kind, chat, source.decoder_start() if self.kind == "seq2seq" else ()
        )
        # No template says whether a chat model opens a thought by itself, so the model is tried as it loads.
        self.probes_thought = skips_thought and chat is not None
        hidden = getattr(source.config.get_text_config(), "hidden_size", 0)
        self.can = Abilities(
            fill_masks=self.kind == "masked",
            generate=self.kind != "masked",
            score_any_word=True,
            follow_instructions=chat is not None or self.kind == "seq2seq",
            encodes=self.kind == "seq2seq",
            chat=chat is not None,
            lower_precisions=backends.lower_precisions(device, hidden),
            rough_precisions=backends.lower_precisions(device, hidden, rough=True),
        )
        decoder = source.config.get_text_config(decoder=True)
        self.width = int(getattr(decoder, "embedding_size", 0) or getattr(decoder, "hidden_size", 1))
        self.leave_room(1)

    @property
    def identity(self) -> str:
        usual_start = getattr(self.source.config, "decoder_start_token_id", None) or 0
        start = "" if self.encoder.decoder_start in ((), (usual_start,)) else self.encoder.decoder_start
        framing = "".join(self.encoder.chat or ()) + (" probed for thoughts" if self.probes_thought else "")
        return f"{self.name}@{self.revision} {self.max_length} {self.device.type}{framing}{start}"

    def leave_room(self, answer_tokens: int) -> None:
        self.close()  # Loaded weights keep to the earlier limit.
        positions = self.source.positions
        kept = 0 if self.kind == "seq2seq" else min(answer_tokens, positions // 2) - 1
        self.max_length = min(self.settings.max_length, positions - kept)

    def around_messages(self, messages: Messages) -> tuple[list[str], bool]:
        self.encoder.chat = WHOLE_CHAT
        self.probes_thought = False
        return around_messages(self.source.tokenizer, messages)

    def control_texts(self) -> list[str]:
        return [text for token in self.source.tokenizer.added_tokens_decoder.values() if (text := str(token).strip())]

    def first_token(self, word: str) -> str | None:
        start = self.encoder.decode([self.encoder.words([word])[0][:1]])[0].strip()
        start = " " * word.startswith(" ") + start
        return start if start.strip() and "\ufffd" not in start and self.token_count(start) == 1 else None

    def token_id(self, token: str) -> int:
        return self.word_key(token)[0]

    def next_words(self, inputs: Sequence[Input], is_allowed: Callable[[str], bool]) -> tuple[list[str], np.ndarray]:
        words = list(islice(filter(is_allowed, self.whole_words()), NEXT_WORDS))
        return words, self.fill(inputs, words)[:, 0] if words else np.empty((len(inputs), 0))

    def request_fields(self, max_tokens: int | None) -> dict[str, Any]:
        template = self.source.tokenizer.get_chat_template()
        switches = {name: value for name, value in NO_THOUGHT.items() if re.search(rf"\b{name}\b", template)}
        return {"chat_template_kwargs": switches} if switches else {}

    def word_key(self, word: str) -> Tokens:
        return self.encoder.word(word)

    def token_count(self, text: str) -> int:
        return len(self.encoder.words([text])[0])

    def check_room(self, segments: Input) -> None:
        self.encoder.encode([segments], self.max_length)

    def whole_words(self) -> list[str]:
        return self.encoder.whole_words

    def has_states(self) -> bool:
        return bool(self._stored("has states", [0], lambda _: np.array([[self.loaded.has_states()]])).item())

    def estimate(self, inputs: Sequence[Input], words: Sequence[str], precision: Precision = "fp32") -> np.ndarray:
        """An estimate depends on its batch, so it is never stored."""
        return np.array(self.loaded.estimate(inputs, words, precision), np.float32).reshape(len(inputs), len(words))

    def fill(self, inputs: Sequence[Input], words: Sequence[str]) -> np.ndarray:
        self._count_cuts(inputs)
        return np.asarray(self.loaded.fill(inputs, words))

    def generate(self, requests: Sequence[Request], decoding: Decoding) -> list[list[str]]:
        self._count_cuts([request.input for request in requests])
        # Greedy decoding draws no random numbers, so runs with other seeds share its outputs.
        keyed = [each._replace(seed=0) if decoding.top_k == 1 else each for each in requests]
        context = [self._score_identity(), "generate", decoding]
        return self.store.texts(context, keyed, lambda some: self.loaded.generate(some, decoding))

    def load_weights(self, device: torch.device) -> tuple[Any, Encoder]:
        """Return the model and its encoder, which writes an empty thought if the model would think first."""
        source = self.source
        model = source.load(getattr(transformers, AUTO_CLASSES[self.kind]), device)
        if not (self.probes_thought and self.encoder.chat):
            return model, self.encoder
        (row,) = self.encoder.encode([(Segment("text", PROBE), Segment("answer"))], self.max_length)
        reply: list[int] = []
        for _ in range(min(THOUGHT_TOKENS, source.positions - len(row.ids))):
            logits = model(input_ids=torch.tensor([[*row.ids, *reply]], device=device)).logits
            reply.append(int(logits[0, -1].argmax()))
            if source.tokenizer.decode(reply).lstrip()[:1] not in ("", "<", "["):
                break
        before, after = self.encoder.chat
        encoder = copy.copy(self.encoder)
        encoder.chat = (before, after + empty_thought(source.tokenizer.decode(reply)))
        return model, encoder

    def __getstate__(self) -> dict[str, Any]:
        """A worker's copy only loads weights, so it needs nothing that is open."""
        return vars(self) | dict.fromkeys(["store", "takes_turns_with", "_resources", "_loaded"])

    def _cut_texts(self, segments: Input) -> list[str]:
        return self.encoder.cut_texts(segments, self.max_length)

    def _open(self) -> Any:
        log.info("Loading %s (%s) on %s", self.name, "chat" if self.can.chat else self.kind, self.device)
        build = partial(Runner, self)
        if self.workers.name == "ray":
            return self._resources.enter_context(on_workers(build, self.kind, self.workers, self.device))
        return build(self.device)
