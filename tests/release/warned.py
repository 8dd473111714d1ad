"""Which kinds of warning fire, and whether the result keeps them.

Their wording is no promise, so a kind is known by the setting or the fact that it names.
"""

import io
import re
from contextlib import redirect_stderr
from pathlib import Path

from tests.release import defaults, traces
from tests.tiny import SHORT_ROWS, write_csv

KINDS = {
    "baseline not beaten": r"the (empty|manual|starting) prompt|the majority class|random prompts",
    "one prediction for all": r"for every \w+ row",
    "few steps": r"budget\.queries=\d",
    "nothing learned": r"learner\.lr",
    "test rows sampled": r"data\.max_test",
    "texts cut": r"task_lm\.max_length",
    "encoding guessed": r"not UTF-8",
    "rare label": r"'lukewarm'",
    "texts in two splits": r"(train|dev).*test|test.*(train|dev)",
    "no score": r"no measured score",
    "no embedder": r"embedder",
    "foreign texts": r"task_lm=multilingual",
    "reply without a label": r"named no label|no label word",
    "text alone is not enough": r"--format json",
}
WORDS = f"train {traces.COMMON} {traces.CLASSIFY} run.dir=run"
SITUATIONS = {
    "small budget and long texts": [f"{WORDS} budget.queries=60 data.max_test=4 task_lm.max_length=16"],
    "untidy file": [f"{WORDS} data.train=untidy.csv task.words=null task.verbalizer=words"],
    "shared texts": [f"{WORDS} data.test=rows.csv"],
    "foreign texts": [f"{WORDS} data.train=foreign.csv"],
    "no labels and no embedder": [
        "train task=classify task.labels=[negative,positive] data.unlabelled=texts.csv task_lm.name=roberta"
        " policy_lm.name=gpt2 budget.steps=1 run.dir=run",
        "export run",
    ],
}


def kinds(warnings):
    return [kind for kind, pattern in KINDS.items() if any(re.search(pattern, each) for each in warnings)]


def fired(name):
    defaults.write_data()
    untidy = [f"café {text},{label}" for text, label in SHORT_ROWS[:30] if text.isascii() and "," not in text]
    Path("untidy.csv").write_text("\n".join(["text,label", *untidy, "so so,lukewarm"]), encoding="cp1252")
    write_csv(Path("foreign.csv"), [(f"очень холодный суп {i}", label) for i, (_, label) in enumerate(SHORT_ROWS[:20])])
    with defaults.offline(), redirect_stderr(io.StringIO()) as printed:
        for line in SITUATIONS[name]:
            traces.command(*line.split())
    warnings = [line for line in re.split(r"[\r\n]", printed.getvalue()) if line.startswith("warning:")]
    found = {"printed": kinds(warnings), "stored": kinds(defaults.read("run", "result.json")["warnings"])}
    # These follow from the scores, which only the seeded traces fix.
    by_chance = ("baseline not beaten", "one prediction for all")
    return {place: [kind for kind in each if kind not in by_chance] for place, each in found.items()}
