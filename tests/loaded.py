"""A run with its models loaded, for tests that drive a search by hand."""

from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

from promptopt.config.compose import compose
from promptopt.config.overrides import from_arguments
from promptopt.search.context import Context
from promptopt.search.starting import new_search, restored_search
from promptopt.workflows.planning import plan_run
from promptopt.workflows.splits import read_splits
from promptopt.workflows.training import open_context


class LoadedRun:
    """A test may replace `lm` or `splits` before it asks for a search."""

    def __init__(self, overrides):
        self.settings = compose(from_arguments(overrides))
        self.splits = read_splits(self.settings).splits
        plan = plan_run(self.settings, self.splits, {})
        real = plan.task.lm
        with real.load(plan.task.max_length, None) as self.lm:
            stand_in = SimpleNamespace(can=real.can, usage=real.usage, load=lambda *_: nullcontext(self.lm))
        self.plan, self.settings = replace(plan, task=replace(plan.task, lm=stand_in)), plan.settings
        with open_context(self.plan) as context:
            self.proposer, self.backbone = context.proposer, context.proposer.backbone

    def context(self):
        return Context(self.settings, self.splits, self.proposer)

    def search(self, saved=None):
        with self.plan.task.load(context := self.context()) as course:
            parts = (context, course, self.plan.learner)
            return restored_search(*parts, saved) if saved else new_search(*parts)


def finish(search):
    steps = list(search.steps())
    list(search.selection.run(search.stop_reason))
    return steps


def best(search):
    return search.selection.standings(1)[0]
