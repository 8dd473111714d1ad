from pathlib import Path

import pytest

from promptopt.config.compose import compose
from promptopt.errors import UserError
from promptopt.workflows.splits import read_splits

JUDGED = {"task": "style", "task.target": "formal", "task.judge": "any"}


def rows(content, name="rows.csv", **overrides):
    Path(name).write_text(content, encoding="utf-8")
    loaded = read_splits(compose({"task": "generate", "data.test": name} | overrides), test_is_enough=True)
    return [(*each.fields.values(), each.reference) for each in loaded.splits.test], loaded.warnings


@pytest.mark.parametrize(
    "content",
    [
        "question,answer\nWho wrote it?,NA\nHow many?,007\n",
        "\ufeffid;Answer;Question\r\n1;NA;Who wrote it?\r\n2;007;How many?\r\n",
        "input\ttarget\nWho wrote it?\tNA\nHow many?\t007\n",
        '{"text": "Who wrote it?", "reference": "NA", "label": 1}\n{"text": "How many?", "reference": "007"}',
    ],
)
def test_inputs_and_references_are_found(content):
    assert rows(content)[0] == [("Who wrote it?", "NA"), ("How many?", "007")]


def test_the_files_of_data_train_may_name_their_columns_differently():
    Path("a.csv").write_text("question,answer\nWho wrote it?,Ann\nHow many?,7\n")
    Path("b.jsonl").write_text('{"output": "Rome", "input": "Where is it?"}')
    splits = read_splits(compose({"task": "generate", "data.train": "[a.csv,b.jsonl]"})).splits
    found = {row.fields["text"]: row.reference for row in [*splits.train, *splits.dev, *splits.test]}
    assert found == {"Who wrote it?": "Ann", "How many?": "7", "Where is it?": "Rome"}


def test_several_slots():
    content, template = "context,question,answer\nA cat sat.,Who sat?,cat\n", "{context} {question} {prompt}"
    assert rows(content, **{"task.template": template})[0] == [("A cat sat.", "Who sat?", "cat")]


def test_a_row_without_a_reference_is_left_out_with_a_warning():
    found, (warning,) = rows("question,answer\nWho wrote it?,\nHow many?,7\n")
    assert len(found) == 1 and "1 row with no reference in 'answer' (row 2)" in warning


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("question,first,second\nWho wrote it?,Ann,Bo\n", "Set data.reference"),
        ("question\nWho wrote it?\n", "Set data.reference"),
        ('{"question": "Who wrote it?", "answers": ["Ann", "Bo"]}', "holds a list"),
        ("question,answer\nWho wrote it?,\"['Ann', 'Bo']\"\n", r"holds a list.*answer\.0"),
        ("question,answers\nWhen?,\"{'text': array(['1901'])}\"\n", r"holds a list.*answers\.text\.0"),
    ],
)
def test_unclear_references_are_refused(content, message):
    with pytest.raises(UserError, match=message):
        rows(content)


@pytest.mark.parametrize(("column", "reference"), [("answer.0", "Ann"), ("answer", "['Ann' 'Bo']")])
def test_the_advice_on_a_list_of_references_works(column, reference):
    assert rows("question,answer\nWho?,['Ann' 'Bo']\n", **{"data.reference": column})[0] == [("Who?", reference)]


def test_with_a_judge_the_inputs_may_be_plain_lines():
    assert rows("hi, you\nok, bye\n", "lines.txt", **JUDGED)[0] == [("hi, you", ""), ("ok, bye", "")]


@pytest.mark.parametrize(
    ("more", "expected"), [({}, ["yo there", "hi there"]), ({"task.source": "Slang"}, ["yo there"])]
)
def test_rows_in_the_target_style_are_not_rewritten(more, expected):
    content = "text,style\nyo there,slang\nGood day.,Formal \nhi there,plain\n"
    assert [text for text, _ in rows(content, **JUDGED, **more)[0]] == expected


def test_a_folder_of_styles():
    for name in ("formal.train", "casual.train", "formal.dev", "casual.dev", "casual.test"):
        Path(f"{name}.txt").write_text(f"{name}, one\n\n{name}, two\n", encoding="utf-16")
    Path("casual.test.reference.txt").write_text("first\n\nsecond\n\n")
    settings = compose({"task": "style", "task.target": "formal", "data.dir": "."})
    splits = read_splits(settings).splits
    assert [(e.fields["text"], e.reference) for e in splits.test] == [
        ("casual.test, one", "first"),
        ("casual.test, two", "second"),
    ]
    assert len(splits.train) == 2 and {e.label for e in splits.styles["train"]} == {"casual", "formal"}
    Path("casual.test.reference.txt").write_text("first\n")
    with pytest.raises(UserError, match="one for each of the 3 lines"):
        read_splits(settings)


def test_without_a_judge_both_styles_are_needed():
    Path("rows.csv").write_text("text,label\n" + "".join(f"text number {i},casual\n" for i in range(9)))
    with pytest.raises(UserError, match=r"or set task\.judge"):
        read_splits(
            compose({"task": "style", "task.target": "formal", "task.source": "casual", "data.train": "rows.csv"})
        )


def test_a_custom_reward_gets_every_column_or_no_data():
    Path("rows.csv").write_text("question,bonus\nWho wrote it?,2\n")
    custom = {"task": "custom", "task.reward": "rewards.py:score"}
    (example,) = read_splits(compose(custom | {"data.test": "rows.csv"}), test_is_enough=True).splits.test
    assert example.fields.items() >= {"question": "Who wrote it?", "bonus": "2"}.items()
    Path("more.csv").write_text("question,points\nHow many?,3\n")
    with pytest.raises(UserError, match=r"more\.csv lacks 'bonus'"):
        read_splits(compose(custom | {"data.train": "[rows.csv,more.csv]"}))
    assert [each.fields for each in read_splits(compose(custom)).splits.train] == [{}]
