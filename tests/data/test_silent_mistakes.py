"""Files that could be read wrongly without a word. Each gives the right rows, or a message that names the cause."""

import json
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


@pytest.mark.parametrize("text", ["Il caffè è già freddo, però il tè è buono", "ÉTÉ À PARIS, TRÈS CHÈRE CRÈME BRÛLÉE"])
def test_cp1252_is_read_as_written(read, text):
    assert read(f'text,label\n"{text}",a\nfine,b\n'.encode("cp1252"))[0][0] == (text, "a")
