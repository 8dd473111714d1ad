"""Run and sweep folders built from records, with no model behind them."""

from promptopt.runs.export import Export
from promptopt.runs.folder import RunFolder
from promptopt.runs.records import Candidate, Job, Manifest, Metrics, Prediction, Result, StepLog, Sweep
from promptopt.runs.storage import to_json

SETTINGS = {
    "task": {
        "name": "sst2",
        "template": "{text} {prompt} {mask}",
        "manual": "It was",
        "labels": ["0", "1"],
        "words": ["terrible", "great"],
        "word_space": True,
        "calibrate": False,
        "folder": "sst-2",
        "hub": None,
    },
    "data": {"dir": "data/sst-2/16-100"},
    "task_lm": {
        "name": "distilbert/distilroberta-base",
        "revision": None,
        "max_length": 512,
        "precision": "auto",
        "batch_tokens": None,
        "prefix_cache_mb": 256,
    },
    "policy_lm": {
        "name": "distilbert/distilgpt2",
        "revision": None,
        "hidden": 2048,
        "init": "zero",
        "top_k": None,
    },
    "prompt": {"length": 3, "tokens": "words", "fluent": False, "strip": True},
    "learner": {
        "name": "sql",
        "lr": 1e-4,
        "clip": 5,
        "reward_scale": 5,
        "target_rate": 0.001,
        "replay": 96,
        "updates": 8,
        "entropy_bonus": 0,
    },
    "search": {
        "prompts": 16,
        "examples": "auto",
        "propose": True,
        "words": 48,
        "race": 0.25,
        "validate_every": 10,
    },
    "budget": {"queries": 12000, "minutes": None, "steps": None, "patience": None},
    "cache": {"enabled": False, "dir": None, "max_mb": 100},
    "run": {"dir": None, "checkpoint_seconds": 30},
    "tracker": {"name": "none", "project": "promptopt"},
    "seed": 0,
    "device": "cpu",
}


def metrics(accuracy, examples=100):
    return Metrics(accuracy=accuracy, macro_f1=round(max(accuracy - 0.02, 0), 6), examples=examples)


def scores(test, dev):
    return {"test": metrics(test, 1821), "dev": metrics(dev, 32)}


READERS = [
    {"kind": "embedding", "name": "an/embedder", "weights": [[1], [0]]},
    {"kind": "entailment", "name": "a/judge", "weights": [[1], [0]]},
]
FITTED = {"labels": ["0", "1"], "template": "", "kinds": [], "bias": [0, 0], "labelled_rows": 8}
HEAD = {"head": FITTED | {"readers": READERS}}
MESSAGES = [{"role": "user", "content": "{text}"}]
CHAT = {"conversation": {"messages": MESSAGES, "plain_messages": MESSAGES}}
RUNGS = {"init": 0.3, "examples": 0.6, "majority": 0.5, "bias": 0.55, "another_rung": 0.7}
LADDER = {key: {"test": metrics(accuracy, 1821)} for key, accuracy in RUNGS.items()}


def result(**changes):
    prompt = changes.get("prompt", "This movie simply")
    fields = {
        "prompt": prompt,
        "queries": 11968,
        "steps": 70,
        "seconds": 192.4,
        "stop_reason": "queries",
        "metrics": scores(0.839, 0.875),
        "baselines": {
            "empty": scores(0.522, 0.5),
            "empty_tuned": None,
            "manual": scores(0.822, 0.75),
            "majority": scores(0.499, 0.5),
        },
        "manual_prompt": "It was",
        "candidates": [
            Candidate(prompt=prompt, reward=91.5, examples=64, dev=metrics(0.875, 32)),
            Candidate(prompt="Overall just plain", reward=84.25, examples=64, dev=metrics(0.8125, 32)),
            Candidate(prompt="Really quite truly", reward=60.0, examples=16),
        ],
    }
    return Result(**fields | changes)


def interrupted(**changes):
    return result(stop_reason="interrupted", metrics={}, baselines={}, candidates=[], **changes)


def step(number, **changes):
    fields = {
        "step": number,
        "queries": 128 * number,
        "seconds": 2.0 * number,
        "reward": 10.0 * number,
        "best_reward": 15.0 * number,
        "best_prompt": "This movie simply",
        "entropy": 4 / number,
        "distinct": 16,
        "loss": 0.5,
    }
    return StepLog(**fields | changes)


def prediction(label, predicted, confidence=0.75, text="A film."):
    return Prediction(
        split="test",
        fields={"text": text},
        label=label,
        prediction=predicted,
        probabilities={label: 1 - confidence, predicted: confidence},
    )


def write_run(path, outcome, steps=(), predictions=(), words=None, warnings=(), export=None):
    """With no `outcome`, a run that was killed."""
    words = words or {"0": [" terrible"], "1": [" great"]}
    folder = RunFolder(path)
    path.mkdir(parents=True, exist_ok=True)
    manifest = Manifest(
        settings=SETTINGS,
        versions={"promptopt": "0.1.0", "torch": "2.13.0"},
        revisions={"task_lm": "fb53ab88", "policy_lm": "2290a626"},
        labels=list(words),
        columns={"text": "sentence"},
        data_hashes={"train": "aa", "dev": "bb", "test": "cc"},
        data_rows={"train": 32, "dev": 32, "test": 1821},
        warnings=list(warnings),
    )
    folder.manifest_file.write_text(to_json(manifest), encoding="utf-8")
    for log in steps:
        folder.append_step(log)
    if outcome is not None:
        folder.result_file.write_text(to_json(outcome), encoding="utf-8")
        saved = Export(
            task="classify",
            kind="masked",
            prompt=outcome.prompt,
            template=f"{{text}} {outcome.prompt} {{mask}}",
            source_template="{text} {prompt} {mask}",
            task_lm="distilbert/distilroberta-base",
            revision="fb53ab88",
            max_length=512,
            labels=list(words),
            words=words,
            **export or {},
        )
        folder.write_prompt(saved)
        folder.write_predictions(predictions)
    return path


def write_sweep(path, jobs):
    """Each job is its overrides, and a result, an error's text, or None if it never started."""
    path.mkdir(parents=True, exist_ok=True)
    records = []
    for number, (overrides, outcome) in enumerate(jobs):
        error = outcome if isinstance(outcome, str) else None
        records.append(Job(folder=str(number), overrides=overrides, error=error))
        if isinstance(outcome, Result):
            (path / str(number)).mkdir()
            RunFolder(path / str(number)).result_file.write_text(to_json(outcome), encoding="utf-8")
    sweep = Sweep(cwd=".", overrides=["task=sst2,trec", "seed=0,1"], jobs=records)
    (path / "sweep.json").write_text(to_json(sweep), encoding="utf-8")
    return path
