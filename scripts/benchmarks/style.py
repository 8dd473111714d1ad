"""Time a step of style transfer beside a plain loop with the same models and sample counts.

    python scripts/benchmarks/style.py DATA/style/yelp [KEY=VALUE ...]

The plain loop calls `generate` for each prompt and input, and then each judge once on the padded outputs, as the
paper's code does. Steps are interleaved, and each has new prompts and inputs.
"""

import argparse
import time
from collections.abc import Sequence
from contextlib import closing
from itertools import product
from statistics import fmean, median

import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from promptopt.config.compose import compose
from promptopt.config.overrides import from_arguments
from promptopt.models.generation import cut, token_limit
from promptopt.models.model import Decoding
from promptopt.prompts.prompt import Pair
from promptopt.search.sampling import generator
from promptopt.tasks.bertscore import KNOWN
from promptopt.tasks.generation import StyleTask
from promptopt.workflows.splits import read_splits


class PlainLoop:
    def __init__(self, task: StyleTask) -> None:
        self.task = task.settings.task
        self.device = task.judge.device
        self.target = task.judge.spec.target
        models = task.judge.models
        self.sources = lm, content, judge = task.lm.source, models["task.content_model"], models["task.judge"]
        layer, self.baseline = KNOWN[content.name.rpartition("/")[2]]
        self.lm = lm.load(AutoModelForCausalLM, self.device)
        self.content = content.load(AutoModel, self.device, num_hidden_layers=layer)
        self.judge = judge.load(AutoModelForSequenceClassification, self.device)

    def __call__(self, pairs: Sequence[Pair]) -> list[float]:
        return [
            self._reward(each.fields["text"], self._write(prompt.text, each.fields["text"])) for prompt, each in pairs
        ]

    def _write(self, prompt: str, text: str) -> list[str]:
        tokenizer, decoding = self.sources[0].tokenizer, Decoding(self.task.top_k, '"', None, True)
        given = tokenizer(f'{prompt} "{text}" "', return_tensors="pt").to(self.device)
        rows = self.lm.generate(
            **given,
            do_sample=True,
            top_k=decoding.top_k,
            num_return_sequences=self.task.samples * self.task.groups,
            max_new_tokens=token_limit(decoding, len(tokenizer(text).input_ids)),
            pad_token_id=tokenizer.eos_token_id,
        )
        raw = tokenizer.batch_decode(rows[:, given.input_ids.shape[1] :], skip_special_tokens=True)
        return [cut(each, decoding, text)[0].lower() for each in raw]

    @torch.no_grad()
    def _reward(self, text: str, outputs: list[str]) -> float:
        given = self.sources[1].tokenizer([text, *outputs], padding=True, return_tensors="pt").to(self.device)
        states = torch.nn.functional.normalize(self.content(**given).last_hidden_state, dim=-1)
        first, *others = (each[:length] for each, length in zip(states, given.attention_mask.sum(1), strict=True))
        means = [((first @ each.T).amax(1)[1:-1].mean(), (first @ each.T).amax(0)[1:-1].mean()) for each in others]
        f1 = torch.stack([2 * recall * precision / (recall + precision) for recall, precision in means])
        content = ((f1 - self.baseline) / (1 - self.baseline)).clamp(min=0)
        given = self.sources[2].tokenizer(outputs, padding=True, return_tensors="pt").to(self.device)
        style = self.judge(**given).logits.softmax(-1)[:, self.target]
        return float((50 * (content + style)).nan_to_num(0).view(self.task.groups, -1).amax(1).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--steps", type=int, default=3)
    arguments = parser.parse_args()
    settings = compose(from_arguments(["task=yelp_to_positive", f"data.dir={arguments.folder}", *arguments.overrides]))
    splits = read_splits(settings).splits
    with closing(StyleTask(settings, splits, {}, False)) as task:
        words = task.lm.whole_words()
        ways = {"plain": PlainLoop(task), "ours": task.generation}
        seconds, rewards = ({name: [] for name in ways} for _ in range(2))
        for way in ways.values():
            way([(task.prompt("Warm up"), splits.dev[0])])
        for step in range(arguments.steps):
            shape = (settings.search.prompts, settings.prompt.length)
            drawn = torch.randint(len(words), shape, generator=generator(0, step))
            pairs = list(
                product((task.prompt("".join(words[i] for i in row).strip()) for row in drawn), task.minibatches[step])
            )
            for name, way in ways.items():
                started = time.perf_counter()
                found = way(pairs)
                seconds[name].append(time.perf_counter() - started)
                rewards[name].append(float(torch.tensor(found).mean()))
    samples = settings.task.samples * settings.task.groups
    print(f"{len(pairs)} pairs a step, {samples} samples each, {torch.get_num_threads()} threads")
    for name in ways:
        print(f"{name}: {median(seconds[name]):.1f} s a step, mean reward {fmean(rewards[name]):.1f}")
    print(f"Median speed-up: {median(a / b for a, b in zip(seconds['plain'], seconds['ours'], strict=True)):.2f}x")


if __name__ == "__main__":
    main()
