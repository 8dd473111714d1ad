"""Text files that are tables or plain lines: which of the two, and with what separator."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from promptopt.data.cells import is_categorical, is_number, tally
from promptopt.data.csv_rows import Dialect, split_rows
from promptopt.data.grid import read_grid
from promptopt.data.header import Row, looks_like_header, named_header
from promptopt.data.labelled_lines import check_separator, read_fasttext, split_at_label
from promptopt.data.lines import Line
from promptopt.data.names import known_names, name_key
from promptopt.data.records import Reading, Records, peek

# A tie goes to the earliest, which is the rarest in prose.
_SEPARATORS = "\t;|,"
_SPELLED_OUT = {"tab": "\t", "\\t": "\t", "space": " "}
_EXCEL_HINT = re.compile(r'"?sep=([^" ])"?[,;\t]*\n', re.IGNORECASE)


@dataclass(frozen=True)
class _Trial:
    """The first lines of a file as one separator splits them."""

    dialect: Dialect
    rows: Sequence[Row]
    # The share of rows that have the usual width. One with a stray quote counts half.
    regular: float
    # The row that holds familiar column names, if any does.
    header: int | None


def read_delimited(lines: Iterator[Line], source: str, suffix: str, reading: Reading) -> Records:
    sample, lines = peek(lines, reading.sample_rows)
    given = _SPELLED_OUT.get(reading.separator or "", reading.separator)
    if sample and (hint := _EXCEL_HINT.fullmatch(sample[0][1])):
        given, sample, lines, suffix = given or hint[1], sample[1:], islice(lines, 1, None), ".csv"
    texts = [text.strip() for _, text in sample if text.strip()]
    if fasttext := read_fasttext(texts, lines, source):
        return fasttext
    if given and given not in _SEPARATORS and (rows := split_at_label(texts, lines, given)):
        return read_grid(rows, source, reading)
    trials = [trial for separator in given or _SEPARATORS if (trial := _try(sample, separator, source, reading))]
    best = max(trials, key=lambda trial: _rank(trial, suffix, reading), default=None)
    is_doubtful = not best or (best.header is None and (best.regular < 0.9 or best.dialect.spaced))
    if reading.labelled and is_doubtful and not given:
        check_separator(texts, source)
    is_table_file = reading.labelled or suffix in (".csv", ".tsv", ".tab")
    names = known_names(reading.names) if is_table_file else {"text", *map(name_key, reading.names)}
    starts_with_name = reading.header is not False and bool(texts) and name_key(texts[0]) in names
    if best and ((given and best.regular > 0.5) or _is_table(best, is_table_file, starts_with_name, reading)):
        return read_grid(split_rows(lines, best.dialect, source), source, reading)
    if is_table_file or starts_with_name or reading.header:
        # No text holds ASCII's unit separator, so a single column keeps its commas and loses its quoting.
        return read_grid(split_rows(lines, Dialect("\x1f"), source), source, reading)
    plain = ((number, {"text": text[:-1]}) for number, text in lines if text.strip())
    return Records(source, ["text"], plain, unit="line", has_header=False)


def _try(sample: Sequence[Line], separator: str, source: str, reading: Reading) -> _Trial | None:
    rows = [row for row in split_rows(iter(sample), Dialect(separator), source) if row.filled]
    if spaced := all(cell.startswith(" ") or not cell for row in rows for cell in row.cells[1:]):
        rows = [row for row in split_rows(iter(sample), Dialect(separator, spaced), source) if row.filled]
    if not (widths := Counter(len(row.cells) for row in rows if len(row.cells) > 1)):
        return None
    header = None if reading.header is False else named_header(rows, reading)
    if header is not None and len(rows[header].cells) < 2:
        header = None
    width = widths.most_common(1)[0][0]
    whole = [row for row in rows if len(row.cells) == width]
    columns = enumerate(zip(*(row.cells for row in whole), strict=True))
    labels = {
        (at, cell) for at, cells in columns if is_categorical(cells[header is not None :]) for cell in tally(cells)
    }
    regular = sum(0.5 if row.stray_quote else 1 for row in whole) / len(rows[header or 0 :])
    return _Trial(Dialect(separator, spaced, width, labels), rows, min(regular, 1), header)


def _rank(trial: _Trial, suffix: str, reading: Reading) -> tuple[bool, bool, bool, bool, float]:
    """Two familiar column names settle the separator. One may be chance, as in the title `Reviews, March`."""
    header = [] if trial.header is None else trial.rows[trial.header].cells
    familiar = len(known_names(reading.names).intersection(map(name_key, header)))
    fits_suffix = suffix in (".tsv", ".tab") and trial.dialect.separator == "\t" and trial.regular > 0.5
    return familiar > 1, trial.regular > 0.5, familiar > 0, fits_suffix, trial.regular


def _is_table(trial: _Trial, is_table_file: bool, starts_with_name: bool, reading: Reading) -> bool:
    """Prose has commas too, so where plain lines are possible a table needs more than a separator."""
    dialect, rows = trial.dialect, trial.rows
    if reading.labelled:
        return trial.header is not None or trial.regular > 0.5
    if trial.header is not None:
        names = rows[trial.header].cells
        has_prose_commas = any(name.startswith(" ") for name in names[1:])
        is_tight = not (has_prose_commas or dialect.spaced)
        is_asked_for = not {"text", *map(name_key, reading.names)}.isdisjoint(map(name_key, names))
        if is_asked_for and is_tight:
            return True
        if trial.regular > 0.5 and (is_asked_for or is_tight or (is_table_file and trial.header == 0)):
            return trial.header == 0 or not has_prose_commas
    if trial.regular <= 0.5:
        return False
    whole = [row for row in rows if len(row.cells) == dialect.width]
    has_header = reading.header is None and not dialect.spaced and looks_like_header(whole[0], whole[1:]) is True
    if starts_with_name:
        return has_header
    if not is_table_file:
        has_tabs = dialect.separator == "\t" and trial.regular == 1
        return bool(reading.header) or has_tabs or (has_header and trial.regular >= 0.8)
    has_numbers = any(all(is_number(row.cells[end]) for row in whole[1:] or whole) for end in (0, -1))
    is_tight = not dialect.spaced and all(not row.cells[-1].startswith(" ") for row in whole)
    has_labels = bool(dialect.labels) and trial.regular == 1 and len(whole) >= 8
    return any((reading.header, dialect.separator == "\t", has_header, has_numbers, is_tight, has_labels))
