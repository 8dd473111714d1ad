"""The runs in tests/formats/e2b27d9, which have the fields that this release added.

    python -m tests.release.stored

That wrote them, from the release's own source. Never change them.
"""

import json
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import promptopt
from tests.endpoint.servers import MadeUp, Proxy
from tests.release import defaults, traces

FOLDER = traces.HERE.parent / "formats" / "e2b27d9"
TEXTS = [*traces.TEXTS, "bad login and billing", "help with shipping"]

COMMON = "policy_lm.hidden=4 search.prompts=2 budget.queries=900 budget.steps=2 cache.enabled=false device=cpu"
HEAD = "task_lm.name=roberta task.embedder=judge policy_lm.name=gpt2 prompt.length=2 search.words=3 search.examples=8"
SAMPLES = {
    "head": f"{HEAD} task=classify data.train=rows.csv data.test=test.csv data.unlabelled=texts.csv",
    "thresholds": f"{HEAD} task=multilabel data.train=topics.csv data.test=test-topics.csv",
    "reply": "task=classify data.train=rows.csv data.test=test.csv task_lm.name=long-chat policy_lm.name=long-chat"
    " prompt.style=instruction prompt.length=5 search.examples=4 task.max_new_tokens=16 task.words=[the,and]",
    "listed_head": f"{HEAD} task=classify data.train=rows.csv task.verbalizer=fitted task.embedder=null"
    " task.words=[terrible,great] task_lm.url=URL task_lm.name=made-up",
    "interrupted": f"{HEAD} task=classify data.train=rows.csv data.unlabelled=texts.csv budget.steps=4",
}


def unpack():
    defaults.write_data()
    defaults.lengthened("chat", "long-chat")
    shutil.copytree(FOLDER, ".", dirs_exist_ok=True)


def answers(name):
    with Proxy(MadeUp()) as server:
        learned = promptopt.load(f"{name}/prompt.json", device="cpu", url=server.url if name == "listed_head" else None)
        return {"labels": learned.predict(TEXTS), "probabilities": learned.predict_proba(TEXTS)}


def make():
    from promptopt.runs.folder import RunFolder

    append_step = RunFolder.append_step

    def interrupting(folder, step):
        append_step(folder, step)
        if folder.path.name == "interrupted" and step.step == 2:
            raise KeyboardInterrupt

    traces.prepare()
    defaults.write_data()
    defaults.lengthened("chat", "long-chat")
    for name, settings in SAMPLES.items():
        with Proxy(MadeUp()) as server, mock.patch.object(RunFolder, "append_step", interrupting):
            arguments = f"{COMMON} {settings} run.dir={name}".replace("URL", server.url).split()
            with suppress(*[AssertionError] if name == "interrupted" else []):
                traces.command("train", *arguments)
        for path in Path(name).glob("*.json"):
            path.write_text(path.read_text().replace(json.dumps(str(Path.cwd()))[1:-1], "."))
        if name == "listed_head":  # Its server is gone, so only the export is of use.
            (FOLDER / name).mkdir()
            shutil.copy(Path(name, "prompt.json"), FOLDER / name)
        else:
            shutil.copytree(name, FOLDER / name, ignore=shutil.ignore_patterns(".lock", "step-00000000.*"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        make()
