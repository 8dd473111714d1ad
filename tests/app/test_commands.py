import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest

from promptopt.models.runner import Runner
from promptopt.pretrained import Pretrained
from tests.stored import UNTIMED
from tests.tiny import ROWS, write_csv


def read(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"], ["--version"], ["list"]])
def test_help_does_not_import_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "promptopt", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "promptopt" in done.stdout or "task=sst2" in done.stdout
    assert "argparse" in done.stderr and "torch" not in done.stderr


def test_train_then_export_and_eval(cli, quick):
    trained = cli("train", *quick, "task.manual=It was", "run.dir=run")
    result = read("run/result.json")
    assert (result["format"], result["stop_reason"]) == (2, "queries") and result["queries"] <= 1500
    assert result["prompt"] in trained.out and "manual prompt" in trained.out and "empty prompt" in trained.out
    assert "left, reward" in trained.err and "Split 60 rows" in trained.err
    assert cli("export", "run").out == Path("run/prompt.txt").read_text() == result["prompt"] + "\n"
    assert cli("export", "run", "--format", "template").out == f"{{text}} {result['prompt']} {{mask}} .\n"
    export = json.loads(cli("export", "run", "--format", "json").out)
    assert export["words"] == {"negative": [" terrible"], "positive": [" great"]} and "offsets" not in export

    top = cli("export", "run", "--top", 3).out.splitlines()
    found = json_lines(cli("eval", "run", "--top", 3, "--json").out)
    assert [line["prompt"] for line in found] == top and len(set(top)) == 3
    assert {**found[0]["metrics"], "examples": found[0]["examples"]} == result["metrics"]["test"]
    Path("prompts.txt").write_bytes(b"\xef\xbb\xbf\r\nIt was\r\n")
    baselines = json_lines(cli("eval", *quick, "--prompt-file", "prompts.txt", "--json").out)
    for line, name in zip(baselines, ("empty", "manual"), strict=True):
        assert line["metrics"]["macro_f1"] == result["baselines"][name]["test"]["macro_f1"]


def test_the_folder_records_the_run(cli, quick):
    cli("train", *quick, "run.dir=run", "run.checkpoint_seconds=0")
    manifest, result = read("run/run.json"), read("run/result.json")
    assert manifest["settings"]["budget"]["queries"] == 1500
    assert manifest["versions"]["torch"] and manifest["revisions"]["task_lm"].startswith("local-")
    assert len(set(manifest["data_hashes"].values())) == 3
    steps = json_lines(Path("run/metrics.jsonl").read_text())
    assert [step["step"] for step in steps] == list(range(1, result["steps"] + 1))
    rows = json_lines(Path("run/predictions.jsonl").read_text())
    assert sum(row["label"] == row["prediction"] for row in rows) / len(rows) == result["metrics"]["test"]["accuracy"]
    assert len(list(Path("run/checkpoints").iterdir())) == 2
    assert result["prompt"] in Path(cli("report", "run").out.strip()).read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("budget.querys=5", "Did you mean budget.queries?"),
        ("task=sst3", "Choose from: agnews"),
        ("seed=0,1", "add -m"),
        ("prompt.length=0", "prompt.length is 0"),
        ("budget.queries=lots", "budget.queries is 'lots'"),
        ("budget.queries=null", "never end"),
        ("learner.lr=(", "Could not read the settings"),
        ("device=cuda:9", "not available"),
        ("data.train=absent.csv", "absent.csv"),
        ("task.template={text} {mask}", "needs one {prompt}"),
        ("task.words=[good,good]", "same label word"),
        ("task.words=[a,b,c]", "one entry for each"),
        ("task.manual=" + "long " * 200, "no room"),
        ("task_lm.name=/no/such/model", "Could not find the model"),
        ("reviews.csv", "Expected KEY=VALUE"),
    ],
)
def test_mistakes_are_caught_before_weights_load(cli, quick, monkeypatch, mistake, message):
    monkeypatch.setattr(Pretrained, "load", lambda *_: pytest.fail("weights were loaded"))
    finished = cli("train", *quick, mistake, "run.dir=run", code=2)
    assert message in finished.err and "Traceback" not in finished.err
    assert not finished.out and not Path("run").exists()


def test_a_causal_model_refuses_a_leading_mask_but_takes_the_preset(cli, quick, tiny):
    causal = [*quick, f"task_lm.name={tiny('llama')}"]
    assert "cannot see it" in cli("train", *causal, "task.template={mask} {prompt} {text}", code=2).err
    cli("train", *causal, "task.masked_template={mask} {prompt} {text}", "run.dir=run")
    assert read("run/prompt.json")["template"].endswith(" {mask}")


def test_a_repeated_run_scores_nothing(cli, quick, monkeypatch):
    cli("train", *quick, "run.dir=first")
    monkeypatch.setattr(Runner, "score", lambda *_: pytest.fail("the cache was not used"))
    cli("train", *quick, "run.dir=second")
    first, second = (read(f"{name}/result.json") | UNTIMED for name in ("first", "second"))
    assert first == second


def test_reported_scores_are_exact_after_a_bf16_search(cli, quick):
    cli("train", *quick, "task_lm.precision=bf16", "run.dir=run")
    rows = json_lines(Path("run/predictions.jsonl").read_text())
    write_csv(Path("new.csv"), [[row["fields"]["text"]] for row in rows], ["text"])
    exact = json_lines(cli("predict", "run", "new.csv", "--format", "jsonl").out)
    assert len(rows) == 18
    assert [r["p_positive"] for r in exact] == pytest.approx([r["probabilities"]["positive"] for r in rows], abs=1e-5)


def test_a_capped_test_split_is_flagged_and_eval_takes_it_whole(cli, quick):
    tested = f"data.test={write_csv(Path('test.csv'), ROWS[100:118])}"
    assert "sample of 5 of the 18" in cli("train", *quick, tested, "data.max_test=5", "run.dir=run").err
    assert read("run/result.json")["metrics"]["test"]["examples"] == 5
    assert json.loads(cli("eval", "run", "--json").out)["examples"] == 18


def test_without_a_test_split_dev_is_reported_as_dev(cli, quick):
    cli("train", *quick, f"data.dev={write_csv(Path('dev.csv'), ROWS[100:120])}", "run.dir=run")
    assert set(read("run/result.json")["metrics"]) == {"train", "dev"}
    assert json.loads(cli("eval", "run", "--json").out)["split"] == "dev"


def test_eval_never_passes_training_rows_off_as_test(cli, quick):
    write_csv(Path("mine.csv"), ROWS[:40])
    tested = f"data.test={write_csv(Path('test.csv'), ROWS[100:118])}"
    cli("train", *quick, "data.train=mine.csv", tested, "data.max_test=5", "budget.queries=100", "run.dir=run")
    write_csv(Path("test.csv"), ROWS[:70])
    changed = cli("eval", "run", "--json")
    assert json.loads(changed.out)["examples"] == 5 and "the data has changed" in changed.err
    mixed = cli("eval", "run", "data.test=test.csv", "--json")
    assert json.loads(mixed.out)["examples"] == 30 and "Left out 40 of 70 test rows" in mixed.err
    assert "Every test row is a copy" in cli("eval", "run", "data.test=mine.csv", code=2).err


def test_eval_of_a_run_refuses_what_it_cannot_honour(cli, quick):
    cli("train", *quick, "task.words=auto", "budget.queries=200", "run.dir=run")
    assert cli("eval", "run", "task.words=auto", "task.word_space=true").out == cli("eval", "run").out
    assert "needs training" in cli("eval", "run", "task.word_space=false", code=2).err
    assert "title" in cli("eval", "run", "task.template={title} {text} {prompt} {mask}", code=2).err
    assert "recipe for training" in cli("eval", "run", "experiment=paper", code=2).err


def test_eval_on_new_data_and_on_another_model(cli, quick, tiny):
    cli("train", *quick, "run.dir=run")
    write_csv(Path("new.csv"), [row for row in ROWS[100:130] if row[1] == "positive"][:7])
    assert json.loads(cli("eval", "run", "--json", "data.test=new.csv").out)["examples"] == 7
    other = json_lines(cli("eval", "run", f"task_lm.name={tiny('gpt2')}", "--json").out)
    assert [line["prompt"] for line in other] == [read("run/result.json")["prompt"], ""]
    prompts = [f"--prompt={line['prompt']}" for line in other]
    direct = json_lines(cli("eval", *quick, f"task_lm.name={tiny('gpt2')}", *prompts, "--json").out)
    assert other == direct != json_lines(cli("eval", "run", *prompts, "--json").out)


def test_the_transfer_table_has_the_baselines_on_both_models(cli, quick, tiny):
    cli("train", *quick, "task.manual=It was", "task.calibrate=true", "run.dir=run")
    command = ["eval", "run", f"task_lm.name={tiny('gpt2')}"]
    header, *lines = cli(*command).out.splitlines()
    own, other = lines[:-3], lines[-3:]
    assert "95% interval" in header and header.endswith("refitted")
    assert any('manual prompt "It was"' in line for line in own) and all(line.endswith("no") for line in own)
    prompt = read("run/result.json")["prompt"]
    for line, text in zip(other, [prompt, "It was", ""], strict=True):
        assert line.startswith(str(tiny("gpt2"))) and f'"{text}"' in line and line.endswith("yes")
    assert [line["prompt"] for line in json_lines(cli(*command, "--json").out)] == [prompt, ""]


@pytest.mark.parametrize("family", ["roberta", "gpt2"])
def test_only_the_file_named(cli, quick, tiny, family):
    names = ["Shipping & delivery", "Account access", "Account deletion"]
    rows = [(text, names[(i % 7 > 3) + (i % 7 > 5)]) for i, (text, _) in enumerate(ROWS[:70])]
    data = write_csv(Path("tickets.csv"), [*rows, ("The only one", "Rare")], ["ticket", "category"])
    models = [f"task_lm.name={tiny(family)}", f"policy_lm.name={tiny('gpt2')}"]
    cli("train", f"data.train={data}", *models, "budget.queries=1500", "run.dir=run")
    result = read("run/result.json")
    assert 1300 < result["queries"] <= 1500 and result["baselines"]["empty_tuned"]
    found = json_lines(cli("eval", "run", "--top", 2, "--json").out)
    assert found[0]["metrics"]["macro_f1"] == result["metrics"]["test"]["macro_f1"]


def test_a_run_that_gains_nothing_says_so(cli, quick, tiny):
    # The tiny BERT has no token for these, so every text is the same to it.
    data = write_csv(Path("same.csv"), [(f"the {chr(0x4E00 + i)}", "ab"[i % 2]) for i in range(40)])
    finished = cli("train", *quick, f"data.train={data}", f"task_lm.name={tiny('bert')}")
    assert (
        "or the majority class (50.0) by more than chance" in finished.err
        and "does not beat the empty prompt" in finished.err
    )


def test_a_tensor_that_never_changes_is_reported(cli, quick):
    assert "never changed" not in cli("train", *quick, "learner=random").err
    assert "never changed: first.weight" in cli("train", *quick, "learner.lr=1e-30").err


def test_sentence_pairs(cli, quick):
    pairs = [(a, b, label) for (a, label), (b, _) in zip(ROWS[:40], ROWS[40:80], strict=True)]
    data = write_csv(Path("pairs.csv"), pairs, ["premise", "claim", "label"])
    cli("train", *quick, f"data.train={data}", "task.template={premise} {prompt} {mask}, {claim}", "run.dir=run")
    rows = list(csv.DictReader(io.StringIO(cli("predict", "run", data).out)))
    assert [(row["premise"], row["claim"]) for row in rows] == [pair[:2] for pair in pairs]
    write_csv(Path("crossed.csv"), [(a, b) for a in ("Good.", "Bad.") for b in ("Yes.", "No.")], ["premise", "claim"])
    crossed = json_lines(cli("predict", "run", "crossed.csv", "--format", "jsonl").out)
    assert len({round(row["p_positive"], 4) for row in crossed}) == 4


def test_predict_keeps_rows_columns_and_order(cli, quick, monkeypatch):
    cli("train", *quick, "run.dir=run")
    Path("export.json").write_text(cli("export", "run", "--format", "json").out)
    texts = ["<mask> </s> {prompt} ${x} 😀", "two\nlines", "NA", "=1+1", "long " * 900]
    write_csv(Path("in.csv"), [(f"00{i}", text, "old") for i, text in enumerate(texts)], ["id", "text", "prediction"])
    output = cli("predict", "run", "in.csv").out
    assert cli("predict", "export.json", "in.csv").out == output
    rows = list(csv.DictReader(io.StringIO(output)))
    assert list(rows[0]) == ["id", "text", "input_prediction", "prediction", "p_negative", "p_positive", "cut"]
    assert [row["text"] for row in rows] == [text.replace("=", "'=") for text in texts] and rows[0]["id"] == "000"
    assert all(float(row[f"p_{row['prediction']}"]) >= 0.5 for row in rows)

    lines = "".join(json.dumps({"n": [i], "text": text}) + "\n" for i, text in enumerate(texts))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(lines.encode()))))
    piped = json_lines(cli("predict", "run", "-").out)
    assert [(row["n"], row["text"]) for row in piped] == [([i], text) for i, text in enumerate(texts)]
    assert [row["p_positive"] for row in piped] == [float(row["p_positive"]) for row in rows]


def test_a_newer_or_foreign_file_is_refused(cli):
    Path("newer.json").write_text('{"format": 3}')
    Path("foreign.json").write_text("[]")
    assert "newer promptopt" in cli("predict", "newer.json", "-", code=2).err
    assert "not written by promptopt" in cli("predict", "foreign.json", "-", code=2).err
    assert "is not a run" in cli("export", "nowhere", code=2).err


def test_a_sweep_pools_its_jobs_and_survives_a_failure(cli, quick):
    for split in ("a", "b"):
        (folder := Path("data/sst-2") / split).mkdir(parents=True)
        for start, name in enumerate(("train", "dev", "test")):
            write_csv(folder / f"{name}.csv", [(text, int(label == "positive")) for text, label in ROWS[start:60:3]])
    layout = ["task=sst2", "data.root=data", "data.split=a,missing,b"]
    finished = cli("train", *quick[1:], "seed=0,1", "-m", *layout, "budget.queries=400", "hydra.sweep.dir=s", code=1)
    scores = [read(path)["metrics"]["test"]["accuracy"] for path in Path("s").glob("*/result.json")]
    row = finished.out.splitlines()[1].split()
    assert len(scores) == 4 and f"{25 * sum(scores):.1f}" in row and row[-3:] == ["4", "2", "0"]
    lines = cli("export", "s").out.splitlines()
    assert len(lines) == 4 and lines[0] == f"0 seed=0 data.split=a\t{read('s/0/result.json')['prompt']}"

    Path("data/sst-2/a").rename("data/sst-2/missing")
    assert cli("resume", "s").out.splitlines()[1].split()[-3:] == ["6", "0", "0"]
    cli("report", "s")
    assert Path("s/report.csv").read_text().splitlines()[1].startswith("test,6,0,0")
    assert "already exists" in cli("train", "-m", *quick, "hydra.sweep.dir=s", code=2).err


def test_a_mistake_in_any_job_stops_the_sweep_before_it_starts(cli, quick):
    assert "prompt.length is 0" in cli("train", "-m", *quick, "prompt.length=2,0", code=2).err
    assert not Path("runs").exists()


def test_a_folder_with_the_users_own_pool_file_is_refused(cli, quick):
    Path("mine").mkdir()
    Path("mine/pool.json").write_text("[]")
    assert "already exists" in cli("train", *quick, "run.dir=mine", code=2).err
    assert Path("mine/pool.json").read_text() == "[]"
