import csv
import io
import re
import subprocess
import sys
from pathlib import Path

import pytest

from promptopt.data import table
from promptopt.errors import UserError

ROWS = [
    ("Good, very good film", "positive"),
    ("The café wasn’t open", "negative"),
    ('"Fine" is what I said', "positive"),
    ("Never again; too slow", "negative"),
    ("NA", "positive"),
    ("<mask> </s> {prompt} ${x}", "negative"),
    ("007", "positive"),
    ("first line, then\nsecond line", "negative"),
]
SHARED = Path(__file__).parents[2] / ".." / "shared" / "data" / "classification"


def saved(rows=ROWS, header=("text", "label"), **options):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n"} | options).writerows([header, *rows] if header else rows)
    return out.getvalue()


CLEAN = saved()
SAME = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": saved(delimiter="\t").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "utf-16 big-endian": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "cp1252": CLEAN.encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "ctrl-z": CLEAN + "\x1a",
    "semicolons": saved(delimiter=";"),
    "tabs": saved(delimiter="\t"),
    "pipes": saved(delimiter="|"),
    "excel's hint": "sep=;\n" + saved(delimiter=";"),
    "all quoted": saved(quoting=csv.QUOTE_ALL),
    "space after the comma": saved(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "space before the comma": saved(ROWS[:7], quoting=csv.QUOTE_ALL).replace('","', '" ,"') + saved(ROWS[7:], None),
    "space after the comma, except before quotes": re.sub(
        ",(?=label|pos|neg)", ", ", saved([(n, *row) for n, row in enumerate(ROWS)], ("id", " text", "label"))
    )
    .replace(",The", ", The")
    .replace(",N", ", N")
    .replace(",<", ", <")
    .replace(",007", ", 007"),
    "title": "Reviews\n\n" + CLEAN,
    "title with a comma": "Reviews, March 2024\n" + CLEAN,
    "padded title": "Reviews,\n,\n" + CLEAN,
    "title above unfamiliar names": "Export\n" + saved(header=("Meinung", "Urteil")),
    "export details": "Exported,2024-01-05\nBy,Sam\n\n" + CLEAN,
    "export details above unfamiliar names": "Exported,2024-01-05\nBy,Sam\n\n" + saved(header=("Meinung", "Urteil")),
    "details above a wider table": "Exported,2024-01-05\n"
    + saved([(n, *row) for n, row in enumerate(ROWS)], ("id", "review", "stars")),
    "group names": "Input,Output\n" + CLEAN,
    "no header": saved(header=None),
    "no header, semicolons": saved(header=None, delimiter=";"),
    "no header, label first": saved([row[::-1] for row in ROWS], None),
    "pandas' numbered header": saved(header=(0, 1)),
    "pandas' index": saved([(n, *row) for n, row in enumerate(ROWS)], ("", "text", "label")),
    "R's row numbers": saved([(n, *row) for n, row in enumerate(ROWS, 1)]),
    "empty rows": "\n" + saved(ROWS[:3]) + "\n,\n  \n" + saved(ROWS[3:], None) + ",\n\n",
    "joined files": saved(ROWS[:4]) + "\ufeff" + saved(ROWS[4:]),
    "joined files, unfamiliar names": saved(ROWS[:4], ("Meinung", "Urteil")) + saved(ROWS[4:], ("Meinung", "Urteil")),
    "details with a familiar name": "Description,All of March\n\n" + saved(header=("review", "stars")),
    "a survey": saved(
        [(f"2024/01/0{n} 10:00", *row) for n, row in enumerate(ROWS, 1)],
        ("Timestamp", "What did you think of it?", "Overall"),
    ),
    "a rule under the header": saved([("---", "---"), *ROWS]),
    "title with a comma, semicolons": "Reviews, March\n" + saved(header=("Meinung", "Urteil"), delimiter=";"),
    "trailing separator": saved([(*row, "") for row in ROWS]),
    "header in another case": saved(header=(" Text ", "LABEL")),
    "longer names": saved(header=("Review text", "Ticket Category")),
    "other columns": saved(
        [(n, "web" if n % 2 else "app", *row) for n, row in enumerate(ROWS)], ("id", "via", "body", "class")
    ),
    "code fence": f"```csv\n{CLEAN}```\n",
    "label spellings": CLEAN.replace("positive", "Positive ", 1).replace("negative", "\u00a0NEGATIVE.", 1),
}


@pytest.mark.parametrize("name", ["data.csv", "data.txt"])
@pytest.mark.parametrize("form", SAME)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, form, name):
    assert read(SAME[form], name)[0] == ROWS


def test_a_clean_file_gives_no_warning(read):
    assert read(CLEAN)[1] == []


def test_text_is_kept_exactly(read):
    rows = [("  padded  ", "a"), ("emoji 👩‍🔧\u2028and\x0cmore", "b"), ("tab\there", "a"), ("null", "b")]
    assert read(saved(rows))[0] == rows


@pytest.mark.parametrize("separator", ["\t", ","])
@pytest.mark.parametrize("label_first", [False, True])
@pytest.mark.parametrize(
    "texts",
    [
        ['"Opens and never closes', "plain one", "plain two"],
        ['"Opens here', 'closes here"', "plain one"],
        ['"Opens here', "plain one", 'a nail of 5"'],
        ['"Quoted" at the start', 'inside "it" too', '"'],
    ],
)
def test_stray_quotes_never_merge_rows(read, separator, label_first, texts):
    rows = [(text, "ab"[n % 2]) for n, text in enumerate([*texts, "more text", "yet more", "and more", "the end"])]
    lines = [separator.join(row[::-1] if label_first else row) for row in [("text", "label"), *rows]]
    found, warnings = read("\n".join(lines), "data.tsv" if separator == "\t" else "data.csv")
    assert found == rows
    assert 'stray quote (") as text (row 2' in warnings[0]


def test_a_label_named_like_a_column_is_not_a_header(read):
    rows = [("Where is my parcel?", "question"), ("Nice work, team", "feedback")] * 2
    assert read(saved(rows, None))[0] == rows


def test_a_rare_label_named_like_a_column_drops_no_rows_above_it(read):
    rows = [(f"This is text {n}", "ab"[n % 2]) for n in range(8)]
    rows.insert(4, ("Where is it", "question"))
    assert read(saved(rows, None))[0] == rows


def test_an_ambiguous_first_row_asks_for_data_header(read):
    rows = [("The only one of its kind.", "rare"), *ROWS]
    with pytest.raises(UserError, match=r"row 1 .*data\.header"):
        read(saved(rows, None))
    assert read(saved(rows, None), header=False)[0] == rows
    assert read(saved(rows, None), header=True)[0] == ROWS


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Die Größe passt, und die Farbe ist süß", "cp1252"),
        ("Não é uma boa opção para mim", "cp1252"),
        ("¡Sí! ¿Qué más se puede pedir?", "cp1252"),
        ("Déjà vu : le café était fermé", "cp1252"),
        ("It wasn’t worth £5 – or “half” of that…", "cp1252"),
        ("Zboží přišlo pozdě a krabice byla poškozená, ale děkuji za rychlou odpověď a přeji hezký den", "cp1250"),
        ("Очень хорошо, всем советую", "cp1251"),
        ("非常好的电影，我很喜欢", "gbk"),
        ("配達がとても早くて、商品の品質にも満足しています。", "shift_jis"),
    ],
)
def test_another_encoding_is_read_and_named(read, text, encoding):
    expected = [("plain", "a"), (text, "b")]
    rows, (warning,) = read(saved(expected).encode(encoding))
    assert rows == expected
    assert "was read as" in warning and "line 3" in warning and "data.encoding" in warning


@pytest.mark.parametrize("encodings", [("utf-8", "cp1252"), ("utf-8-sig", "cp1252"), ("cp1252", "utf-8")])
def test_a_file_joined_from_two_encodings_is_refused(read, encodings):
    with pytest.raises(UserError, match="mixes encodings"):
        read(CLEAN.encode(encodings[0]) + "Déjà vu,positive\n".encode(encodings[1]), text="1")


def test_data_encoding_decides_unless_the_file_is_unicode(load, write, read):
    expected = [("it’s a café", "a")]
    for encoding in ("mac_roman", "utf-8", "utf-8-sig", "utf-16"):
        assert read(saved(expected).encode(encoding), encoding="mac_roman") == (expected, [])
    assert load(test=write(CLEAN.encode("utf-16")), test_only=True).notes[1].endswith("as utf-16")


def test_cp1252_among_ids_and_dates_is_read(read):
    rows = [(n, f"2025-03-{n:02} 10:00", f"The café’s order {n} cost £{n}", "ab"[n % 2]) for n in range(1, 29)]
    assert read(saved(rows, ("id", "date", "text", "label")).encode("cp1252"))[0] == [row[2:] for row in rows]


def test_a_lone_accent_far_down_a_file_decides_its_encoding(read):
    rows = [*((f"This is plain text number {n}", "a") for n in range(10_000)), ("The café was shut", "b")]
    assert read(saved(rows).encode("cp1252"))[0] == rows


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ("", {}, "is empty"),
        ("text,label\n", {}, "only a header"),
        (CLEAN + "oh, dear,positive\n", {}, "row 11 has 3 cells"),
        ("text,label,note\nfine,a,\nbad,b,\noh, dear,a,\n", {}, "row 4 has 4 cells"),
        ("text,label,\nfine,a,\nbad,b,\noh, dear,a\n", {}, "row 4 has 3 cells"),
        (CLEAN + "a broken\nline,positive\n", {}, "row 11 has 1 cell "),
        ("one plain line\nand, another\nand a third\n", {}, "no column of labels"),
        (CLEAN, {"text": "body"}, r"no column 'body'.*'text', 'label'.*data\.text"),
        (CLEAN, {"text": "label", "label": "label"}, "both a text and the label"),
        (
            saved([(*row, row[1]) for row in ROWS], ("text", "label", "label")),
            {},
            r"'label', 'label \(2\)'.*data\.label",
        ),
        (saved([(*row, row[1]) for row in ROWS], ("text", "sam", "kim")), {}, r"'sam', 'kim'.*data\.label"),
        (
            saved([(row[0], *row) for row in ROWS], ("left", "right", "label")),
            {},
            r"'left', 'right'.*data\.text",
        ),
        (CLEAN.encode("cp1252"), {"encoding": "klingon"}, "unknown encoding: klingon"),
        (CLEAN.encode("cp1252"), {"encoding": "ascii"}, "line 3 is not valid ascii"),
        ("text,label\nIl caffè è già freddo e il tè è buono,a\n".encode("cp1252"), {}, r"unclear.*data\.encoding"),
        (CLEAN.encode("utf-16")[:-1], {}, "cannot be read as utf-16"),
        (b"\x1f\x8b\x08", {}, "gzip"),
        (b"\x80\x04\x95", {"name": "data.pkl"}, r"looks like \.pkl.*CSV"),
        (bytes(range(1, 9)) * 9, {}, "not a text file"),
    ],
)
def test_mistakes_name_the_cause(read, content, settings, message):
    with pytest.raises(UserError, match=message):
        read(content, **settings)


def test_columns_can_be_chosen_by_number(read):
    assert read(saved([("x y z", *row) for row in ROWS], None), text="2", label="3")[0] == ROWS


def test_rows_without_a_text_or_a_label_are_named(read):
    rows, warnings = read(CLEAN + ",positive\nunlabelled,\nbroken formula,#N/A\n")
    assert rows == ROWS
    assert "no text in 'text' (row 11)" in warnings[0]
    assert "no label in 'label' (row 12, 13)" in warnings[1]


def test_limits(read, load, write, monkeypatch):
    assert len(read(saved([("word, " * 50_000, "a")]))[0][0][0]) == 300_000
    with pytest.raises(UserError, match="row 2 is longer than the limit"):
        read(saved([("x" * table.MAX_ROW_CHARS, "a")]))
    with pytest.raises(UserError, match=r"201 different labels.*data\.label"):
        read(saved([(f"text {n}", n) for n in range(201)]))
    with pytest.raises(UserError, match="30,000 different labels"):
        read(saved([(f"text {n}", f"class {n}") for n in range(30_000)]))
    with pytest.raises(UserError, match="line 2 is longer than the limit"):
        read("text,label\n" + "x" * (table.MAX_STORED_ROW + 1))
    path = write(CLEAN)
    with path.open("r+b") as file:
        file.truncate(table.MAX_FILE_BYTES + 1)
    with pytest.raises(UserError, match="over the limit of 250 MB"):
        load(train=path)
    monkeypatch.setattr(table, "MAX_ROWS", len(ROWS))
    assert read(CLEAN + ",\n" * 20)[0] == ROWS
    monkeypatch.setattr(table, "MAX_ROWS", 5)
    with pytest.raises(UserError, match="more rows than the limit"):
        read(CLEAN)


def test_reading_a_csv_imports_no_heavy_library(write):
    code = (
        "import sys, promptopt.data.loading, promptopt.data.sources as inputs;"
        "list(inputs.open_inputs(sys.argv[1], ['text'], {}, inputs.DataSettings()).rows);"
        "assert not {'datasets', 'pyarrow', 'openpyxl', 'pandas', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, write(CLEAN)], check=True)


@pytest.mark.skipif(not SHARED.is_dir(), reason="the benchmark data is not in ../shared")
def test_the_benchmark_files_read_as_the_csv_module_reads_them(load):
    for path in {path.read_bytes(): path for path in sorted(SHARED.glob("*/*/*.tsv"))}.values():
        with path.open(newline="", encoding="utf-8") as file:
            expected = list(csv.reader(file, delimiter="\t"))[1:]
        examples = load(test=path, test_only=True).splits.test
        assert [[example.fields["text"], example.label] for example in examples] == expected, path
