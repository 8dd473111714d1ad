import csv
import io
import json
import re
from collections import Counter

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from promptopt.data.files import table_from
from promptopt.data.sameness import text_key
from promptopt.data.sources import open_inputs
from promptopt.errors import UserError
from promptopt.settings import DataSettings

quick = settings(derandomize=True, database=None, deadline=None, max_examples=100)

PIECES = [
    *'"",,;|\t\n  \\\'{}[]:é🎉1',
    "word",
    "two words",
    "text",
    "label",
    "NA",
    "\r\n",
    "\0",
    '"text"',
    "sep=",
]
noise = st.lists(st.sampled_from(PIECES), max_size=40).map("".join)
texts = st.lists(st.sampled_from([piece for piece in PIECES if piece not in ("\r\n", "\0")]), max_size=6)
texts = texts.map("".join).filter(str.strip)
pairs = st.lists(st.tuples(texts, st.sampled_from(["yes", "no"])), min_size=1, max_size=12)
json_values = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | texts,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["text", "label", "data", "columns", "0", "train", "messages", "annotations", "cats"]),
            inner,
            max_size=3,
        )
    ),
    max_leaves=8,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


def read(load, path, content):
    path.write_bytes(content)
    return [(example.fields["text"], example.label) for example in load(test=path, test_only=True).splits.test]


@quick
@given(
    rows=pairs,
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    order=st.sampled_from([1, -1]),
)
def test_what_the_csv_module_writes_is_read_back(load, folder, rows, separator, quoting, encoding, order):
    # Such a cell can be told from two rows with stray quotes only by its content.
    assume(separator != "\t" or not any("\t" in text and "\n" in text for text, _ in rows))
    out = io.StringIO()
    writer = csv.writer(out, delimiter=separator, quoting=quoting)
    writer.writerows(row[::order] for row in [("text", "label"), *rows])
    assert read(load, folder / "data.csv", out.getvalue().encode(encoding)) == rows


@quick
@given(
    lines=st.lists(st.text('"a, ', min_size=1, max_size=6).filter(lambda text: "a" in text), min_size=4, max_size=10),
    order=st.sampled_from([1, -1]),
)
def test_an_unquoted_tsv_keeps_every_row(load, folder, lines, order):
    rows = [(text, str(n % 2)) for n, text in enumerate(lines)]
    content = "\n".join("\t".join(row[::order]) for row in [("text", "label"), *rows])
    found = read(load, folder / "data.tsv", content.encode())
    assert [(text.replace('"', "").strip(), label) for text, label in found] == [
        (text.replace('"', "").strip(), label) for text, label in rows
    ]


@settings(quick, max_examples=250)
@given(
    content=st.one_of(
        st.binary(max_size=60),
        noise.map(str.encode),
        noise.map(lambda text: f"text,label\n{text}".encode()),
        noise.map(lambda text: f"text,label\none,a\ntwo,b\n{text}".encode()),
        st.lists(json_values, max_size=3).map(lambda values: "\n".join(map(json.dumps, values)).encode()),
    ),
    suffix=st.sampled_from(["csv", "tsv", "txt", "json", "jsonl"]),
    header=st.sampled_from([None, True, False]),
)
def test_any_bytes_are_read_or_explained(load, folder, content, suffix, header):
    path = folder / f"data.{suffix}"
    path.write_bytes(content)
    try:
        splits = load(train=path, header=header).splits
    except UserError as error:
        assert str(path) in str(error)
    else:
        assert len(splits.labels) > 1 and {example.label for example in splits.train} == set(splits.labels)
        assert all(example.fields["text"].strip() for example in [*splits.train, *splits.dev, *splits.test])
    try:
        rows = list(open_inputs(str(path), ["text"], {}, DataSettings(header=header)).rows)
    except UserError as error:
        assert str(path) in str(error)
    else:
        assert all(
            list(row.fields) == ["text"] and not re.search("[\ud800-\udfff]", row.fields["text"]) for row in rows
        )


@quick
@given(
    rows=st.lists(st.tuples(st.integers(0, 25), st.sampled_from("aaabbcd")), max_size=40),
    shots=st.none() | st.integers(1, 4),
)
def test_made_splits_use_every_row_and_share_no_text(load, rows, shots):
    rows = [*rows, (0, "a"), (1, "b")]
    table = table_from([{"text": f"text {n}", "label": label} for n, label in rows], "rows")
    splits = load(tables={"train": table}, shots=shots, task={"labels": sorted({label for _, label in rows})}).splits
    parts = [splits.train, [] if splits.dev == splits.train else splits.dev, splits.test]
    assert Counter(example.label for part in parts for example in part) == Counter(label for _, label in rows)
    assert {example.label for example in splits.train} == set(splits.labels)
    keys = [set(map(text_key, part)) for part in parts]
    assert sum(map(len, keys)) == len(set().union(*keys))
