"""Rewards for `task=custom`. Each gets lists with one entry a (prompt, example) pair, and returns a number each."""


def alliteration(prompts: list[str], examples: list[dict[str, str]]) -> list[float]:
    """It needs no data and no task LM: how many different words of the prompt start with an s."""
    return [len({word for word in prompt.lower().split() if word.startswith("s")}) for prompt in prompts]


def short_title(prompts: list[str], examples: list[dict[str, str]], outputs: list[str]) -> list[float]:
    """The task LM should give a ticket a title of about four words, all taken from the ticket."""
    rewards = []
    for example, output in zip(examples, outputs, strict=True):
        words, known = set(output.lower().split()), set(example["text"].lower().split())
        rewards.append(100 * len(words & known) / max(len(words), 1) - 10 * abs(len(output.split()) - 4))
    return rewards


def letters(prompts: list[str], examples: list[dict[str, str]]) -> list[float]:
    """How many letters of the alphabet the prompt uses. No word is good by itself, so a learner must combine them."""
    return [len(set(filter(str.isalpha, prompt.lower()))) for prompt in prompts]
