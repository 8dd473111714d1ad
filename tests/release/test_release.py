"""The product still does what release 185ff66 did. record.py wrote the files in expected/."""

import json
import shutil
from pathlib import Path

import pytest

import promptopt
from tests.release import traces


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
    assert_holds(traces.run_trace(name), wanted)


def test_the_stored_samples_give_the_same_answers():
    assert_holds(traces.sample_answers(), expected("samples"))


@pytest.mark.parametrize("run", ["0", "1"])
def test_a_stored_run_gives_the_probabilities_that_it_stored(run):
    shutil.copytree(traces.HERE.parent / "formats" / "v1" / "sweep" / run, "run")
    rows = [json.loads(line) for line in Path("run/predictions.jsonl").read_text().splitlines()]
    found = promptopt.load("run").predict_proba([row["fields"] for row in rows])
    assert rows and found == [pytest.approx(row["probabilities"], abs=1e-4) for row in rows]


def test_every_public_name_flag_preset_and_key_remains():
    found, wanted = traces.interface(), expected("interface")
    for name, arguments in wanted["api"].items():
        now = found["api"][name]
        positional = [each for each in arguments if each[1] != "KEYWORD_ONLY"]
        assert now[: len(positional)] == positional and all(each in now for each in arguments), name
        assert all("=" in each[2] for each in now if each not in arguments), f"{name} has a new required argument"
    for name, flags in wanted["flags"].items():
        assert set(flags) <= set(found["flags"][name]), name
    for part in ("attributes", "presets", "keys"):
        assert not set(wanted[part]) - set(found[part])
