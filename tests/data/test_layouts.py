"""The layouts of labelling tools and public data sets."""

import json
import re

import pytest

from promptopt.config.compose import compose
from promptopt.data.files import table_from
from promptopt.data.sources import open_inputs
from promptopt.errors import UserError
from promptopt.settings import DataSettings
from promptopt.workflows.splits import read_splits

NAMES = ["fruit", "tool", "bird"]
ROWS = [(f"Item {n}, as it was sold", NAMES[n % 3]) for n in range(12)]
TEXTS = [text for text, _ in ROWS]


def jsonl(make, rows=ROWS):
    return "".join(json.dumps(make(*row)) + "\n" for row in rows)


def lines(form, rows=ROWS):
    return "".join(form.format(*row) + "\n" for row in rows)


def annotation(label, question="kind", **more):
    return {"result": [{"from_name": question, "type": "choices", "value": {"choices": [label]}}], **more}


def task(text, *annotations):
    return {"id": 7, "data": {"text": text}, "annotations": list(annotations), "meta": {}}


def chat(text, label):
    turns = [("system", "Sort these."), ("user", text), ("assistant", label)]
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


def pairs(examples):
    return [(example.fields["text"], example.label) for example in examples]


LAYOUTS = {
    "label studio": json.dumps([task(text, annotation(label)) for text, label in ROWS], indent=1),
    "label studio, annotators agree": jsonl(lambda text, label: task(text, annotation(label), annotation(label))),
    "label studio, ground truth": jsonl(
        lambda text, label: task(text, annotation("fish"), annotation(label, ground_truth=True))
    ),
    "label studio, another key": jsonl(lambda text, label: task(text, annotation(label)) | {"data": {"body": text}}),
    "label studio, minimal": json.dumps(
        [{"text": text, "kind": label, "annotator": n % 2, "annotation_id": n} for n, (text, label) in enumerate(ROWS)]
    ),
    "doccano": jsonl(lambda text, label: {"id": 1, "text": text, "label": [label], "Comments": []}),
    "doccano, older": jsonl(lambda text, label: {"id": 1, "data": text, "label": [label]}),
    "prodigy": jsonl(lambda text, label: {"text": text, "accept": [label], "answer": "accept"}),
    "spacy": jsonl(lambda text, label: {"text": text, "cats": {name: float(name == label) for name in NAMES}}),
    "spacy, pairs": json.dumps([[text, {"cats": {name: name == label for name in NAMES}}] for text, label in ROWS]),
    "chat": jsonl(chat),
    "chat, in parts": jsonl(lambda text, label: chat([{"type": "text", "text": text}], label)),
    "sharegpt": jsonl(
        lambda text, label: {"conversations": [{"from": "human", "value": text}, {"from": "gpt", "value": label}]}
    ),
    "a list under another name": jsonl(lambda text, label: {"text": text, "tags": [label]}),
    "printed lists": "text,labels\n" + lines("\"{}\",['{}']"),
    "printed objects": "text\tlabel\n" + lines("{}\t{{'choices': ['{}']}}"),
    "0/1 columns": "id,text,fruit,tool,bird\n"
    + "".join(f'{n},"{text}",{n % 3 == 0:d},{n % 3 == 1:d},{n % 3 == 2:d}\n' for n, text in enumerate(TEXTS)),
    "0/1 columns, as NumPy writes them": "text;fruit;tool;bird\n"
    + "".join(text + "".join(f";{name == label:e}" for name in NAMES) + "\n" for text, label in ROWS),
    "chat, other spellings": jsonl(chat).replace('"user"', '"User "'),
    "ticked columns": "text;fruit;tool;bird\n"
    + "".join(f"{text};{';' * (n % 3)}x{';' * (2 - n % 3)}\n" for n, text in enumerate(TEXTS)),
    "fasttext": lines("__label__{1} {0}"),
    "fasttext, label last": lines("{0} __label__{1}"),
    "label_text": jsonl(lambda text, label: {"text": text, "label": NAMES.index(label), "label_text": label}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_needs_no_settings(read, write, layout):
    assert read(LAYOUTS[layout], "rows.txt") == (ROWS, [])
    inputs = open_inputs(str(write(LAYOUTS[layout], "rows.txt")), ["text"], {"text": "text"}, DataSettings())
    assert [row.fields["text"] for row in inputs.rows] == TEXTS


def test_predict_passes_nested_records_on_as_they_were(write):
    inputs = open_inputs(str(write(LAYOUTS["chat"], "rows.jsonl")), ["text"], {}, DataSettings())
    assert (inputs.columns, next(inputs.rows).cells) == (["messages"], chat(*ROWS[0]))


def test_nested_records_in_memory(load):
    splits = load(tables={"train": table_from([chat(*row) for row in ROWS], "train")}).splits
    assert sorted(pairs([*splits.train, *splits.dev, *splits.test])) == sorted(ROWS)


def test_a_chat_gives_inputs_and_references(write):
    settings = compose({"task": "generate", "data.test": str(write(LAYOUTS["chat"], "chat.jsonl"))})
    test = read_splits(settings, test_is_enough=True).splits.test
    assert [(example.fields["text"], example.reference) for example in test] == ROWS


@pytest.mark.parametrize("label", ["votes.0.name", "votes[0].name", "votes.name", "votes[-1].name"])
def test_paths(read, write, label):
    content = jsonl(lambda text, label: {"post": {"body": text}, "votes": [{"name": label, "by": "Sam"}]})
    assert read(content, "rows.jsonl", text="post.body", label=label)[0] == ROWS
    inputs = open_inputs(str(write(content, "new.jsonl")), ["text"], {"text": "post.body"}, DataSettings())
    assert [row.fields["text"] for row in inputs.rows] == TEXTS
    with pytest.raises(UserError, match=r"line 1 .*path"):
        read(content, "rows.jsonl", text="post.body", label="votes")
    with pytest.raises(UserError, match=r"no column 'post\.title'"):
        read(content, "rows.jsonl", text="post.title", label=label)


@pytest.mark.parametrize(
    ("layout", "row"),
    [
        ("prodigy", {"text": "Not this one", "accept": ["tool"], "answer": "ignore"}),
        ("prodigy", {"text": "Not this one", "accept": ["tool"], "answer": "reject"}),
        ("label studio, ground truth", task("Not this one", annotation("tool", was_cancelled=True))),
    ],
)
def test_rejected_and_skipped_rows_are_never_examples(load, write, layout, row):
    loaded = load(train=write(LAYOUTS[layout] + json.dumps(row), "rows.jsonl"))
    splits = loaded.splits
    assert sorted(pairs([*splits.train, *splits.dev, *splits.test, *splits.unlabelled])) == sorted(ROWS)
    assert "left out 1 row that the annotator rejected or skipped (line 13)" in loaded.notes[1]


def test_accept_and_reject_can_be_the_classes(read):
    rows = [(text, ["accept", "reject"][n % 2]) for n, text in enumerate(TEXTS)]
    assert read(jsonl(lambda text, label: {"text": text, "answer": label}, rows), "rows.jsonl")[0] == rows
    binary = jsonl(lambda text, label: {"text": text, "label": "SPAM", "answer": label}, rows)
    assert read(binary, "rows.jsonl", label="answer")[0] == rows


def test_class_numbers_stay_where_the_settings_use_them(read):
    numbered = [(text, str(NAMES.index(label))) for text, label in ROWS]
    for settings in ({"label": "label"}, {"task": {"labels": ["0", "1", "2"]}}, {"task": {"words": ["a", "b", "c"]}}):
        assert read(LAYOUTS["label_text"], "rows.jsonl", **settings)[0] == numbered


PARTS = {"train": ROWS[:6], "val": ROWS[6:9], "test": ROWS[9:]}


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(PARTS | {"oos_test": [["Nothing of the kind", "oos"]]}),
        json.dumps({key: [["text", "label"], *rows] for key, rows in PARTS.items()}),
        json.dumps({key: [{"text": text, "label": label} for text, label in rows] for key, rows in PARTS.items()}),
        "text\tlabel\tSplit\n" + "".join(lines("{}\t{}\t" + key, rows) for key, rows in PARTS.items()),
    ],
)
def test_one_file_can_name_its_splits(load, write, content):
    path = write(content, "all.txt")
    splits = load(train=path).splits
    assert [pairs(part) for part in (splits.train, splits.dev, splits.test)] == list(PARTS.values())
    assert pairs(load(test=path, test_only=True).splits.test) == PARTS["test"]
    other = write("text,label\nSomething new,tool\n")
    assert pairs(load(train=path, test=other).splits.test) == [("Something new", "tool")]


def test_a_short_first_row_of_a_split_is_no_header(load, write):
    test = [("Pear", "fruit"), *ROWS[10:]]
    assert pairs(load(train=write(json.dumps(PARTS | {"test": test}), "all.json")).splits.test) == test


def test_rows_of_no_split_are_named(load, write):
    content = "".join(lines("{}\t{}\t" + key, rows) for key, rows in PARTS.items()) + "Spare\ttool\textra\n"
    assert "(row 14)" in load(train=write("text\tlabel\tsplit\n" + content)).warnings[0]


def test_a_folder_for_each_class(load, write, tmp_path):
    for split, rows in PARTS.items():
        for n, (text, label) in enumerate(rows):
            write(text + "\n", f"set/{split}/{label}/{n}.txt")
    write(b"\0\1", "set/train/tool/.DS_Store")
    splits = load(dir=tmp_path / "set").splits
    assert [set(pairs(part)) for part in (splits.train, splits.dev, splits.test)] == list(map(set, PARTS.values()))
    alone = load(train=tmp_path / "set" / "train").splits
    assert set(pairs([*alone.train, *alone.dev, *alone.test])) == set(PARTS["train"])
    assert load(dir=tmp_path / "set" / "train").splits == alone
    with pytest.raises(UserError, match=r"Set data\.dir"):
        load(train=tmp_path / "set")


def test_texts_and_labels_in_files_side_by_side(load, write, tmp_path):
    write("".join(f"{n}\t{name}\n" for n, name in enumerate(NAMES)), "mapping.txt")
    for split, rows in PARTS.items():
        write(lines("{}", rows), f"{split}_text.txt")
        write("".join(f"{NAMES.index(label)}\n" for _, label in rows), f"{split}_labels.txt")
    splits = load(dir=tmp_path).splits
    assert [pairs(part) for part in (splits.train, splits.dev, splits.test)] == list(PARTS.values())
    write("0\n", "test_labels.txt")
    with pytest.raises(UserError, match="one for each of the 3 lines"):
        load(dir=tmp_path)


@pytest.mark.parametrize("form", ["{0}@{1}", "{1}:::{0}", "{0}~{1}", "{1}:x {0}", "{1} - {0}"])
def test_the_advice_on_an_unusual_separator_works(read, form):
    rows = [*ROWS, ("Write to me@home - soon", "tool")]
    with pytest.raises(UserError, match=r"Set data\.separator=") as refusal:
        read(lines(form, rows), "rows.txt")
    value = re.search(r"data\.separator=(.*)\.$", str(refusal.value))[1]
    found, _ = read(lines(form, rows), "rows.txt", separator=compose({"data.separator": value}).data.separator)
    assert [(text, label.removesuffix(":x")) for text, label in found] == rows


@pytest.mark.parametrize(("setting", "separator"), [("tab", "\t"), ("\\t", "\t"), ("^", "^"), ("::", "::")])
def test_data_separator_in_a_wider_table(read, setting, separator):
    content = separator.join(["id", "text", "label\n"]) + lines(separator.join(["1", "{}", "{}"]))
    assert read(content, separator=setting)[0] == ROWS


def test_cells_in_unnamed_columns_get_a_warning(read):
    rows, (warning,) = read("v1,v2,,,\n" + lines('{1},"{0}",,,') + "tool,A saw, sadly, blunt,\n")
    assert rows == [*ROWS, ("A saw", "tool")]
    assert "unnamed columns (row 14)" in warning


def test_an_unused_column_of_prose_gets_a_note(load, write):
    path = write("id,title,shop,text,label\n" + lines('1,"About {0}",Main Street,"{0}",{1}'))
    assert "The text in 'title' is not used" in load(train=path).notes[-1]
    assert not any("not used" in note for note in load(train=path, slots=["title", "text"]).notes)
