"""The product still does what releases 185ff66 and e2b27d9 did. record.py wrote the files in expected/."""

import json
import shutil
from pathlib import Path

import pytest

import promptopt
from tests.release import defaults, stored, traces, warned


@pytest.fixture(autouse=True)
def models_and_data(own_folders):
    traces.prepare()


def expected(name):
    return json.loads((traces.HERE / "expected" / f"{name}.json").read_text())


def assert_holds(found, wanted, place=""):
    """All that was recorded is still there. A mapping may have gained keys, and CPUs round differently."""
    if isinstance(wanted, dict) and set(wanted) == {"mean", "low", "high"}:
        # The release approximated Student's quantile to within 1%.
        assert found == pytest.approx(wanted, abs=2e-3 + (wanted["high"] - wanted["low"]) / 200), place
    elif isinstance(wanted, dict):
        assert isinstance(found, dict) and set(wanted) <= set(found), place
        for key, value in wanted.items():
            assert_holds(found[key], value, f"{place}.{key}")
    elif isinstance(wanted, list):
        assert isinstance(found, list) and len(found) == len(wanted), place
        for index, value in enumerate(wanted):
            assert_holds(found[index], value, f"{place}[{index}]")
    elif isinstance(wanted, float):
        assert found == pytest.approx(wanted, rel=2e-3, abs=0 if place.endswith(".lr") else 2e-3), place
    else:
        assert found == wanted, place


@pytest.mark.parametrize("name", traces.RUNS)
def test_a_seeded_run_takes_the_same_steps_to_the_same_result(name):
    wanted = expected(name)
    del wanted["result"]["warnings"]  # Their wording is no promise.
    found = traces.run_trace(name)
    assert_holds(found, wanted)
    assert set(expected("e2b27d9/trace_warnings")[name]) <= set(warned.kinds(found["result"]["warnings"]))


@pytest.mark.parametrize("name", warned.SITUATIONS)
def test_the_same_kinds_of_warning_fire(name):
    found = warned.fired(name)
    for place, kinds in expected("e2b27d9/warnings")[name].items():
        assert set(kinds) <= set(found[place]), place


def test_the_stored_samples_give_the_same_answers():
    assert_holds(traces.sample_answers(), expected("samples"))


@pytest.mark.parametrize("run", ["0", "1"])
def test_a_stored_run_gives_the_probabilities_that_it_stored(run):
    shutil.copytree(traces.HERE.parent / "formats" / "v1" / "sweep" / run, "run")
    rows = [json.loads(line) for line in Path("run/predictions.jsonl").read_text().splitlines()]
    found = promptopt.load("run").predict_proba([row["fields"] for row in rows])
    assert rows and found == [pytest.approx(row["probabilities"], abs=1e-4) for row in rows]


@pytest.mark.parametrize("name", stored.SAMPLES)
def test_a_sample_of_e2b27d9_gives_the_same_answers(name):
    stored.unpack()
    assert_holds(stored.answers(name), expected("e2b27d9/samples")[name])


@pytest.mark.parametrize("name", ["head", "thresholds", "reply"])
def test_a_run_of_e2b27d9_gives_what_it_stored_and_goes_on(name):
    stored.unpack()
    defaults.check_scores(name, predicts_as_reported=True)
    traces.command("report", name)
    assert Path(name, "report.html").stat().st_size > 0
    steps = defaults.read(name, "metrics.jsonl")
    traces.command("resume", name, "budget.steps=3")
    assert defaults.read(name, "result.json")["steps"] == 3
    assert_holds(defaults.read(name, "metrics.jsonl")[:2], steps)
    defaults.check_scores(name, predicts_as_reported=True)


def test_a_head_run_that_e2b27d9_left_interrupted_resumes_to_its_end():
    stored.unpack()
    steps = defaults.read("interrupted", "metrics.jsonl")
    assert defaults.read("interrupted", "result.json")["stop_reason"] == "interrupted"
    traces.command("resume", "interrupted")
    result, export = (defaults.read("interrupted", name) for name in ("result.json", "prompt.json"))
    assert (result["stop_reason"], result["steps"]) == ("steps", 4) and export["head"]["labelled_rows"] == 30
    assert len(steps) == 2
    assert_holds(defaults.read("interrupted", "metrics.jsonl")[:2], steps)
    defaults.check_scores("interrupted", predicts_as_reported=False)


@pytest.mark.parametrize("recorded", ["interface", "e2b27d9/interface"])
def test_every_public_name_flag_preset_and_key_remains(recorded):
    found, wanted = traces.interface(), expected(recorded)
    for name, arguments in wanted["api"].items():
        now = found["api"][name]
        positional = [each for each in arguments if each[1] != "KEYWORD_ONLY"]
        assert now[: len(positional)] == positional and all(each in now for each in arguments), name
        assert all("=" in each[2] for each in now if each not in arguments), f"{name} has a new required argument"
    for name, flags in wanted["flags"].items():
        assert set(flags) <= set(found["flags"][name]), name
    for part in ("attributes", "presets", "keys"):
        assert not set(wanted[part]) - set(found[part])
