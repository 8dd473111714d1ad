"""From typed segments to token ids.

Each input is tokenized as one string, so there are no seams: the ids are those that plain transformers
gives for the exported template.
"""

import json
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import compress
from typing import Any

from tokenizers import AddedToken, Encoding, Tokenizer
from tokenizers.processors import TemplateProcessing

from promptopt.errors import UserError
from promptopt.models.model import Input, Kind, Segment, before_answer
from promptopt.writing_systems import is_letters, is_unspaced

Tokens = tuple[int, ...]
# What a chat template puts before and after the user's message.
Chat = tuple[str, str]
# An input that holds the chat template's text itself gets nothing around it.
WHOLE_CHAT = ("", "")
MAX_WORD_TOKENS = 32
# Cutting or joining strings changes their tokens for at most this far. WordPiece gives a word up to 100 tokens.
SEAM_TOKENS = 128
SEAM_CHARACTERS = 256
# The most tokens that a segment gains in a whole input, from special tokens and from joining its neighbours.
SEGMENT_SLACK = 8
MAX_REMEMBERED = 100_000


@dataclass(frozen=True, slots=True)
class Row:
    """A sequence to run. Predictions are wanted at `reads`; its first `shared` tokens recur in other rows.

    For a seq2seq model, those are the encoder's input, and the rest are the decoder's.
    """

    ids: Tokens
    reads: tuple[int, ...]
    shared: int = 0
    # For each text of the input, whether it lost its end. It is empty if none did.
    cut: tuple[bool, ...] = ()
    # Where scores may be estimated, the rows of one group differ only in their prompts.
    group: int = 0
    # In a whole chat, this many tokens recur with every opening of the reply.
    kept: int = 0


class Encoder:
    """A model's tokenizer, set up so that users' text can never become a control token."""

    def __init__(self, tokenizer: Any, kind: Kind, chat: Chat | None = None, decoder_start: Tokens = ()) -> None:
        self.kind = kind
        self.chat = chat
        self.decoder_start = decoder_start
        self._decoder = tokenizer.backend_tokenizer
        self.mask_id: int = tokenizer.mask_token_id
        self.end_id: int | None = tokenizer.eos_token_id
        self._mask: str = tokenizer.mask_token
        self._unknown_id = tokenizer.unk_token_id if tokenizer.unk_token_id != tokenizer.eos_token_id else None
        self._start_id = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id

        # Control tokens are switched off, so that `</s>` in a user's text stays text. The template
        # reaches them through aliases that no text can contain.
        control = {index: token for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        nonce = secrets.token_hex(8)
        self._aliases = {token.content: f"\ufdd0{nonce}{index}\ufdd1" for index, token in control.items()}
        self._control = re.compile("|".join(map(re.escape, sorted(self._aliases, key=len)[::-1])) or "(?!)")
        self._backend = _without_control_tokens(tokenizer.backend_tokenizer, list(control))
        self._backend.add_tokens(
            [
                AddedToken(self._aliases[t.content], lstrip=t.lstrip, rstrip=t.rstrip, normalized=False)
                for t in control.values()
            ]
        )
        self._real_ids = {self._backend.token_to_id(self._aliases[t.content]): i for i, t in control.items()}
        self._control_ids = set(control)
        # Token counts are kept by hash, so that long texts do not stay in memory.
        self._counts: dict[tuple[int, int], int] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Workers get a pickled copy, and a pickled tokenizer forgets that control tokens are off."""
        vars(self).update(state, _counts={})
        self._backend.encode_special_tokens = True

    def encode(self, inputs: Sequence[Input], max_length: int) -> list[Row]:
        """Return rows of at most `max_length` tokens that read each answer slot."""
        inputs = [self._visible(segments) for segments in inputs]
        piece = cache(partial(self._piece, max_length=max_length))
        pieces = [[piece(*segment) for segment in segments] for segments in inputs]
        # A chat template writes its own first token.
        encodings = self._backend.encode_batch(["".join(piece) for piece in pieces], add_special_tokens=not self.chat)
        return [self._row(*each, max_length) for each in zip(inputs, pieces, encodings, strict=True)]

    def texts(self, texts: Sequence[str], max_length: int) -> list[list[int]]:
        """Return whole texts, with the model's own special tokens around them."""
        return [each.ids for each in self.pairs(texts, [None] * len(texts), max_length)]

    def pairs(self, texts: Sequence[str], seconds: Sequence[str | None], max_length: int) -> list[Encoding]:
        """Return each text, cut to fit, with its second text. Threads share the tokenizer, so its limit stays unset."""
        backend = self._backend
        found = []
        firsts = backend.encode_batch([self._abridged(text, max_length) for text in texts], add_special_tokens=False)
        for first, second in zip(firsts, seconds, strict=True):
            other = None if second is None else backend.encode(second, add_special_tokens=False)
            room = max_length - backend.num_special_tokens_to_add(other is not None) - len(other or ())
            if room < 1:
                raise _no_room(max_length)
            first.truncate(room)
            found.append(backend.post_process(first, other))
        return found

    def for_texts(self, before: Sequence[int], after: Sequence[int], prefix: str, max_length: int) -> Tokenizer:
        """Return a tokenizer that needs no other code: it cuts a text to fit, puts these tokens around it, and pads.

        The text follows `prefix`. No text can become a control token.
        """
        description = json.loads(self._backend.to_str())
        added = [each for each in description["added_tokens"] if each["id"] not in self._real_ids]
        # Added tokens are numbered by their order, so a control token keeps its place, under a name that no text has.
        pieces = self._backend.get_vocab_size(False)
        description["added_tokens"] = [
            each | {"content": f"\ufdd2{each['id']}"} if each["special"] else each
            for each in added
            if each["id"] >= pieces or not each["special"]
        ]
        if prefix:
            steps = [{"type": "Prepend", "prepend": prefix}, *filter(None, [description["normalizer"]])]
            description["normalizer"] = {"type": "Sequence", "normalizers": steps}
        tokenizer = Tokenizer.from_str(json.dumps(description))
        names = {token: f"<{token}>" for token in [*before, *after]}
        single = [*map(names.get, before), "$A", *map(names.get, after)]
        tokenizer.post_processor = TemplateProcessing(single, None, [(name, token) for token, name in names.items()])
        tokenizer.enable_truncation(max_length)
        tokenizer.enable_padding()
        return tokenizer

    def count(self, text: str, limit: int) -> int:
        """Return the number of tokens in a text, or `limit` if it has more."""
        if (key := (hash(text), limit)) not in self._counts:
            if len(self._counts) > MAX_REMEMBERED:
                self._counts.clear()
            self._counts[key] = min(limit, len(self.words([self._abridged(text, limit)])[0]))
        return self._counts[key]

    def cut_texts(self, segments: Input, max_length: int) -> list[str]:
        """Return the texts that lose their ends. Segments recur, so their own lengths clear most inputs cheaply."""
        room = max_length - sum(self.count(text, max_length) for text in self.chat or ())
        if sum(self.count(text, max_length) + SEGMENT_SLACK for _, text in segments) <= room:
            return []
        (row,) = self.encode([segments], max_length)
        return list(compress((text for role, text in segments if role == "text"), row.cut))

    def decode(self, rows: list[Tokens]) -> list[str]:
        return list(self._decoder.decode_batch(rows, skip_special_tokens=True))

    def word(self, word: str) -> Tokens:
        """Return the tokens of a label word where it follows other text."""
        (tokens,) = self.words([word])
        if not tokens or self._unknown_id in tokens:
            raise UserError(f"The task LM has no tokens for the label word {word!r}. Change it in task.words.")
        if len(tokens) > MAX_WORD_TOKENS:
            raise UserError(
                f"The label word {word!r} has over {MAX_WORD_TOKENS} tokens. Give a shorter one in task.words."
            )
        return tokens

    def words(self, words: Sequence[str]) -> list[Tokens]:
        # SentencePiece adds a space to the start of a string, so a spaced word is read after an anchor.
        texts = ["a", *("a" + word if word[:1] == " " else word for word in words)]
        anchor, *found = (e.ids for e in self._backend.encode_batch_fast(texts, add_special_tokens=False))
        # A word in a script without spaces does not take that space either.
        space = self._backend.token_to_id("\u2581")
        return [
            tuple(ids[len(anchor) :] if word[:1] == " " else ids[ids[:1] == [space] and is_unspaced(word) :])
            for word, ids in zip(words, found, strict=True)
        ]

    @cached_property
    def whole_words(self) -> list[str]:
        ids = [i for i in range(self._backend.get_vocab_size(False)) if i not in self._control_ids]
        texts = map(str.strip, self._backend.decode_batch([[i] for i in ids]))
        words = [text if is_unspaced(text) else " " + text for text in texts]
        return [
            w
            for i, w, found in zip(ids, words, self.words(words), strict=True)
            if found == (i,) and is_letters(w.strip())
        ]

    def _visible(self, segments: Input) -> Input:
        if self.kind == "masked":
            return segments
        if self.chat is None:
            return before_answer(segments)
        around = [[Segment("template", text)] if text else [] for text in self.chat]
        return (*around[0], *before_answer(segments), *around[1])

    def _abridged(self, text: str, tokens: int) -> str:
        """Return a text with the same first `tokens` tokens, which spares the tokenizer the middle of a very long one.

        The last characters stay, since they can join the template's next characters in one token.
        """
        wanted = tokens + SEAM_TOKENS
        size = 8 * wanted
        while size + SEAM_CHARACTERS < len(text):
            if len(self._backend.encode(text[:size], add_special_tokens=False)) > wanted:
                return text[:size] + text[-SEAM_CHARACTERS:]
            size *= 4
        return text

    def _piece(self, role: str, text: str, max_length: int) -> str:
        if role == "text":
            return self._abridged(text, max_length)
        if role == "answer":
            return self._aliases[self._mask]
        return self._control.sub(lambda match: self._aliases[match[0]], text) if role == "template" else text

    def _row(self, segments: Input, pieces: list[str], encoding: Any, max_length: int) -> Row:
        ids = [self._real_ids.get(token, token) for token in encoding.ids] or [self._start_id]
        spans = []
        position = 0
        for segment, piece in zip(segments, pieces, strict=True):
            spans.append((segment.role, position, position + len(piece)))
            position += len(piece)
        ends = [end for _, end in encoding.offsets] if len(ids) > max_length or self.kind == "causal" else []
        cut: tuple[bool, ...] = ()
        if len(ids) > max_length:
            keep, cut = _shorten(ends, [(start, end) for role, start, end in spans if role == "text"], max_length)
            ids = [ids[i] for i in keep]
            ends = [ends[i] for i in keep]
        if self.kind == "masked":
            return Row(tuple(ids), tuple(i for i, token in enumerate(ids) if token == self.mask_id), 0, cut)
        if self.kind == "seq2seq":
            return Row((*ids, *self.decoder_start), (len(ids) + len(self.decoder_start) - 1,), len(ids), cut)
        # A leading text is scored with many prompts, and a leading prompt with many texts, so rows share it.
        varying = [(role, start) for role, start, _ in spans if role != "template"]
        boundary = next((start for role, start in varying if role != varying[0][0]), 0)
        shared = min(sum(end <= boundary for end in ends), len(ids) - 1)
        # The last token before the reply is left out, since a row without opening words is read there.
        reply = max((end for role, _, end in spans if role == "template" and self.chat == WHOLE_CHAT), default=0)
        return Row(tuple(ids), (len(ids) - 1,), shared, cut, kept=max(sum(end <= reply for end in ends) - 1, 0))


def _without_control_tokens(backend: Tokenizer, control_ids: list[int]) -> Tokenizer:
    description = json.loads(backend.to_str())
    if description["model"]["type"] == "Unigram":
        # A Unigram model also finds control tokens among its ordinary pieces.
        for index, piece in enumerate(description["model"]["vocab"]):
            if index in control_ids:
                piece[0] = f"\ufdd2{index}"
        description["added_tokens"] = [t for t in description["added_tokens"] if not t["special"]]
    copy = Tokenizer.from_str(json.dumps(description))
    copy.no_truncation()
    copy.no_padding()
    copy.encode_special_tokens = True
    return copy


def _shorten(ends: list[int], texts: list[tuple[int, int]], max_length: int) -> tuple[list[int], tuple[bool, ...]]:
    """Return the indices of the tokens to keep, and which texts were cut. The longest always loses the next one."""
    owned = [[i for i, end in enumerate(ends) if start < end <= stop] for start, stop in texts]
    excess = len(ends) - max_length
    if sum(map(len, owned)) <= excess:
        raise _no_room(max_length)
    lengths = list(map(len, owned))
    dropped = {max(owned, key=len).pop() for _ in range(excess)}
    cut = tuple(len(tokens) < length for tokens, length in zip(owned, lengths, strict=True))
    return [i for i in range(len(ends)) if i not in dropped], cut


def _no_room(max_length: int) -> UserError:
    return UserError(
        f"The template and prompt leave no room for the text within {max_length} tokens. "
        "Shorten them, or raise task_lm.max_length."
    )
