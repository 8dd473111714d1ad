"""Making room in the vocabulary for the user's own words: the starting prompt and the required ones."""

import torch

from promptopt.policy.backbone import Backbone
from promptopt.policy.policy import Vocabulary
from promptopt.settings import PromptSettings

# At its position, a token of the starting prompt has this probability.
INIT_SHARE = 0.5
# The log-probability of a word's fragment or a punctuation mark anywhere else.
OUT_OF_PLACE = -30.0


def with_own_words(vocabulary: Vocabulary, backbone: Backbone, prompt: PromptSettings) -> Vocabulary:
    """The starting prompt takes the last positions, and a required word of one token is made likely at all."""
    init = backbone.split(prompt.init or "")[-prompt.length :]
    required = [piece for word in prompt.required or [] if (piece := " " + word.strip()) in backbone.pieces]
    added = [piece for piece in dict.fromkeys([*init, *required]) if piece and piece not in vocabulary.pieces]
    pieces = [*vocabulary.pieces, *added]
    flat = torch.zeros(prompt.length, len(vocabulary.pieces))
    prior = (flat if vocabulary.prior is None else vocabulary.prior).log_softmax(-1)
    prior = torch.nn.functional.pad(prior, (0, len(added)), value=OUT_OF_PLACE)
    for piece in required:
        prior[:, pieces.index(piece)] = -torch.tensor(float(prompt.length)).log()
    shares = prior.softmax(-1)
    for position, each in enumerate(init, prompt.length - len(init)):
        if each:
            shares[position] *= 1 - INIT_SHARE
            shares[position, pieces.index(each)] += INIT_SHARE
    return Vocabulary(pieces, shares.log().clamp(min=OUT_OF_PLACE))
