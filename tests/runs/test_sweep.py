import csv
import io

import pytest

from promptopt.report.sweeps import read_groups, sweep_csv, sweep_table
from promptopt.runs.records import Job
from promptopt.runs.sweep import is_sweep, job_name
from tests.runs import made_up


@pytest.fixture
def sweep(tmp_path):
    return made_up.write_sweep(
        tmp_path / "sweep",
        [
            ({"task": "sst2", "seed": "0"}, made_up.result(metrics=made_up.scores(0.8, 0.9))),
            ({"task": "sst2", "seed": "1"}, made_up.result(metrics=made_up.scores(0.84, 0.9))),
            ({"task": "trec", "seed": "0"}, "No such folder:\n  trec"),
            ({"task": "trec", "seed": "1"}, None),
        ],
    )


def test_a_sweep_is_told_from_other_paths(sweep):
    paths = [sweep, sweep / "0", sweep / "nothing", sweep / "sweep.json"]
    assert [is_sweep(path) for path in paths] == [True, False, False, False]


def test_job_names():
    assert job_name(Job(folder="0", overrides={"task": "sst2", "seed": "1"})) == "0 task=sst2 seed=1"
    assert job_name(Job(folder="3", overrides={})) == "3"


def test_the_table(sweep):
    assert sweep_table(sweep).splitlines() == [
        "setting    split  accuracy    macro-F1    empty  manual  runs  failed  unfinished",
        "task=sst2  test   82.0 ± 2.8  80.0 ± 2.8   52.2    82.2     2       0           0",
        "task=trec  -      -           -               -       -     0       1           1",
        "",
        "Per cent, mean ± sample deviation. empty and manual are those prompts' mean accuracies.",
        "",
        "Job 2 task=trec seed=0 failed: No such folder: trec",
    ]


def test_the_csv(sweep):
    assert sweep_csv(read_groups(sweep)).splitlines() == [
        "task,split,runs,failed,unfinished,accuracy_mean,accuracy_sd,macro_f1_mean,macro_f1_sd,"
        "empty_accuracy,manual_accuracy",
        "sst2,test,2,0,0,0.82,0.028284,0.8,0.028284,0.522,0.822",
        "trec,,0,1,1,,,,,,",
    ]


@pytest.mark.parametrize(
    ("value", "cell"),
    [
        ("=1+1", "'=1+1"),
        (" @SUM(A1)", "' @SUM(A1)"),
        ("-2+3", "'-2+3"),
        ("\r=1", r"\r=1"),
        ('a,"b"', 'a,"b"'),
        ("-0.5", "-0.5"),
    ],
)
def test_text_stays_text_in_a_spreadsheet(tmp_path, value, cell):
    made_up.write_sweep(tmp_path, [({"+task.manual": value}, made_up.result())])
    header, row = csv.reader(io.StringIO(sweep_csv(read_groups(tmp_path))))
    assert (header[0], row[0]) == ("'+task.manual", cell)
