import json
from collections import Counter

import datasets
import pytest
from huggingface_hub import constants

from promptopt.data import sources
from promptopt.data.files import table_from
from promptopt.errors import UserError

PRESET = {
    "name": "subj",
    "labels": ["0", "1"],
    "hub": {"id": "example/subj", "text": "sentence", "label": "label", "values": ["1", "0"]},
}


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def dataset(tag, size, hidden=False):
    features = datasets.Features(sentence=datasets.Value("string"), label=datasets.ClassLabel(names=["neg", "pos"]))
    columns = {
        "sentence": [f"{tag} {n} raw {n % 2}" for n in range(size)],
        "label": [-1 if hidden else n % 2 for n in range(size)],
    }
    return datasets.Dataset.from_dict(columns, features)


def hub_folder(folder, hidden=False):
    (folder / "data").mkdir(parents=True)
    for split, size in [("train", 100), ("validation", 10), ("test", 20)]:
        rows = dataset(split, size, hidden and split == "test")
        rows.to_parquet(folder / "data" / f"{split}-00000-of-00001.parquet")
    return folder


def origins(examples):
    return Counter(example.fields["text"].split()[0] for example in examples)


def meanings(examples):
    return {(example.fields["text"][-1], example.label) for example in examples}


def test_a_users_set_keeps_its_splits_and_class_names(load, tmp_path):
    splits = load(hub=hub_folder(tmp_path / "set")).splits
    assert [len(part) for part in (splits.train, splits.dev, splits.test)] == [100, 10, 20]
    assert meanings(splits.test) == {("0", "neg"), ("1", "pos")}


def test_a_preset_maps_raw_values_and_draws_16_shots_from_train(load, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_POOL_ROWS", 90)
    folder = hub_folder(tmp_path / "set")
    splits = load(task=PRESET | {"hub": PRESET["hub"] | {"id": str(folder)}}).splits
    assert origins(splits.train) == origins(splits.dev) == {"train": 32}
    assert origins(splits.test) == {"test": 20}
    assert meanings(splits.train) == meanings(splits.test) == {("1", "0"), ("0", "1")}
    assert load(task=PRESET, hub=folder, shots=16).splits == splits


def test_hidden_test_labels_fall_back_to_validation(load, tmp_path):
    folder = hub_folder(tmp_path / "set", hidden=True)
    for task in (PRESET, None):
        loaded = load(task=task, hub=folder)
        assert origins(loaded.splits.test) == {"validation": 10}
        assert set(origins(loaded.splits.dev)) == {"train"}
        assert any("has no labels" in note for note in loaded.notes)


def test_configs(load, write):
    configs = "".join(f"- config_name: {name}\n  data_files: {name}/train.*\n" for name in ("one", "two"))
    folder = write(f"---\nconfigs:\n{configs}---\n", "set/README.md").parent
    for name in ("one", "two"):
        lines = [json.dumps({"text": f"{name} {n}", "label": n % 2}) for n in range(20)]
        write("\n".join(lines), f"set/{name}/train.jsonl")
    assert origins(load(hub=f"{folder}:two").splits.train) == {"two": 10}
    with pytest.raises(UserError, match="ID:CONFIG"):
        load(hub=folder)


def test_csv_files_in_the_hubs_layout_are_read_with_care(load, write):
    write("text,label\nNA,a\n007,b\n", "set/test.csv")
    folder = write("text,label\none,a\ntwo,b\n", "set/train.csv").parent
    assert [example.fields["text"] for example in load(hub=folder).splits.test] == ["NA", "007"]


def test_pickles_are_not_loaded(load, write):
    with pytest.raises(UserError, match=r"data\.dir"):
        load(hub=write(b"not even a pickle", "set/train.pkl").parent)


def test_saved_folders_parquet_files_and_datasets_give_class_names(load, tmp_path):
    rows = dataset("train", 20)
    datasets.DatasetDict(train=rows).save_to_disk(tmp_path / "saved")
    rows.to_parquet(tmp_path / "rows.parquet")
    splits = load(dir=tmp_path / "saved").splits
    assert splits.labels == ["neg", "pos"]
    assert load(train=tmp_path / "saved" / "train").splits == splits
    assert load(train=tmp_path / "rows.parquet").splits == splits
    assert load(tables={"train": table_from(rows.shuffle(0).with_format("numpy"), "train")}).splits == splits
    numbered = load(dir=tmp_path / "saved", task={"labels": ["0", "1"]}).splits
    assert meanings(numbered.train) == {("0", "0"), ("1", "1")}


def test_offline_mode_names_data_dir(load):
    with pytest.raises(UserError, match=r"example/subj.*data\.dir"):
        load(task=PRESET)
