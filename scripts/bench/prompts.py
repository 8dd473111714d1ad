"""Prompts of a few words, learned on the suite and on a reward that needs no task LM."""

from functools import partial

from case import ROOT, Case, Figures, Method, Run

# What a person might write after a look at each task. The search never sees these.
MANUAL = {
    "sst-2": "It was",
    "sst-5": "It was",
    "subj": "This is",
    "trec": "The answer is a",
    "agnews": "This is about",
    "emotion": "I feel",
    "fomc": "The policy is",
    "issue-titles": "This is a",
}
TASKS = list(MANUAL)
# The prompt is all that is learned: the labels' names are the only label words.
TAUGHT = ("task.verbalizer=words", "task.words=names", "task.calibrate=true")
LETTERS = ("task=custom", f"task.reward={ROOT}/docs/examples/rewards.py:letters")


def figures(run: Run) -> Figures:
    """The empty prompt is read as the learned one is. Without calibration, that is the plain empty prompt."""
    empty = "empty_tuned" if run.read("result.json")["baselines"]["empty_tuned"] else "empty"
    return {"accuracy": run.test_score(), "empty": run.test_score(empty)} | run.search() | run.cost


def taught(learner: str, case: Case) -> Figures:
    run = case.train(*case.suite, *TAUGHT, f"task.manual={MANUAL[case.task]}", f"learner={learner}")
    return figures(run) | {"manual": run.test_score("manual")}


def taught_briefly(case: Case) -> Figures:
    return figures(case.train(*case.suite, *TAUGHT, f"budget.queries={case.result_of('taught')['queries'] // 4}"))


def timed(case: Case, *settings: str) -> Figures:
    return figures(case.train_cold(*case.suite, *TAUGHT, *settings))


def letters(case: Case) -> Figures:
    """The task names a learner and its queries."""
    learner, queries = case.task.split("-")
    run = case.train(*LETTERS, f"learner={learner}", f"budget.queries={queries}", f"seed={case.seed}")
    return {"reward": run.read("result.json")["candidates"][0]["reward"]} | run.search()


METHODS = {
    "taught": Method(
        "A prompt learned from pseudo-labels", partial(taught, "fitted_q"), TASKS, 3, ["random", "taught.manual"]
    ),
    "random": Method("The same by random sampling", partial(taught, "random"), TASKS, 3),
    "taught_briefly": Method("`taught` in a quarter of its queries", taught_briefly, TASKS, 3, ["random"]),
    "taught_time": Method("`taught`, timed from an empty cache", timed, TASKS),
    "taught_cheaply": Method(
        "The same with task.readers=[]", lambda case: timed(case, "task.readers=[]"), TASKS, against=["taught"]
    ),
    "letters": Method("A reward for different letters", letters, ["sql-1500", "sql-3000", "random-12000"], 3),
}
