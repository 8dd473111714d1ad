"""Texts that are longer than the model reads."""

import random

import pytest

from promptopt.models.encoding import Encoder
from promptopt.models.model import Decoding, Request, Segment
from tests.models.opened import on_disk, opened
from tests.tiny import ROWS

PROSE = " ".join(text for text, _ in ROWS[:120])
LONG = [
    PROSE,
    PROSE + " terri",
    PROSE + "  \n ",
    PROSE.replace(" ", ""),
    " " * 3000 + PROSE,
    "x" * 3000 + " " + PROSE,
    "".join(random.Random(0).choices("ab é😀中.\n", k=5000)),
]


def filled(*texts, prompt="ble"):
    return (*(Segment("text", text) for text in texts), Segment("prompt", prompt), Segment("answer"))


def warnings(lm):
    found = []
    lm.usage.report(found.append)
    return found


@pytest.mark.parametrize("family", ["roberta", "bert", "gpt2", "t5", "chat"])
def test_the_tokens_are_those_of_the_whole_text(tiny, family, monkeypatch):
    encoder = opened(tiny(family)).encoder
    inputs = [*map(filled, LONG), filled(LONG[0], LONG[3]), filled("so bad", LONG[0]), filled(LONG[0][:200], LONG[1])]

    def tokens():
        return encoder.encode(inputs, 40), encoder.texts(LONG, 40), [encoder.count(text, 40) for text in LONG]

    abridged = tokens()
    encoder = opened(tiny(family)).encoder
    monkeypatch.setattr(Encoder, "_abridged", lambda self, text, tokens: text)
    assert abridged == tokens()


def test_the_tokenizer_never_sees_most_of_a_huge_text(tiny):
    lm, sizes = opened(tiny("gpt2"), max_length=40), []
    backend = lm.encoder._backend

    class Watched:
        def __getattr__(self, name):
            return lambda given, **options: (
                sizes.append(len("".join(given))) or getattr(backend, name)(given, **options)
            )

    lm.encoder._backend, huge = Watched(), filled(PROSE * 100)
    lm.score([huge], [" great"], "fp32")
    lm.generate([Request(huge, 1, 0)], Decoding(1, "", 2, True))
    assert 0 < sum(sizes) < len(huge[0].text) / 10


@pytest.mark.parametrize("family", ["roberta", "chat"])
def test_cut_texts_are_counted_once_each_even_from_the_cache(tiny, family, monkeypatch):
    lm = opened(tiny(family), on_disk(), max_length=50)
    texts = ["so" + " so" * count for count in range(60)]
    inputs = [filled(text, prompt=prompt) for text in texts for prompt in (" It", " was")] + [filled("Hm.", PROSE)]
    too_long = {each[0].text for each in inputs[:-1] if len(lm.encoder.encode([each], 999)[0].ids) > 50}
    assert 0 < len(too_long) < len(texts)
    assert {each[0].text for each in inputs[:-1] if lm.is_cut(each)} == too_long and not lm.usage.cut
    for _ in range(2):
        lm.score(inputs, [" great"], "fp32")
        (warning,) = warnings(lm)
        assert warning.startswith(f"{len(too_long) + 1} texts were cut") and "task_lm.max_length" in warning
        monkeypatch.setattr(lm.loaded, "score", lambda *_: pytest.fail("the cache was not used"))
    lm.score(inputs[:2], [" great"], "fp32")
    assert not warnings(lm)
    lm.fill([filled(PROSE)], [" the"])
    if lm.can.generate:
        lm.generate([Request(filled(LONG[1]), 1, 0)], Decoding(1, "", 1, False))
    assert len(lm.usage.cut) == 1 + lm.can.generate
