"""Whatever a release stored still opens, predicts as it did, and goes on."""

import json
import shutil
from pathlib import Path

import pytest

import promptopt
from promptopt.pretrained import find
from tests.endpoint.servers import MadeUp, Proxy
from tests.stored import check_scores, edit, read
from tests.tiny import write_csv

HERE = Path(__file__).parent
ANSWERS = {path.parent.name: json.loads(path.read_text()) for path in sorted(HERE.glob("*/answers.json"))}
SAMPLES = [(release, name) for release, each in ANSWERS.items() for name in each["samples"]]


def unpack(release):
    """Put a release's runs in the working folder, beside the models that they were made with."""
    for folder in (HERE / release, HERE / "models"):
        shutil.copytree(folder, ".", dirs_exist_ok=True)
    shutil.copytree("layers", shutil.copytree("roberta", "layered"), dirs_exist_ok=True)
    edit(Path(shutil.copytree("chat", "long-chat"), "config.json"), 'embeddings": 96', 'embeddings": 1024')
    edit(Path(shutil.copytree("judge", "entailing"), "config.json"), "POSITIVE", "entailment")
    # The first samples were made with other copies of these models, whose files had other hashes.
    for path in Path().rglob("run.json") if release == "185ff66" else ():
        masked, causal = (find(name, None, None).revision for name in ("roberta", "gpt2"))
        revisions = {"task_lm": causal if path.parent.name == "style" else masked, "policy_lm": causal}
        revisions |= {"task.content_model": masked, "task.perplexity_model": causal}
        path.write_text(json.dumps(json.loads(path.read_text()) | {"revisions": revisions}))


@pytest.mark.parametrize(("release", "name"), SAMPLES)
def test_a_sample_predicts_as_it_did_also_after_it_is_saved_again(release, name):
    unpack(release)
    texts, wanted = ANSWERS[release]["texts"], ANSWERS[release]["samples"][name]
    with Proxy(MadeUp()) as server:
        url = server.url if name == "listed_head" else None
        promptopt.load(f"{name}/prompt.json").save("again.json", in_scope="in_scope" in wanted)
        for path in (f"{name}/prompt.json", "again.json"):
            learned = promptopt.load(path, device="cpu", url=url)
            if "labels" in wanted:
                assert learned.predict(texts) == [None if each == "" else each for each in wanted["labels"]]
            if "probabilities" in wanted:
                assert learned.predict_proba(texts) == [pytest.approx(x, abs=1e-3) for x in wanted["probabilities"]]
            if "in_scope" in wanted:
                assert learned.predict(texts, in_scope=True) == wanted["in_scope"]
            if "prompts" in wanted:
                assert learned.prompts(texts) == wanted["prompts"]
    assert read(".", "again.json")["format"] == 2


@pytest.mark.parametrize(
    ("release", "run"),
    [
        *(("185ff66", name) for name in ("sweep/0", "sweep/1", "style")),
        *(("e2b27d9", name) for name in ("head", "thresholds", "reply")),
        *(("0b08945", name) for name in ("readers", "taught")),
    ],
)
def test_a_run_gives_what_it_stored_and_goes_on(cli, release, run):
    unpack(release)
    result, steps = read(run, "result.json"), read(run, "metrics.jsonl")
    if run != "style":
        check_scores(cli, run, predicts_as_reported=run != "readers")
    if run not in ("style", "thresholds"):
        assert (
            cli("export", run, "--top", 20).out.split() == " ".join(x["prompt"] for x in result["candidates"]).split()
        )
    assert Path(cli("report", run).out.strip()).stat().st_size > 0
    if run == "thresholds":
        # With several labels a row, there is no search to go on with.
        assert "damaged" not in cli("resume", run).err
        return
    assert "damaged" not in cli("resume", run, "budget.steps=3").err
    assert [step["reward"] for step in read(run, "metrics.jsonl")[:-1]] == [step["reward"] for step in steps]
    assert (read(run, "result.json")["steps"], read(run, "prompt.json")["format"]) == (3, 2)


@pytest.mark.parametrize("release", ["e2b27d9", "0b08945"])
def test_an_interrupted_run_resumes_to_its_end(cli, release):
    unpack(release)
    assert "unfinished" in promptopt.load("interrupted").warnings[-1]
    cli("resume", "interrupted")
    result, export = read("interrupted", "result.json"), read("interrupted", "prompt.json")
    assert (result["stop_reason"], result["steps"], export["head"]["labelled_rows"]) == ("steps", 4, 30)
    check_scores(cli, "interrupted", predicts_as_reported=False)


@pytest.mark.parametrize(("release", "run"), [("e2b27d9", "head"), ("0b08945", "readers")])
def test_a_head_keeps_its_prompt_alone_and_can_be_updated(cli, release, run):
    unpack(release)
    alone = json.loads(cli("eval", run, "task.verbalizer=words", "--json").out)["metrics"]
    assert alone["accuracy"] == read(run, "result.json")["baselines"]["plain"]["test"]["accuracy"]
    exported = json.loads(cli("export", run, "--format", "json").out)
    assert not exported["words"] and not exported["head"]["scope"] and "weights" not in exported["head"]
    cli("update", run, write_csv(Path("more.csv"), [("A new text", "positive")]), "run.dir=new")
    assert read("new", "prompt.json")["head"]["labelled_rows"] == exported["head"]["labelled_rows"] + 1


def test_an_old_export_that_lost_a_part_is_refused():
    unpack("0b08945")
    export = read("layers", "prompt.json")
    del export["head"]["full"]
    Path("edited.json").write_text(json.dumps(export))
    with pytest.raises(promptopt.UserError, match="Undo the edit"):
        promptopt.load("edited.json")


def test_a_sweep_reports(cli):
    unpack("185ff66")
    assert "learner=ppo" in Path(cli("report", "sweep").out.strip()).read_text(encoding="utf-8")
