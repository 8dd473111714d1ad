from collections import Counter

import pytest

from promptopt.data.files import table_from
from promptopt.errors import UserError


def rows(tag="text", **sizes):
    return [(f"{tag} {n} of {label}", label) for label, size in sizes.items() for n in range(size)]


def table(pairs):
    return table_from([{"text": text, "label": label} for text, label in pairs], "rows")


def csv(pairs):
    return "text,label\n" + "".join(f"{text},{label}\n" for text, label in pairs)


def counts(examples):
    return dict(Counter(example.label for example in examples))


def texts(examples):
    return {example.fields["text"].lower() for example in examples}


def test_one_file_is_split_50_20_30_within_each_class(load, write):
    loaded = load(train=write(csv(rows(a=200, b=100))))
    splits = loaded.splits
    assert [counts(part) for part in (splits.train, splits.dev, splits.test)] == [
        {"a": 100, "b": 50},
        {"a": 40, "b": 20},
        {"a": 60, "b": 30},
    ]
    assert "Split 300 rows into 150 train, 60 dev, 90 test" in loaded.notes
    assert (loaded.columns, loaded.warnings) == ({"text": "text"}, [])


def test_splits_depend_on_the_seed_and_not_on_row_order(load):
    pairs = rows(a=20, b=13)
    first = load(tables={"train": table(pairs)}).splits
    assert load(tables={"train": table(pairs[::-1])}).splits == first
    assert load(tables={"train": table(pairs)}, seed=1).splits != first


def test_duplicates_stay_in_one_split(load):
    pairs = rows(a=20, b=20)
    loaded = load(tables={"train": table([*pairs, *((text.upper(), "a") for text, _ in pairs)])})
    train, dev, test = map(texts, (loaded.splits.train, loaded.splits.dev, loaded.splits.test))
    assert not (train & dev or train & test or dev & test)
    assert "40 duplicate rows" in loaded.warnings[0]
    assert "conflict for 20 texts" in loaded.warnings[0]


def test_rare_classes_fill_train_then_dev(load):
    loaded = load(
        tables={"train": table(rows(big=40, one=1, two=2, three=3))}, task={"labels": ["big", "one", "two", "three"]}
    )
    assert set(counts(loaded.splits.train)) == {"big", "one", "two", "three"}
    assert set(counts(loaded.splits.dev)) == {"big", "two", "three"}
    assert set(counts(loaded.splits.test)) == {"big", "three"}
    assert "'one', 'two'" in loaded.warnings[0]


def test_a_class_of_one_row_is_not_trained_on(load):
    loaded = load(tables={"train": table([*rows(a=6, b=6), ("Sum of all rows", "Total")])})
    assert loaded.splits.labels == ["a", "b"]
    assert "labels that only one row has: 'Total'" in loaded.warnings[0] and "(row 13)" in loaded.warnings[0]


def test_one_row_a_class_reuses_train_as_dev(load):
    loaded = load(tables={"train": table(rows(a=1, b=1))})
    assert loaded.splits.dev == loaded.splits.train
    assert "copy of train" in loaded.warnings[0]


def test_shots_leave_the_rest_for_test(load):
    loaded = load(tables={"train": table(rows(a=30, b=20, c=5))}, shots=4)
    assert counts(loaded.splits.train) == {"a": 4, "b": 4, "c": 4}
    assert counts(loaded.splits.dev) == {"a": 4, "b": 4, "c": 1}
    assert counts(loaded.splits.test) == {"a": 22, "b": 12}
    assert "data.shots=4 of 'c'" in loaded.warnings[0]


def test_dev_is_carved_from_train_when_only_test_is_given(load):
    splits = load(tables={"train": table(rows(a=35, b=35)), "test": table(rows("new", a=3))}).splits
    assert [len(part) for part in (splits.train, splits.dev, splits.test)] == [50, 20, 3]


def test_given_splits_are_kept_less_their_copies(load):
    pairs = rows(a=4, b=4)
    loaded = load(tables={"train": table(pairs), "dev": table(pairs), "test": table([("new", "b")])})
    assert [example.fields["text"] for example in loaded.splits.train] == [text for text, _ in pairs]
    assert "dev split is a copy of train" in loaded.warnings[0]
    loaded = load(tables={"train": table(pairs), "dev": table([pairs[0], ("new", "b")])})
    assert [example.fields["text"] for example in loaded.splits.dev] == ["new"] and loaded.splits.test == []
    drawn = load(tables={"train": table(pairs), "dev": table(pairs)}).splits
    assert len(drawn.train) == 6 and len(drawn.dev) == 2 and not any(row in drawn.train for row in drawn.dev)


@pytest.mark.parametrize(
    ("found", "labels"),
    [
        (["10", "2", "1.0", "1", "-1", "+2"], ["-1", "1", "2", "10"]),
        (["1.1", "1.10", "007", "7"], ["1.1", "1.10", "007", "7"]),
        (["c10", "C2", "b"], ["b", "C2", "c10"]),
        (["Positive ", "positive", "NA", "None"], ["NA", "None", "positive"]),
        (["C", "C++", "C#", "cafe\u0301", "café"], ["C", "C#", "C++", "café"]),
    ],
)
def test_labels_are_merged_and_ordered(load, found, labels):
    pairs = [(f"text {n}", label) for n, label in enumerate(found)]
    assert load(tables={"train": table(pairs)}, no_label=[]).splits.labels == labels
    assert load(tables={"train": table(pairs[::-1])}, no_label=[]).splits.labels == labels


def test_task_labels_fix_the_order_and_the_spelling(load):
    tables = {"train": table(rows(a=3, b=3))}
    assert load(tables=tables, task={"labels": ["B", "a"]}).splits.labels == ["B", "a"]
    with pytest.raises(UserError, match=r"row 4 has 'b'.*task\.labels"):
        load(tables=tables, task={"labels": ["a", "c"]})
    with pytest.raises(UserError, match="no example of 'c'"):
        load(tables=tables, task={"labels": ["a", "b", "c"]})
    splits = load(tables={"train": table(rows(a=3, A=3))}, task={"labels": ["a", "A"]}).splits
    assert set(counts(splits.train)) == {"a", "A"}


def test_train_needs_every_label_and_two_classes(load):
    with pytest.raises(UserError, match=r"row 2 has 'c'.*training labels"):
        load(tables={"train": table(rows(a=3, b=3)), "test": table(rows("new", a=1, c=1))})
    with pytest.raises(UserError, match="at least two classes"):
        load(tables={"train": table(rows(a=3))})


def test_sentence_pairs(load, write):
    path = write("Premise,hypothesis,label\n" + "".join(f"it rains,guess {n},{n % 2}\n" for n in range(10)))
    loaded = load(train=path, slots=["premise", "hypothesis"])
    assert loaded.columns == {"premise": "Premise", "hypothesis": "hypothesis"}
    assert (len(loaded.splits.train), loaded.warnings) == (5, [])
    with pytest.raises(UserError, match=r"no column 'question'.*task\.template"):
        load(train=path, slots=["premise", "question"])


def test_folders_roots_and_overrides(load, write, tmp_path):
    folder = write(csv(rows(a=3, b=3)), "set/16-100/train.csv").parent
    write('{"sentence": "one", "label": "a"}', "set/16-100/Validation.jsonl")
    write("text\tlabel\ntwo\tb\n", "set/16-100/test.tsv")
    splits = load(dir=folder, hub="some/set").splits
    assert (len(splits.train), texts(splits.dev), texts(splits.test)) == (6, {"one"}, {"two"})
    assert load(root=tmp_path, task={"folder": "set"}).splits == splits
    assert load(dir=folder, test_only=True).splits.test == splits.test
    assert texts(load(dir=folder, test=write(csv([("three", "a")]))).splits.test) == {"three"}
    with pytest.raises(UserError, match=r"'16-100'.*data\.split"):
        load(root=tmp_path, split="16-13", task={"folder": "set"})
    write("[]", "set/16-100/train.json")
    with pytest.raises(UserError, match=r"several train files.*data\.train"):
        load(dir=folder)


@pytest.mark.parametrize("content", ["id,text\n1,new\n", "text,label\nnew,-1\n", "text,label\nnew,\n"])
def test_a_test_file_without_labels_is_passed_over(load, write, content):
    write(content, "test.csv")
    loaded = load(dir=write(csv(rows(a=10, b=10)), "train.csv").parent)
    assert len(loaded.splits.test) == 6
    assert "has no labels" in loaded.notes[1]


def test_eval_takes_a_test_file_whole(load, write):
    path = write(csv(rows(a=7)))
    splits = load(test=path, shots=2, task={"labels": ["b", "a"]}, test_only=True).splits
    assert (splits.train, splits.dev, len(splits.test), splits.labels) == ([], [], 7, ["b", "a"])


def test_missing_sources_name_the_key(load, write, tmp_path):
    path = write(csv(rows(a=3, b=3)))
    for settings, message in [
        ({}, r"Set data\.train"),
        ({"test": path, "task": {"name": "sample"}}, r"Set data\.train"),
        ({"test_only": True}, r"Set data\.test"),
        ({"train": tmp_path / "dta.csv"}, r"no such file.*'data\.csv'"),
        ({"root": tmp_path / "absent", "task": {"folder": "set"}}, r"no such file.*data\.root"),
        ({"train": tmp_path}, r"Set data\.dir"),
        ({"dir": path}, r"Set data\.train"),
        ({"dir": tmp_path}, "a folder with a train file"),
        ({"root": tmp_path}, "for the presets"),
    ]:
        with pytest.raises(UserError, match=message):
            load(**settings)


def test_the_bundled_sample(load):
    loaded = load(task={"name": "sample"}, shots=16)
    assert set(counts(loaded.splits.train).values()) == {16}
    assert loaded.warnings == []
