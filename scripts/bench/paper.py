"""Prompts on the paper's data: 16 training and 16 dev rows a class, and no unlabelled rows. A seed picks the split."""

import random
from functools import partial

import yaml
from case import ROOT, Case, Figures, Method, Run, json_lines, read_rows

# The preset of each task, and its folder.
FOLDERS = {"sst2": "sst-2", "sst5": "sst-5", "subj": "subj", "trec": "trec", "agnews": "agnews", "yahoo": "yahoo"}
TABLE = ("task_lm=roberta-large", "experiment=taught")
# This is a thousandth of the paper's queries, which grow with the classes too.
QUERIES_A_CLASS = 3000
TABLE_TEST_ROWS = 1000
# A run would score each of its baselines on the test rows too, so `eval` scores them afterwards.
FEW_TEST_ROWS = "data.max_test=8"
SQL_QUERIES = {"sst2": 12_000, "subj": 12_000, "trec": 20_000}


def train(case: Case, *settings: str) -> Run:
    data = [f"task={case.task}", f"data.root={case.data / 'classification'}", f"data.split=16-{case.draw}"]
    return case.train(*data, FEW_TEST_ROWS, *settings)


def accuracies(case: Case, run: Run, *arguments: str) -> list[float]:
    lines = json_lines(case.promptopt("eval", run.path, *arguments, "--json").output)
    return [100 * line["metrics"]["accuracy"] for line in lines]


def table_row(learns_words: bool, case: Case) -> Figures:
    """The paper's label words become the labels' names. Learned words then compete with them, as in any run."""
    preset = yaml.safe_load((ROOT / "configs" / "task" / f"{case.task}.yaml").read_text(encoding="utf-8"))
    folder = case.data / "classification" / FOLDERS[case.task] / f"16-{case.draw}"
    files = {}
    for split in ("train", "dev", "test"):
        rows = [(text, preset["words"][int(label)]) for text, label in read_rows(folder / f"{split}.tsv")]
        rows = random.Random(0).sample(rows, TABLE_TEST_ROWS) if len(rows) > TABLE_TEST_ROWS else rows
        files[split] = f"data.{split}={case.write(f'{split}.csv', rows)}"
    words = ["task.words=null", "task.calibrate=auto"] if learns_words else []
    named = [f"task={case.task}", f"task.labels=[{','.join(preset['words'])}]", *files.values()]
    budget = f"budget.queries={QUERIES_A_CLASS * len(preset['words'])}"
    run = case.train(*named, FEW_TEST_ROWS, *TABLE, budget, *words)
    (accuracy,) = accuracies(case, run, files["test"])
    return {"accuracy": accuracy, "words": run.read("prompt.json")["words"]} | run.search()


def soft_q(settings: list[str], case: Case) -> Figures:
    """The learned, the manual and the empty prompt are scored on the whole test split."""
    run = train(case, "learner=sql", f"budget.queries={SQL_QUERIES[case.task]}", *settings)
    prompts = [run.search()["prompt"], run.read("run.json")["settings"]["task"]["manual"], ""]
    scores = accuracies(case, run, *(f"--prompt={prompt}" for prompt in prompts))
    return dict(zip(("accuracy", "manual", "empty"), scores, strict=True)) | run.search()


METHODS = {
    "paper_given": Method("The paper's table, with its label words", partial(table_row, False), list(FOLDERS)),
    "paper_auto": Method(
        "The same with learned label words", partial(table_row, True), list(FOLDERS), against=["paper_given"]
    ),
    "sql": Method("Soft Q-learning on distilroberta", partial(soft_q, []), list(SQL_QUERIES), 3, ["sql_random"]),
    "sql_random": Method("The same by random sampling", partial(soft_q, ["learner=random"]), list(SQL_QUERIES), 3),
    "sql_distilgpt2": Method(
        "`sql` on distilgpt2", partial(soft_q, ["task_lm=distilgpt2", "budget.queries=40000"]), ["sst2"], 3
    ),
    "sql_roberta_large": Method("`sql` on roberta-large", partial(soft_q, ["task_lm=roberta-large"]), ["sst2"], 3),
}
