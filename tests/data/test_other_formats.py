import io
import json

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from promptopt.data.files import table_from
from promptopt.errors import UserError

ROWS = [("Good, very good film", "1"), ("The café was shut", "0"), ("NA", "1"), ("two\nlines of it", "0")]
RECORDS = [{"text": text, "label": int(label)} for text, label in ROWS]
FRAME = pd.DataFrame(RECORDS)
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
JSON_FORMS = {
    "lines": LINES,
    "lines in utf-16": LINES.encode("utf-16"),
    "lines with gaps and commas": LINES.replace("}\n", "},\r\n\r\n"),
    "numbers written otherwise": LINES.replace(": 1}", ": 1.0}", 1).replace(": 0}", ': "0"}', 1),
    "array": json.dumps(RECORDS),
    "indented": json.dumps(RECORDS, indent=2),
    "comment": "// export\n" + json.dumps(RECORDS),
    "one after another": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "wrapped": json.dumps({"version": 1, "labels": [0, 1], "data": RECORDS}),
    "columns": json.dumps(FRAME.to_dict("list")),
    "arrays": json.dumps([["text", "label"], *ROWS]),
    **{f"pandas {way}": FRAME.to_json(orient=way) for way in ("columns", "index", "split", "table", "values")},
}


@pytest.mark.parametrize("name", ["data.json", "data.jsonl"])
@pytest.mark.parametrize("form", JSON_FORMS)
def test_json_shapes(read, form, name):
    assert read(JSON_FORMS[form], name)[0] == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LINES + '{"text": "cut', "line 5 is not valid JSON"),
        ('[\n\n{"text": "a", "label": 1},\n]', "line 4 is not valid JSON"),
        (LINES + "7\n", "line 5 is '7'"),
        (LINES + '{"text": "a", "label": [0, 1]}', "line 5 .*several labels"),
        (LINES + '{"text": "a", "label": 0, "label": 1}', "'label' comes twice in .*\"a\""),
        ('{"text": ["a", "b"], "label": [1]}', "not splits or equal columns"),
        (json.dumps({"old": RECORDS, "new": RECORDS}), "several lists"),
        ("[" * 5000, "cannot be read as JSON"),
    ],
    ids=range(8),
)
def test_json_mistakes(read, content, message):
    with pytest.raises(UserError, match=message):
        read(content, "data.json")


def test_half_an_emoji_becomes_a_replacement_character(read):
    assert read('{"text": "cut \\ud83d", "label": true}', "data.jsonl")[0] == [("cut \ufffd", "true")]


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    out = io.BytesIO()
    book.save(out)
    return out.getvalue()


def test_a_workbook_with_a_cover_sheet_a_title_and_a_margin(read):
    rows = [[None, text.replace("\n", "_x000D_\n"), float(label)] for text, label in ROWS]
    rows[1] += [None, "check this"]
    content = workbook(About=[["Read me first"]], Data=[["Reviews"], [], [None, "Text", "Label"], *rows])
    found, warnings = read(content, "data.xlsx")
    assert found == ROWS
    assert "read the sheet 'Data', and not 'About'" in warnings[0]


def test_content_beats_the_extension(read):
    assert read(workbook(Data=ROWS), "data.csv")[0] == ROWS
    assert read(FRAME.to_parquet(), "data.bin")[0] == ROWS
    assert read(LINES, "data.txt")[0] == ROWS


@pytest.mark.parametrize(
    ("content", "name"), [(workbook(Data=ROWS), "xlsx"), (FRAME.to_parquet(), "parquet")], ids=[0, 1]
)
def test_a_damaged_file_is_refused(read, content, name):
    with pytest.raises(UserError, match="cannot be read as"):
        read(content[:-40], f"data.{name}")


@pytest.mark.parametrize(
    "obj",
    [
        RECORDS,
        FRAME,
        FRAME.convert_dtypes(),
        FRAME.to_dict("list"),
        {"text": FRAME.text, "label": np.array([1.0, 0, 1, 0])},
    ],
)
def test_python_objects(obj):
    table = table_from(obj, "train")
    assert (table.columns, list(zip(*map(table.cells, table.columns), strict=True))) == (["text", "label"], ROWS)


def test_missing_values_are_empty_cells():
    cells = [None, float("nan"), pd.NA, pd.NaT, np.float32("nan")]
    assert table_from({"n": range(5), "x": cells}, "train").cells("x") == [""] * 5
    assert table_from([{"a": 1}, {"b": 2}], "train").cells("b") == ["", "2"]


@pytest.mark.parametrize("obj", ["data.csv", 3, ["a", "b"], {"text": "a"}, {"text": ["a"], "label": []}])
def test_other_objects_are_refused(obj):
    with pytest.raises(UserError, match="train"):
        table_from(obj, "train")


@pytest.mark.parametrize("layout", ["parquet", "parquet list", "hub folder", "saved folder"])
def test_a_repeated_value_is_refused_before_it_is_unpacked(load, write, layout):
    texts = pa.DictionaryArray.from_arrays([0] * 2000, ["x" * 900_000])
    rows = pa.table({"text": pa.ListArray.from_arrays([0, 2000], texts) if "list" in layout else texts})
    folder = write("{}", "set/state.json" if layout == "saved folder" else "set/notes.md").parent
    if layout == "saved folder":
        with pa.ipc.new_stream(str(folder / "data.arrow"), rows.schema) as stream:
            stream.write_table(rows)
    else:
        pq.write_table(rows, folder / "train.parquet", store_schema=False)
    with pytest.raises(UserError, match=r"unpacks to 1,80\d MB"):
        load(**{"hub" if layout == "hub folder" else "dir": folder})


@pytest.mark.parametrize("compression", ["lz4", "zstd"])
def test_a_compressed_arrow_batch_is_refused_before_it_is_unpacked(load, write, monkeypatch, compression):
    rows = pa.table({"text": ["x" * 1000] * 3000})
    folder = write("{}", "set/state.json").parent
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with pa.ipc.new_stream(str(folder / "data.arrow"), rows.schema, options=options) as stream:
        stream.write_table(rows)
    monkeypatch.setattr("promptopt.data.table.MAX_UNPACKED_BYTES", 10**6)
    monkeypatch.delattr(pa.ipc, "open_stream")
    with pytest.raises(UserError, match="unpacks to 3 MB"):
        load(dir=folder)
