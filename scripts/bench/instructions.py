"""Searches that start from a one-sentence instruction. The task LM is Flan-T5-base, unless a method names another."""

import json
import time
from functools import lru_cache, partial
from typing import Any

from case import Case, Figures, Method, Run

import promptopt

# Each was written before any run, and names the labels as a user would.
STARTS = {
    "trec": "Classify the question as abbreviation, description, entity, location, number or person.",
    "subj": "Classify the sentence as objective or subjective.",
    "emotion": "Classify the tweet as anger, joy, optimism or sadness.",
    "yelp": "Rewrite the review to be positive.",
}
COMPARED = ("subj", "emotion")
SMOLLM2 = "task_lm.name=HuggingFaceTB/SmolLM2-360M-Instruct"
QUERIES = 500
TRAIN_REWRITES = 128
TEST_REWRITES = 100
QUESTION_ROWS = 400


def settings(case: Case) -> list[str]:
    common = ["task_lm=flan-t5-base", f"prompt.init={STARTS[case.task]}", f"budget.queries={QUERIES}"]
    if case.task != "yelp":
        return [*common, *case.suite, "data.unlabelled=null", "data.max_test=200"]
    files = [case.data / "style" / "yelp" / f"negative.test{kind}.txt" for kind in ("", ".reference")]
    pairs = list(zip(*(file.read_text(encoding="utf-8").splitlines() for file in files), strict=True))
    train = case.write("train.csv", pairs[:TRAIN_REWRITES], ["text", "reference"])
    test = case.write("test.csv", pairs[-TEST_REWRITES:], ["text", "reference"])
    return [*common, "task=generate", f"data.train={train}", f"data.test={test}", f"seed={case.seed}"]


def instruction(more: list[str], case: Case) -> Figures:
    run = case.train_cold(*settings(case), *more)
    score = "token_f1" if case.task == "yelp" else "accuracy"
    candidates = [each["prompt"] for each in run.read("result.json")["candidates"]]
    written = next((prompt for prompt in candidates if not prompt.startswith(STARTS[case.task])), None)
    scores = {"score": run.test_score(score=score), "start": run.test_score("init", score)}
    return scores | run.search() | run.cost | {"best_written": written}


def with_pool(case: Case) -> Figures:
    return instruction([f"data.unlabelled={case.unlabelled}", "budget.queries=1200"], case)


def question(case: Case) -> Figures:
    """Both heads are scored on rows of the pool, since the result decides a default."""
    written = case.result_of("instruction")["best_written"]
    test = case.write("pool.csv", case.pool[:QUESTION_ROWS])
    common = [f"data.train={case.labelled}", f"data.test={test}", "budget.steps=0"]
    default = case.train(*common, name="default_question")
    asked = case.train(*common, f"task.question={written}")
    return {"score": asked.test_score(), "start": default.test_score(), "prompt": written}


class Adapter:
    """GEPA's two methods. An instruction is scored by putting it into the export of a run without a search."""

    # GEPA's own default writes the new instructions.
    propose_new_texts = None

    def __init__(self, run: Run) -> None:
        self.run = run
        self.queries = 0
        self.classifier = lru_cache(maxsize=2)(self._load)

    def _load(self, prompt: str) -> Any:
        export = self.run.read("prompt.json")
        export |= {"prompt": prompt, "template": export["source_template"].replace("{prompt}", prompt)}
        file = self.run.path.with_name("candidate.json")
        file.write_text(json.dumps(export), encoding="utf-8")
        return promptopt.load(file)

    def evaluate(self, batch: list[Any], candidate: dict[str, str], capture_traces: bool = False) -> Any:
        from gepa import EvaluationBatch

        self.queries += len(batch)
        outputs = self.classifier(candidate["prompt"]).predict([fields for fields, _ in batch])
        answered = list(zip(batch, outputs, strict=True))
        return EvaluationBatch(outputs, [float(said == label) for (_, label), said in answered], answered)

    def make_reflective_dataset(self, candidate: Any, eval_batch: Any, components_to_update: Any) -> Any:
        rows = [
            {"Inputs": fields["text"], "Generated Outputs": said, "Feedback": f"The answer is: {label}"}
            for (fields, label), said in eval_batch.trajectories
        ]
        return {"prompt": rows}


def with_gepa(case: Case) -> Figures:
    """GEPA gets the task LM, the template, the rows, the writing model and the queries that promptopt has."""
    import gepa
    from transformers import pipeline, set_seed

    run = case.train_cold(*settings(case), "budget.steps=0")
    set_seed(case.seed)
    writer = pipeline("text-generation", run.read("run.json")["settings"]["policy_lm"]["name"], dtype="float32")

    def reflect(brief: str) -> str:
        (reply,) = writer([{"role": "user", "content": brief}], do_sample=True, top_k=32, max_new_tokens=96)
        return reply["generated_text"][-1]["content"]

    # Each row is its fields and its label.
    rows = run.read("run-data.json")["splits"]
    adapter = Adapter(run)
    started = time.process_time()
    start = {"prompt": STARTS[case.task]}
    options = {"adapter": adapter, "reflection_lm": reflect, "max_metric_calls": QUERIES}
    best = gepa.optimize(start, rows["train"], rows["dev"], **options).best_candidate
    cost = {"queries": adapter.queries, "cpu_seconds": time.process_time() - started}
    scores = adapter.evaluate(rows["test"], best).scores
    return {"score": 100 * sum(scores) / len(scores)} | best | cost


METHODS = {
    "instruction": Method("A learned instruction", partial(instruction, []), list(STARTS)),
    "instruction_smollm2": Method("The same for SmolLM2-360M-Instruct", partial(instruction, [SMOLLM2]), list(STARTS)),
    "instruction_pool": Method("`instruction` with unlabelled rows and 1,200 queries", with_pool, COMPARED),
    "instruction_random": Method("`instruction` with no learning", partial(instruction, ["learner=random"]), COMPARED),
    "gepa": Method("GEPA in place of `instruction`, which needs the `bench` extra", with_gepa, COMPARED),
    "question": Method("A head whose question is the best instruction that was written", question, COMPARED),
}
