"""What the product does on the tiny models in models/, as plain data that two releases can be compared by.

Everything here goes through the command line and the public API, so it runs unchanged on any release.
"""

import inspect
import io
import json
import re
import runpy
import shutil
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import promptopt
from tests.endpoint.servers import MadeUp, Proxy
from tests.tiny import SHORT_ROWS, write_csv

HERE = Path(__file__).parent.absolute()
TEXTS = ["Fine.", "The soup was cold", "so great"]
REWARDS = """
def letters(prompts, examples):
    return [prompt.count("e") + len(prompt) / 100 for prompt in prompts]

def length(prompts, examples, outputs):
    return [len(output) + len(prompt) / 100 for prompt, output in zip(prompts, outputs)]
"""

COMMON = "policy_lm.name=gpt2 policy_lm.hidden=8 prompt.length=2 search.prompts=4 cache.enabled=false device=cpu"
COMMON += " budget.queries=900 budget.steps=3"
CLASSIFY = "data.train=rows.csv task_lm.name=roberta task.words=[terrible,great] task.calibrate=false"
STYLE = "task=style data.train=rows.csv task.target=positive task.samples=2 task.max_new_tokens=3 task_lm.name=gpt2"
STYLE += " task.content_model=roberta task.perplexity_model=gpt2 budget.queries=120"
GENERATE = "task=generate data.train=questions.csv task.metric=chrf task.max_new_tokens=3 search.examples=2"
RUNS = {
    "masked": CLASSIFY,
    "automatic_words": f"{CLASSIFY} task.words=null task.calibrate=auto prompt.init=so task.manual=was"
    " task.verbalizer=words",
    "layouts": f"{CLASSIFY} search.layouts=true",
    "causal": f"{CLASSIFY} task_lm.name=gpt2 task.calibrate=true search.examples=4 budget.queries=1200",
    "seq2seq": f"{CLASSIFY} task_lm.name=t5 learner=reinforce prompt.required=great prompt.banned=the",
    "chat": f"{CLASSIFY} task_lm.name=chat learner=ppo learner.schedule=cosine",
    "fluent": f"{CLASSIFY} prompt.fluent=true learner=random",
    "paper": f"experiment=paper {CLASSIFY} search.validate_every=2 prompt.init=so",
    "endpoint": f"{CLASSIFY} task_lm.url=URL task_lm.name=made-up budget.queries=90 search.prompts=2 data.max_test=6",
    "style": STYLE,
    "per_input": f"{STYLE} prompt.mode=per_input task.judge=judge search.validate_every=2",
    "paper_style": f"experiment=paper {STYLE} task.groups=2 search.validate_every=2",
    "generate": f"{GENERATE} task_lm.name=gpt2 budget.queries=1100 prompt.init=so",
    "custom": "task=custom task.reward=rewards.py:letters budget.queries=200",
    "custom_outputs": "task=custom task.reward=rewards.py:length data.train=questions.csv task_lm.name=t5"
    " task.max_new_tokens=3 budget.queries=200 search.examples=2",
}
# These differ between two runs of one release.
UNSTABLE = {"seconds", "task_lm", "url", "judges", "content_model", "judge", "name", "tensors"}


def command(*arguments):
    """What a command prints."""
    with mock.patch("sys.argv", ["promptopt", *map(str, arguments)]), redirect_stdout(io.StringIO()) as printed:
        try:
            runpy.run_module("promptopt", run_name="__main__")
        except SystemExit as stop:
            assert not stop.code, f"promptopt {arguments} exited with {stop.code}"
    return printed.getvalue()


def prepare():
    """Put the models and the data in the working folder."""
    shutil.copytree(HERE / "models", ".", dirs_exist_ok=True)
    write_csv(Path("rows.csv"), SHORT_ROWS[:30])
    questions = [(text, " ".join(text.split()[:2])) for text, _ in SHORT_ROWS[:20]]
    write_csv(Path("questions.csv"), questions, ("question", "answer"))
    Path("rewards.py").write_text(REWARDS)


def run_trace(name):
    """Train, extend, evaluate and predict."""
    with Proxy(MadeUp()) as server:
        command("train", *f"{COMMON} {RUNS[name]} run.dir=run".replace("URL", server.url).split())
        trace = {"result": _stored("result.json"), "export": _stored("prompt.json")}
        trace["predictions"] = _stored("predictions.jsonl")[:3]
        trace["eval"] = _stable(_lines(command("eval", "run", "--top", 2, "--json")))
        trace["eval_prompt"] = _stable(_lines(command("eval", "run", "--prompt", "It was", "--json")))
        if name != "custom":
            trace["predict"] = answers("run")
        more = trace["result"]["queries"] + 100 if trace["result"]["stop_reason"] == "queries" else "null"
        command("resume", "run", "budget.steps=4", *[f"budget.queries={more}"] * (more != "null"))
        resumed = _stored("result.json")
        trace["resumed"] = {key: resumed[key] for key in ("prompt", "queries", "steps", "metrics")}
        return trace | {"steps": _stored("metrics.jsonl")}


def answers(path):
    learned = promptopt.load(path, device="cpu")
    if isinstance(learned, promptopt.Classifier):
        return learned.predict_proba(TEXTS)
    return [learned.prompts(TEXTS), learned.predict(TEXTS)]


def sample_answers():
    """What each export in tests/formats/v1 says about a few texts."""
    shutil.copytree(HERE.parent / "formats" / "v1", ".", dirs_exist_ok=True)
    return {path.parent.as_posix(): answers(path) for path in sorted(Path().rglob("prompt.json"))}


def interface():
    """The public names with their arguments, the commands with their flags, the presets and the config keys."""
    found = {}
    for name in promptopt.__all__:
        public = getattr(promptopt, name)
        members = inspect.getmembers(public) if inspect.isclass(public) else [("", public)]
        found[name] = []
        for key, member in members:
            if key == "__init__" or not key.startswith("_"):
                found[f"{name}.{key}".strip(".")] = _arguments(member) if inspect.isfunction(member) else []
    commands = ("train", "resume", "eval", "predict", "suggest", "export", "report", "list")
    flags = {each: sorted(set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", command(each, "--help")))) for each in commands}
    presets = [line.split()[0] for line in command("list").splitlines() if line]
    command("train", *f"{COMMON} {CLASSIFY} budget.steps=1 run.dir=run".split())
    keys = []
    for section, values in json.loads(Path("run/run.json").read_text())["settings"].items():
        keys += [f"{section}.{key}" for key in values] if isinstance(values, dict) else [section]
    attributes = [name for name in dir(promptopt.load("run")) if not name.startswith("_")]
    return {"api": found, "attributes": attributes, "flags": flags, "presets": presets, "keys": keys}


def _arguments(function):
    parameters = inspect.signature(function).parameters.values()
    return [[each.name, each.kind.name, str(each.replace(annotation=each.empty))] for each in parameters]


def _lines(text):
    return [json.loads(line) for line in text.split("\n") if line]


def _stored(name):
    text = Path("run", name).read_text(encoding="utf-8")
    return _stable(_lines(text) if name.endswith(".jsonl") else json.loads(text))


def _stable(value):
    if isinstance(value, dict):
        return {key: _stable(each) for key, each in value.items() if key not in UNSTABLE}
    if isinstance(value, list):
        return [_stable(each) for each in value]
    return float(f"{value:.6g}") if isinstance(value, float) else value
