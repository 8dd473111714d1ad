"""Rows with several labels, or none."""

import pytest

from promptopt.config.compose import compose
from promptopt.errors import UserError


def table(labels, tag="Text"):
    return "text\tlabel\n" + "".join(f"{tag} number {n}\t{label}\n" for n, label in enumerate(labels))


def texts(examples):
    return [example.fields["text"] for example in examples]


@pytest.mark.parametrize(
    "cell",
    [
        *(f"red{mark}blue" for mark in ("#", "|", "; ", ",", ", ", "/", " + ", " ", " and ")),
        "red#rare",
        "['red', 'blue']",
        "['red' 'blue']",
        '["red","blue"]',
        "('red', 'blue')",
        "{'red', 'blue'}",
        "[red, blue]",
        "{red,blue}",
        "{'red': 1, 'blue': 1.0, 'green': 0}",
        "{'choices': ['red', 'blue']}",
    ],
)
def test_several_labels_stop_at_the_first_such_row(read, cell):
    content = table(["red", "blue", cell, "red", cell])
    with pytest.raises(UserError, match=r"row 4 .*several labels.*task=multilabel"):
        read(content)
    assert read(content, task={"labels": ["red", "blue", cell]})[0][2][1] == cell


@pytest.mark.parametrize(
    "content",
    [
        "__label__a One text\n__label__b __label__a Two texts\n__label__b Three\n",
        "text,a,b\nOne text,1,1\nTwo texts,0,1\nThree texts,1,0\n",
    ],
)
def test_several_labels_in_other_layouts(read, content):
    with pytest.raises(UserError, match=r"(row|line) 2 .*several labels"):
        read(content, "rows.txt")


def test_labels_that_may_be_joined_get_a_warning(read):
    assert "row 2 has 'a;b'" in read(table(["a;b", "c;d"]))[1][0]


@pytest.mark.parametrize(
    "labels",
    [
        ["Sci/Tech", "Society & Culture", "World"],
        ["C", "C#", "C++"],
        ["positive", "very positive", "[neutral]"],
        ["-1", "0", "1"],
        ["-1", "1"],
        ["-2", "-1", "0", "1", "2"],
    ],
)
def test_ordinary_classes_are_left_alone(read, labels):
    rows, warnings = read(table(labels))
    assert ([label for _, label in rows], warnings) == (labels, [])


@pytest.mark.parametrize(
    "marker", ["", "?", "???", "-1", "Unlabeled", "TODO", "to do", "tbd.", "['todo']", "[]", "{'red': 0, 'blue': 0}"]
)
def test_rows_without_a_label_are_set_aside(load, write, marker):
    loaded = load(train=write(table([marker, *["red", "blue"] * 4])))
    assert loaded.splits.labels == ["blue", "red"]
    assert [(example.fields, example.label) for example in loaded.splits.unlabelled] == [
        ({"text": "Text number 0"}, "")
    ]
    assert "1 row with no label in 'label' (row 2)" in loaded.warnings[0]


@pytest.mark.parametrize("marker", ["-1", "-100", "N/A", "NA", "skip", "-", "nan"])
def test_a_doubtful_marker_stops_the_run_until_a_setting_decides(read, marker):
    content = table(["0", "1", "2", marker])
    with pytest.raises(UserError, match=rf"row 5 .*data\.no_label=\[{marker}\].*task\.labels"):
        read(content)
    for value in (marker, f"[{marker},other]", f"{marker},other"):
        assert len(read(content, no_label=compose({"data.no_label": value}).data.no_label)[0]) == 3
    assert len(read(content, task={"labels": ["0", "1", "2"]})[0]) == 3
    assert len(read(content, task={"labels": ["0", "1", "2", marker]})[0]) == 4


@pytest.mark.parametrize("label", ["none", "unknown", "other"])
def test_a_catch_all_class_is_kept(read, label):
    assert [found for _, found in read(table(["red", label]))[0]] == ["red", label]


def test_todo_beside_done_may_be_a_class(read):
    with pytest.raises(UserError, match=r"'todo'.*task\.labels"):
        read(table(["todo", "doing", "done"]))


def test_a_placeholder_in_the_test_file_is_no_wrong_answer(load, write):
    train = write(table(["red", "blue"] * 3), "train.tsv")
    test = write("text,label\nA rose,red\nSome moss,skip\nThe night,todo\nA cloud,n/a\n", "test.csv")
    assert texts(load(train=train, test=test).splits.test) == ["A rose"]


def test_a_label_with_a_prefix_is_not_another_class(read):
    with pytest.raises(UserError, match=r"row 4 .*prefix 'Answer'"):
        read(table(["red", "blue", "Answer: red"]))


def test_an_empty_list_of_markers_makes_every_label_a_class(read):
    rows, warnings = read(table(["red", "?"]), no_label=compose({"data.no_label": "[]"}).data.no_label)
    assert (len(rows), warnings) == (2, [])


def test_unlabelled_rows_come_from_training_sources_and_are_never_held_out_texts(load, write):
    train = write(table(["red", "blue"] * 3) + "Only here\t\nDEV number 0\t\n", "train.tsv")
    dev, test = write(table(["red", "blue"], "Dev"), "dev.tsv"), write(table(["red", ""], "Test"), "test.tsv")
    pool = write("From the pool, too\ntest  number 0\nTest number 1\n", "pool.txt")
    splits = load(train=train, dev=dev, test=test, unlabelled=pool).splits
    assert sorted(texts(splits.unlabelled)) == ["From the pool, too", "Only here"]


def test_unlabelled_rows_leave_the_drawn_splits_as_they_were(load, write):
    train = write(table(["red", "blue"] * 10))
    pool = write(table(["red", "blue"] * 10) + "Something new\t\n", "pool.tsv")
    plain, splits = load(train=train).splits, load(train=train, unlabelled=pool).splits
    assert (splits.train, splits.dev, splits.test) == (plain.train, plain.dev, plain.test)
    assert texts(splits.unlabelled) == ["Something new"]
    with pytest.raises(UserError, match=r"absent\.txt"):
        load(train=train, unlabelled="absent.txt")
