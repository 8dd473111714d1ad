"""Texts that are longer than the model reads."""

import random

import pytest

from promptopt.config.compose import compose
from promptopt.models.encoding import Encoder
from promptopt.models.interface import Decoding, Request, Segment
from promptopt.models.local.lm import LocalLM
from promptopt.models.local.loading import plan_model
from promptopt.models.plans import plan_lm
from promptopt.settings import CacheSettings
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


def warnings(plan):
    found = []
    plan.usage.report(found.append)
    return found


@pytest.mark.parametrize("family", ["roberta", "bert", "gpt2", "t5", "chat"])
def test_the_tokens_are_those_of_the_whole_text(tiny, family, monkeypatch):
    encoder = plan_model(tiny(family), None, "auto").encoder
    inputs = [*map(filled, LONG), filled(LONG[0], LONG[3]), filled("so bad", LONG[0]), filled(LONG[0][:200], LONG[1])]

    def tokens():
        return encoder.encode(inputs, 40), encoder.texts(LONG, 40), [encoder.count(text, 40) for text in LONG]

    abridged = tokens()
    monkeypatch.setattr(Encoder, "_abridged", lambda self, text, tokens: text)
    assert abridged == tokens()


def test_the_tokenizer_never_sees_most_of_a_huge_text(tiny):
    plan, sizes = plan_lm(compose({"task_lm.name": tiny("gpt2")}).task_lm, "cpu"), []
    backend = plan.model.encoder._backend

    class Watched:
        def __getattr__(self, name):
            return lambda given, **options: (
                sizes.append(len("".join(given))) or getattr(backend, name)(given, **options)
            )

    plan.model.encoder._backend, huge = Watched(), filled(PROSE * 100)
    with plan.load(40, None) as lm:
        lm.score([huge], [" great"], "fp32")
        lm.generate([Request(huge, 1, 0)], Decoding(1, "", 2, True))
    assert 0 < sum(sizes) < len(huge[0].text) / 10


@pytest.mark.parametrize("family", ["roberta", "chat"])
def test_cut_texts_are_counted_once_each_even_from_the_cache(tiny, family, monkeypatch):
    cache = CacheSettings(enabled=True, dir="cache", max_mb=1)
    plan = plan_lm(compose({"task_lm.name": tiny(family)}).task_lm, "cpu", cache)
    texts = ["so" + " so" * count for count in range(60)]
    inputs = [filled(text, prompt=prompt) for text in texts for prompt in (" It", " was")] + [filled("Hm.", PROSE)]
    too_long = {each[0].text for each in inputs[:-1] if len(plan.model.encoder.encode([each], 999)[0].ids) > 50}
    assert 0 < len(too_long) < len(texts)
    with plan.load(50, None) as lm:
        for _ in range(2):
            lm.score(inputs, [" great"], "fp32")
            (warning,) = warnings(plan)
            assert warning.startswith(f"{len(too_long) + 1} texts were cut") and "task_lm.max_length" in warning
            monkeypatch.setattr(LocalLM, "score", lambda *_: pytest.fail("the cache was not used"))
        lm.score(inputs[:2], [" great"], "fp32")
        assert not warnings(plan)
        lm.fill([filled(PROSE)], [" the"])
        if plan.can.generate:
            lm.generate([Request(filled(LONG[1]), 1, 0)], Decoding(1, "", 1, False))
        assert len(plan.usage.cut) == 1 + plan.can.generate
