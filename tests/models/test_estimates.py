import numpy as np
import pytest
import torch

from promptopt.data.examples import Example
from promptopt.models.local.loading import plan_model
from promptopt.prompts.prompt import Prompt
from promptopt.prompts.template import Template
from tests.tiny import MASKED, SHORT_ROWS


@pytest.mark.parametrize("family", MASKED)
@pytest.mark.parametrize("template", ["{text} {prompt} {mask} .", "{prompt} {mask} : {text}"])
def test_an_estimate_is_exact_in_one_layer_and_for_a_lone_prompt(tiny, family, template):
    """In one layer, the text's keys and values do not depend on the prompt."""
    for layers, count in ((1, 6), (2, 1)):
        lm = plan_model(tiny(family, layers), None).load(torch.device("cpu"), 64, None, 1)
        words = [word for word in lm.whole_words() if len(word) > 3]
        prompts = [Prompt(f"so{word}", Template.parse(template)) for word in words[:count]]
        inputs = [prompt.render(Example({"text": text}, "")) for prompt in prompts for text, _ in SHORT_ROWS[:3]]
        estimated, exact = (
            way(inputs, [*words[-3:], "".join(words[:layers])], "fp32") for way in (lm.estimate, lm.score)
        )
        assert np.diff(estimated) == pytest.approx(np.diff(exact), abs=1e-3)
