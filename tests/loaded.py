"""A run with its models loaded, for tests that drive a search by hand."""

from promptopt.config.compose import compose
from promptopt.config.overrides import from_arguments
from promptopt.learners import learner_class
from promptopt.search.loop import Search
from promptopt.tasks import open_task
from promptopt.workflows.splits import read_splits


class LoadedRun:
    """All of its searches share `lm` and `backbone`. A test may replace `splits` before it asks for one."""

    def __init__(self, overrides):
        settings = compose(from_arguments(overrides))
        self.splits = read_splits(settings).splits
        task = open_task(settings, self.splits)
        self.settings = task.settings
        self.lm = task.lm
        self.shortlist = task.shortlist
        self.backbone = task.shortlist.backbone

    def task(self):
        task = open_task(self.settings, self.splits)
        task.lm = self.lm
        task.shortlist = self.shortlist
        return task

    def search(self, saved=None):
        task = self.task()
        if saved is None:
            task.set_up(None)
        return Search(task, learner_class(self.settings.learner.name), saved)


def finish(search):
    steps = list(search.steps())
    list(search.selection.rounds(search.stop_reason))
    return steps


def best(search):
    return search.selection.standings(1)[0]
