"""Prompts on the paper's data: 16 training and 16 dev rows a class, and no unlabelled rows. A seed picks the split."""

import random
from functools import partial

from case import Case, Figures, Method, Run, json_lines, read_rows

# The preset of each task, and its folder.
FOLDERS = {"sst2": "sst-2", "sst5": "sst-5", "subj": "subj", "trec": "trec", "agnews": "agnews", "yahoo": "yahoo"}
TABLE = ("task_lm=roberta-large", "experiment=taught", "budget.queries=6000")
LABEL_WORDS = {"given": (), "auto": ("task.words=auto", "task.calibrate=auto")}
TABLE_TEST_ROWS = 1000
SQL_QUERIES = {"sst2": 12_000, "subj": 12_000, "trec": 20_000}


def train(case: Case, *settings: str, name: str | None = None) -> Run:
    """The run scores hardly any test rows, since it would score each of its baselines on them too."""
    data = [f"task={case.task}", f"data.root={case.data / 'classification'}", f"data.split=16-{case.draw}"]
    return case.train(*data, "data.max_test=8", *settings, name=name)


def accuracies(case: Case, run: Run, *arguments: str) -> list[float]:
    lines = json_lines(case.promptopt("eval", run.path, *arguments, "--json").output)
    return [100 * line["metrics"]["accuracy"] for line in lines]


def table_row(words: str, case: Case) -> Figures:
    run = train(case, *TABLE, *LABEL_WORDS[words], name=words)
    rows = read_rows(case.data / "classification" / FOLDERS[case.task] / f"16-{case.draw}" / "test.tsv")
    sample = case.write("test.csv", random.Random(0).sample(rows, min(len(rows), TABLE_TEST_ROWS)))
    (accuracy,) = accuracies(case, run, f"data.test={sample}")
    return {"accuracy": accuracy, "words": run.read("prompt.json")["words"]} | run.search()


def soft_q(settings: list[str], case: Case) -> Figures:
    """The learned, the manual and the empty prompt are scored on the whole test split."""
    run = train(case, "learner=sql", f"budget.queries={SQL_QUERIES[case.task]}", *settings)
    prompts = [run.search()["prompt"], run.read("run.json")["settings"]["task"]["manual"], ""]
    scores = accuracies(case, run, *(f"--prompt={prompt}" for prompt in prompts))
    return dict(zip(("accuracy", "manual", "empty"), scores, strict=True)) | run.search()


METHODS = {
    "paper_given": Method("The paper's table, with its label words", partial(table_row, "given"), list(FOLDERS)),
    "paper_auto": Method(
        "The same with learned label words", partial(table_row, "auto"), list(FOLDERS), against=["paper_given"]
    ),
    "sql": Method("Soft Q-learning on distilroberta", partial(soft_q, []), list(SQL_QUERIES), 3, ["sql_random"]),
    "sql_random": Method("The same by random sampling", partial(soft_q, ["learner=random"]), list(SQL_QUERIES), 3),
    "sql_distilgpt2": Method(
        "`sql` on distilgpt2", partial(soft_q, ["task_lm=distilgpt2", "budget.queries=40000"]), ["sst2"], 3
    ),
    "sql_roberta_large": Method("`sql` on roberta-large", partial(soft_q, ["task_lm=roberta-large"]), ["sst2"], 3),
}
