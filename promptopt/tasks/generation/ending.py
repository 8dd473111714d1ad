"""How a generation run ends: its export, and its closing evaluation beside the baselines."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing

import torch

from promptopt.errors import RunError, ServerDown, UserError
from promptopt.policy.packing import pack
from promptopt.runs.folder import RunFolder
from promptopt.runs.records import CANDIDATES, BySplit, Candidate, Export, PolicyExport, Result
from promptopt.search.loop import Search
from promptopt.search.progress import Advance, RowProgress
from promptopt.search.sampling import generator
from promptopt.search.successive_halving import Standing
from promptopt.tasks.generation.evaluation import Measured, interval, measure, produce
from promptopt.tasks.generation.problem import GenerationProblem, OutputVerdict
from promptopt.tasks.interface import Pair

# A per-input run lists the prompts that it writes for this many dev rows.
SHOWN_INPUTS = 32


class GenerationEnding:
    def __init__(self, problem: GenerationProblem, search: Search) -> None:
        assert isinstance(search.verdict, OutputVerdict)
        self.problem, self.search, self.verdict = problem, search, search.verdict
        self.split, self.rows = ("test", problem.splits.test) if problem.splits.test else ("dev", self.verdict.dev)

    def describe(self, standings: Sequence[Standing], blank: Export) -> tuple[list[Candidate], Export]:
        problem, by_adaptor, best = self.problem, self.verdict.by_adaptor, standings[0]
        policy = by_adaptor.policy(best.prompt)
        if policy is None:
            kept = standings[:1] if problem.prompt.mode == "per_input" else standings
            return [Candidate(**vars(each)) for each in kept], blank.with_prompt(best.prompt)
        written = Counter(prompt for prompt, _ in by_adaptor.pairs(best.prompt, problem.dev[:SHOWN_INPUTS]))
        candidates = [Candidate(prompt=p, reward=best.reward, examples=n) for p, n in written.most_common(CANDIDATES)]
        settings = problem.settings.policy_lm.model_copy(update={"revision": problem.backbone.revision})
        stored = PolicyExport(
            policy_lm=settings, prompt=problem.prompt, pieces=list(policy.vocabulary.pieces), tensors=pack(policy)
        )
        return candidates, blank.with_prompt(candidates[0].prompt).model_copy(update={"policy": stored})

    def evaluate(self, result: Result, folder: RunFolder, show_progress: bool) -> tuple[Result, list[str]]:
        settings, winner = self.problem.settings, self.search.standings(1)[0].prompt
        fixed = {"empty": "", "manual": settings.task.manual, "init": settings.prompt.init}
        others = {name: [(p, row) for row in self.rows] for name, p in fixed.items() if p is not None}
        others["random"] = self._random_pairs()
        total = len(self.rows) * (1 + len(others)) + len(self.verdict.dev) * (self.split == "test")
        found, warnings = {}, []
        with closing(RowProgress("Evaluating", show_progress, total)) as progress:
            learned = dev = self.verdict.on_dev(winner, progress.advance)
            if self.split == "test":
                learned = self._measure(self.verdict.by_adaptor.pairs(winner, self.rows), progress.advance)
            folder.write_predictions(learned.records(self.split))
            for name, pairs in others.items():
                try:
                    found[name] = self._measure(pairs, progress.advance)
                except (UserError, RunError) as error:
                    # The user's function may well fail on an empty prompt, which should not cost them the run.
                    if settings.task.kind != "custom" or isinstance(error, ServerDown):
                        raise
                    warnings.append(f"The {name} baseline has no score. {error}")
        baselines: dict[str, BySplit | None] = dict.fromkeys(fixed)
        baselines |= {name: {self.split: each.metrics} for name, each in found.items()}
        if settings.prompt.init is not None:
            baselines["init"] = {"dev": self.verdict.on_dev(settings.prompt.init).metrics} | (baselines["init"] or {})
        own = learned.headline.mean()
        if "empty" in found and own <= (theirs := found["empty"].headline.mean()):
            warnings.append(
                f"The learned prompt does not beat the empty prompt on {self.split}: {learned.metrics.headline} "
                f"{own:.4g} against {theirs:.4g}. Try a larger budget, another task.template or a larger task_lm."
            )
        spreads = {name: interval(each.headline) for name, each in {"learned": learned, **found}.items()}
        gains = {name: interval(learned.headline - each.headline) for name, each in found.items()}
        update = {
            "metrics": {"dev": dev.metrics, self.split: learned.metrics},
            "baselines": baselines,
            "intervals": {name: each for name, each in spreads.items() if each},
            "gains": {name: each for name, each in gains.items() if each},
            "judges": self.problem.task.judge.about(),
        }
        return result.model_copy(update=update), warnings

    def _measure(self, pairs: Sequence[Pair], advance: Advance) -> Measured:
        return measure(self.problem.task.judge, pairs, produce(self.problem.task, pairs, advance))

    def _random_pairs(self) -> list[Pair]:
        """Another prompt for each row, drawn evenly from all the tokens that the settings allow."""
        pieces, shape = self.problem.vocabulary().pieces, (len(self.rows), self.problem.prompt.length)
        drawn = torch.randint(len(pieces), shape, generator=generator(self.problem.settings.seed, "baseline"))
        prompts = ("".join(pieces[i] for i in row).strip() for row in drawn.tolist())
        return list(zip(prompts, self.rows, strict=True))
