"""Files that could be read wrongly without a word. Each gives the right rows, or a message that names the cause."""

import json
import re
from itertools import cycle
from pathlib import Path

import pytest

from promptopt.config.compose import compose
from promptopt.errors import UserError
from promptopt.workflows.splits import read_splits
from tests.tiny import ROWS, write_csv

TEXTS = [text for text, _ in ROWS[:30]]
TAGS = [["billing"], ["login"], ["billing", "login"]] * 10


def rows_of(file, **settings):
    splits = read_splits(compose({"data.train": str(file)} | settings)).splits
    return {row.fields["text"]: list(row.labels) for row in [*splits.train, *splits.dev, *splits.test]}


def lines(records):
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, records)))
    return "rows.jsonl"


def test_lists_of_flags_are_no_labels_named_0_and_1():
    file = lines(
        {"text": x, "labels": [int(y in own) for y in ("billing", "login")]} for x, own in zip(TEXTS, TAGS, strict=True)
    )
    assert rows_of(file, **{"task": "multilabel", "task.labels": "[billing,login]"}) == dict(
        zip(TEXTS, TAGS, strict=True)
    )


def test_a_repeated_column_and_a_row_for_each_label_lose_none():
    wanted = dict(zip(TEXTS, TAGS, strict=True))
    wide = write_csv(Path("a.csv"), [(x, *own, "")[:3] for x, own in wanted.items()], ["text", "Labels", "Labels"])
    long = write_csv(Path("b.csv"), [(x, label) for x, own in wanted.items() for label in own])
    assert rows_of(wide, **{"data.label": "Labels"}) == rows_of(long, task="multilabel") == wanted


def test_a_comma_inside_a_name_does_not_cut_it():
    wanted = {text: [["Yes, definitely", "No, never"][index % 2]] for index, text in enumerate(TEXTS)}
    assert rows_of(write_csv(Path("a.csv"), [(text, *own) for text, own in wanted.items()])) == wanted


def test_argilla_gives_the_responses_and_not_the_suggestions():
    records = [
        {
            "text": x,
            "status": "completed",
            "label.responses": [y],
            "label.responses.status": ["submitted"],
            "label.suggestion": "spam",
        }
        for x, y in ROWS[:30]
    ]
    assert rows_of(lines(records)) == {text: [label] for text, label in ROWS[:30]}


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([("The same words", "ab"[index % 2]) for index in range(50)], {}, "(?i)same|different text|distinct"),
        (ROWS[:9], {"task.labels": f"[{','.join(f'c{n}' for n in range(1000))}]"}, "200"),
    ],
)
def test_what_cannot_be_meant_stops_the_run(rows, settings, message):
    with pytest.raises(UserError, match=message):
        rows_of(write_csv(Path("a.csv"), rows), **settings)


def test_every_run_shows_its_labels_and_one_row_and_counts_its_unlabelled_rows(cli, quick):
    pool = write_csv(Path("pool.csv"), [(f"text {number}",) for number in range(2500)], ["text"])
    err = cli("train", *quick, f"data.unlabelled={pool}", "--dry-run").err
    assert "Labels: 'negative' " in err and "First row: " in err and "Read 2,500 unlabelled rows" in err
    write_csv(pool, [], ["text"])
    assert "data.unlabelled has no effect" in cli("train", *quick, f"data.unlabelled={pool}", "--dry-run").err


def tagged(cells, name="a.csv", texts=TEXTS):
    return write_csv(Path(name), list(zip(texts, cycle(cells))))


@pytest.mark.parametrize("name", ["Cards, loans, or other credit", "cards, loans", "Returns & refunds"])
def test_parts_that_always_come_together_are_one_of_several_labels(name):
    mark = " & " if "&" in name else ", "
    found = rows_of(tagged([name, "Login", "Post", f"Login{mark}Post", f"{name}{mark}Post"]), task="multilabel")
    assert [set(found[text]) for text in TEXTS[:5]] == [{name}, {"Login"}, {"Post"}, {"Login", "Post"}, {name, "Post"}]


def test_among_several_labels_a_placeholder_leaves_the_row_out():
    file = tagged(["a; b", "a", "b", "", "TODO", "a; ???", "n/a", "skip"])
    with pytest.raises(UserError, match=r"data\.no_label=\[n/a,skip\]"):
        rows_of(file, task="multilabel")
    assert TEXTS[6] not in rows_of(file, **{"task": "multilabel", "task.labels": "[a,b]"})
    found = rows_of(file, **{"data.no_label": "[n/a,skip]"})
    assert [found.get(text) for text in TEXTS[:8]] == [["a", "b"], ["a"], ["b"], [], None, None, [], None]


def test_among_several_labels_one_that_a_single_row_has_is_not_trained_on():
    file = tagged(["a; slip", "Total", *["a; b", "a", "b", ""] * 7])
    loaded = read_splits(compose({"data.train": str(file)}))
    assert loaded.splits.labels == ["a", "b"]
    assert "'slip', 'Total'" in loaded.warnings[0] and "(row 2, 3)" in loaded.warnings[0]
    assert [rows_of(file).get(text) for text in TEXTS[:2]] == [["a"], None]


def test_a_half_filled_later_file_adds_only_its_labelled_rows():
    tagged(["a; b", "a", "b", ""], "first.csv", TEXTS[:20])
    tagged(["todo", "", "b", "", "[]"], "later.csv", [*TEXTS[:2], *TEXTS[20:23]])
    found = rows_of("[first.csv,later.csv]", task="multilabel")
    assert [found.get(text) for text in [*TEXTS[:4], *TEXTS[20:23]]] == [["a", "b"], ["a"], ["b"], [], ["b"], None, []]


@pytest.mark.parametrize(
    "header", [["prediction", "p_a", "cut"], ["p_a", "p_b", "cut"], ["Predicted label", "p_a", "via"]]
)
def test_predictions_are_never_guessed_to_be_labels(header):
    file = write_csv(Path("a.csv"), [(x, n % 2, 1 - n % 2, n % 2) for n, x in enumerate(TEXTS)], ["text", *header])
    with pytest.raises(UserError, match=r"predictions.*data\.label"):
        rows_of(file)
    assert rows_of(file, **{"data.label": header[0]})[TEXTS[1]] == ["1"]


def test_promptfoo_checks_give_their_values():
    rows = list(zip(TEXTS, cycle(["equals: a", "icontains:b", "a", "contains: b"])))
    assert rows_of(write_csv(Path("a.csv"), rows, ["input", "__expected"])) == dict(zip(TEXTS, cycle([["a"], ["b"]])))
    with pytest.raises(UserError, match="row 32 has the check 'not-equals: a'"):
        rows_of(write_csv(Path("a.csv"), [*rows, ("One more", "not-equals: a")], ["input", "__expected"]))


@pytest.mark.parametrize("names", [("sentence1", "sentence2"), ("text", "text_pair"), ("premise", "hypothesis")])
def test_the_advice_on_pairs_of_texts_works(names):
    file = write_csv(Path("a.csv"), list(zip(TEXTS, TEXTS[::-1], cycle("ab"))), [*names, "label"])
    with pytest.raises(UserError, match=r"task\.template") as refusal:
        rows_of(file)
    template = re.search(r"'task\.template=(.*?)'", str(refusal.value))[1]
    assert tuple(read_splits(compose({"data.train": str(file), "task.template": template})).columns) == names


def test_a_surveys_second_header_is_skipped(read):
    rows = [(str(900 + n), f"2025-01-{n + 1:02}", x, "ab"[n % 2]) for n, x in enumerate(TEXTS)]
    file = write_csv(Path("a.csv"), [("", "", "Your words", "Choice"), *rows], ["Id", "Date", "What happened?", "Area"])
    assert read(file.read_bytes(), text="3", label="4")[0] == [row[2:] for row in rows]


def test_nested_argilla_records_are_read_and_other_nested_ones_name_their_paths():
    records = [
        {"fields": {"text": x}, "suggestions": {"kind": {"value": "spam"}}, "responses": {"kind": [{"value": y}]}}
        for x, y in ROWS[:30]
    ]
    assert rows_of(lines(records)) == {text: [label] for text, label in ROWS[:30]}
    with pytest.raises(UserError, match=r"paths 'post\.body', 'votes\.name'"):
        rows_of(lines({"post": {"body": x}, "votes": [{"name": y}]} for x, y in ROWS[:30]))
