import numpy as np
import pytest

from promptopt.data.examples import Example
from promptopt.models import fast
from promptopt.prompts.prompt import Prompt, Template
from tests.models.opened import opened
from tests.tiny import MASKED, SHORT_ROWS


@pytest.mark.parametrize("family", MASKED)
@pytest.mark.parametrize("template", ["{text} {prompt} {mask} .", "{prompt} {mask} : {text}"])
def test_an_estimate_is_exact_in_one_layer_and_for_a_lone_prompt(tiny, family, template):
    """In one layer, the text's keys and values do not depend on the prompt."""
    for layers, count in ((1, 6), (1, 70), (2, 1)):
        lm = opened(tiny(family, layers), max_length=64, batch_tokens=None)
        words = [word for word in lm.whole_words() if len(word) > 3]
        prompts = [Prompt(f"so{word}", Template.parse(template)) for word in words[:count]]
        inputs = [prompt.render(Example({"text": text}, "")) for prompt in prompts for text, _ in SHORT_ROWS[:3]]
        longer = ["".join(words[:length]) for length in (3, 2)] if layers == 1 else []
        estimated, exact = (way(inputs, [*words[-3:], *longer], "fp32") for way in (lm.estimate, lm.score))
        assert np.diff(estimated) == pytest.approx(np.diff(exact), abs=1e-3)


def test_a_longer_label_word_costs_only_its_own_masks_for_each_further_prompt(tiny, monkeypatch):
    lm = opened(tiny("roberta", 2), batch_tokens=None)
    lm.load()
    words, counts, run = [word for word in lm.whole_words() if len(word) > 3], [], fast.run
    monkeypatch.setattr(
        fast, "run", lambda net, ids, *rest, fold: counts.append(len(ids)) or run(net, ids, *rest, fold)
    )
    template, example = Template.parse("{text} {prompt} {mask} ."), Example({"text": SHORT_ROWS[0][0]}, "")
    for count in (4, 5):
        inputs = [Prompt(f"so{word}{word}", template).render(example) for word in words[:count]]
        lm.estimate(inputs, [words[0], "".join(words[:2]), "".join(words[:3])], "fp32")
    assert counts[1] - counts[0] == 2 + (1 + 2 + 3)
