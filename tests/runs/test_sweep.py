import csv
import io

import pytest

from promptopt.report import write_report
from promptopt.report.sweeps import sweep_table
from promptopt.runs.folder import is_sweep, read_jobs
from promptopt.runs.records import Job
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
    assert Job(folder="0", overrides={"task": "sst2", "seed": "1"}).name == "0 task=sst2 seed=1"
    assert Job(folder="3", overrides={}).name == "3"


def test_the_table(sweep):
    assert sweep_table(read_jobs(sweep)).splitlines() == [
        "setting    split  accuracy    macro-F1    empty  manual  runs  failed  unfinished",
        "task=sst2  test   82.0 ± 2.8  80.0 ± 2.8   52.2    82.2     2       0           0",
        "task=trec  -      -           -               -       -     0       1           1",
        "",
        "Scores are the mean ± the standard deviation. The columns empty and manual are for those prompts.",
        "Job 2 task=trec seed=0 failed: No such folder: trec",
    ]


def test_the_csv(sweep):
    assert write_report(sweep).with_suffix(".csv").read_text().splitlines() == [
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
    header, row = csv.reader(io.StringIO(write_report(tmp_path).with_suffix(".csv").read_text()))
    assert (header[0], row[0]) == ("'+task.manual", cell)
