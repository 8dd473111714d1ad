import pytest

from promptopt.report.sweeps import grouped
from promptopt.runs.folder import read_jobs
from tests.runs import made_up


def scored(accuracy, split="test", **baselines):
    return made_up.result(
        metrics={split: made_up.metrics(accuracy)},
        baselines={name: {split: made_up.metrics(value)} for name, value in baselines.items()},
    )


def groups(path, jobs):
    return grouped(read_jobs(made_up.write_sweep(path, jobs)))


def test_seeds_and_splits_are_grouped(tmp_path):
    (group,) = groups(
        tmp_path,
        [
            ({"task": "sst2", "seed": "0", "data.split": "16-13"}, scored(0.7, empty=0.5, manual=0.8)),
            ({"task": "sst2", "++seed": "1", "data.split": "16-21"}, scored(0.8, empty=0.5)),
            ({"task": "sst2", "seed": "2", "data.seed": "1"}, scored(0.9, empty=0.8)),
        ],
    )
    assert (group.setting, group.split, group.figures["runs"]) == ({"task": "sst2"}, "test", 3)
    found = [group.figures[key] for key in ("accuracy_mean", "accuracy_sd", "empty_accuracy")]
    assert found == pytest.approx([0.8, 0.1, 0.6])
    assert group.figures["manual_accuracy"] is None


@pytest.mark.parametrize(
    ("folders", "counts"),
    [(["d/sst-2/16-13", "./d/sst-2/16-21/"], [2]), (["d/sst-2/16-13", "d/trec/16-13"], [1, 1])],
)
def test_only_sibling_data_folders_are_grouped(tmp_path, folders, counts):
    found = groups(tmp_path, [({"data.dir": folder}, scored(0.8)) for folder in folders])
    assert [group.figures["runs"] for group in found] == counts


def test_dev_is_never_grouped_with_test_and_a_failure_counts_once(tmp_path):
    found = groups(tmp_path, [({"seed": "0"}, scored(0.9, "dev")), ({"seed": "1"}, scored(0.7)), ({}, "No.")])
    assert [(group.split, group.scores["accuracy"], group.figures["failed"]) for group in found] == [
        ("test", [0.7], 1),
        ("dev", [0.9], 0),
    ]


@pytest.mark.parametrize("damage", [b"", b"\xff\x00{", b'{"format": 1}', b'{"format": 99}'])
def test_a_damaged_job_does_not_lose_the_others(tmp_path, damage):
    outcomes = [scored(0.8), scored(0.1), made_up.interrupted(), None, ""]
    made_up.write_sweep(tmp_path, [({"seed": str(seed)}, each) for seed, each in enumerate(outcomes)])
    (tmp_path / "1" / "result.json").write_bytes(damage)
    (group,) = grouped(read_jobs(tmp_path))
    assert (group.scores["accuracy"], group.figures["accuracy_sd"]) == ([0.8], None)
    assert (group.figures["failed"], group.figures["unfinished"]) == (2, 2)
