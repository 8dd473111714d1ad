import io
import sys

import pytest

from promptopt.data.sources import open_inputs
from promptopt.errors import UserError
from promptopt.settings import DataSettings


@pytest.fixture
def inputs(write, monkeypatch):
    def call(content, name, preferred="text", **data):
        if name == "-":
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content.encode())))
        path = name if name == "-" else str(write(content, name))
        return open_inputs(path, ["text"], {"text": preferred}, DataSettings(**data))

    return call


def texts(opened):
    return [row.fields["text"] for row in opened.rows]


@pytest.mark.parametrize("name", ["-", "new.txt"])
@pytest.mark.parametrize(
    "lines",
    [
        ["Great"],
        ["Good, very good"],
        ["Good, very good", "Bad, very bad", "Good, I think"],
        ["Thanks, feedback", "Thanks, all"],
        ["Question,please help", "no comma here", "nor here"],
        ["one; two", "three; four"],
        ["It cost 1,000 dollars", "It cost 2,000 dollars"],
        ['"Quoted"', '"unclosed', '  padded "  ', "a\ttab"],
        ["[urgent] help", "{prompt} <mask> 🎉"],
        ["{name} is here", "review"],
        ['["sic"] he said', "more"],
        ["review", "same", "same"],
        ['{"a": 1} gives an error', "// so does this"],
        ["I read the book, text and all", "text, more text, and then some more", "Fine"],
    ],
)
def test_plain_lines_are_one_column(inputs, lines, name):
    opened = inputs("\n".join(lines) + "\n\n", name)
    assert (opened.columns, opened.is_json, texts(opened)) == (["text"], False, lines)


@pytest.mark.parametrize("name", ["-", "new.txt", "new.csv"])
@pytest.mark.parametrize(
    "content",
    [
        'id,text\n1,"Good, very good"\n2,It was bad\n',
        "id;Review\n1;Good, very good\n2;It was bad\n",
        'Nr,Meinung\n1,"Good, very good"\n2,It was bad\n',
        "Good, very good\t1\nIt was bad\t0\n",
        'text\n"Good, very good"\nIt was bad\n',
        "text\nGood, very good\nIt was bad\n",
        "Good, very good\nIt was bad\n",
        '{"text": "Good, very good"}\n{"text": "It was bad"}\n',
        '["Good, very good", "It was bad"]',
        '// export\n{"text": "Good, very good"}\n{"text": "It was bad"}\n',
    ],
)
def test_tables_need_no_label(inputs, content, name):
    assert texts(inputs(content, name)) == ["Good, very good", "It was bad"]


@pytest.mark.parametrize("lines", [["Great", "It was very bad indeed"], ["good", "bad"], ["Good, very", "Bad, very"]])
def test_one_column_without_a_header_loses_no_row(inputs, lines):
    assert texts(inputs("\n".join(lines), "new.csv")) == lines


def test_data_text_beats_the_training_column_which_beats_a_guess(inputs):
    content = "text,body,title\na,b,c\n"
    assert texts(inputs(content, "new.csv", "body", text="title")) == ["c"]
    assert texts(inputs(content, "new.csv", "body")) == ["b"]
    assert texts(inputs(content, "new.csv", "sentence")) == ["a"]


def test_rows_with_any_content_are_kept_with_every_column(inputs):
    opened = inputs("id,text,note,note\n007,,x,y\n,,,\n2,fine\n", "new.csv")
    assert [row.cells for row in opened.rows] == [
        {"id": "007", "text": "", "note": "x", "note (2)": "y"},
        {"id": "2", "text": "fine", "note": "", "note (2)": ""},
    ]
    assert "row 2 has no text" in opened.warnings[0]


def test_json_values_are_kept(inputs):
    opened = inputs('{"text": "a", "n": 1.0, "tags": [null]}\n{"text": 7}\n', "-")
    rows = list(opened.rows)
    assert opened.is_json
    assert [row.cells for row in rows] == [{"text": "a", "n": 1.0, "tags": [None]}, {"text": 7}]
    assert rows[1].fields == {"text": "7"}


def test_empty_input_has_no_rows(inputs):
    assert texts(inputs("", "-")) == texts(inputs("id,text\n", "new.csv")) == []


def test_a_missing_file_or_column_is_explained(inputs, tmp_path):
    with pytest.raises(UserError, match="Cannot read"):
        open_inputs(str(tmp_path / "absent.csv"), ["text"], {}, DataSettings())
    with pytest.raises(UserError, match=r"'id', 'score'.*data\.text"):
        inputs("id,score\n1,2\n3,4\n", "new.csv")


@pytest.mark.parametrize(
    ("header", "line"),
    [(b"", b"a, line\n"), (b"id,text\n", b'1,"a, line"\n'), (b"", b'{"text": "a, line"}\n')],
)
def test_standard_input_is_streamed(monkeypatch, header, line):
    raw = io.BytesIO(header + line * 100_000)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(raw)))
    rows = open_inputs("-", ["text"], {}, DataSettings()).rows
    assert next(rows).fields == {"text": "a, line"}
    assert raw.tell() < 50_000


@pytest.mark.parametrize("count", [1, 50, 1501])
@pytest.mark.parametrize(
    ("name", "header", "good", "bad"),
    [
        ("new.csv", b"id,text\n", b"1,fine\n", b"2,one,too many\n"),
        ("new.csv", b"id,text\n", b"1,fine\n", b"2,\xff\n"),
        ("new.txt", b"", b"fine\n", b"x" * 1_000_001 + b"\n"),
        ("new.jsonl", b"", b'{"text": "fine"}\n', b'{"text": \n'),
        ("new.jsonl", b"", b'{"text": "fine"}\n', b'{"text": "\xff"}\n'),
        ("new.jsonl", b"", b'{"body": "fine"}\n', b'{"body": ["a", "b"]}\n'),
    ],
    ids=range(6),
)
def test_every_row_before_a_bad_one_is_given(inputs, name, header, good, bad, count):
    rows = inputs(header + good * count + bad + good, name, encoding="utf-8").rows
    assert [next(rows).fields["text"] for _ in range(count)] == ["fine"] * count
    with pytest.raises(UserError, match=rf"(row|line) {count + bool(header) + 1}\b"):
        next(rows)


def test_rows_between_a_stray_quote_and_a_bad_line_are_given(inputs):
    rows = inputs(b'id,text\n1,"open\n2,fine\n3,\xff\n', "new.csv", encoding="utf-8").rows
    assert [next(rows).fields["text"] for _ in range(2)] == ['"open', "fine"]
    with pytest.raises(UserError, match="line 4"):
        next(rows)
