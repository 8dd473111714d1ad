"""Text files that are tables or plain lines: which of the two, and with what separator."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from promptopt.data.cells import is_categorical, is_number, tally
from promptopt.data.decoding import Line
from promptopt.data.grid import read_grid
from promptopt.data.header import looks_like_header, named_header
from promptopt.data.limits import MAX_ROW_CHARS
from promptopt.data.names import known_names, name_key
from promptopt.data.quoting import Dialect, Row, split_rows
from promptopt.data.records import Reading, Record, Records

# In the order that settles a tie: the rarer in prose, the likelier to be the separator.
_SEPARATORS = "\t;|,"
# ASCII's unit separator. No text holds it, so a single column keeps its commas and loses its quoting.
_ONE_COLUMN = Dialect("\x1f")
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)


@dataclass(frozen=True)
class _Trial:
    """The first lines as one separator splits them."""

    dialect: Dialect
    rows: Sequence[Row]
    # The share of rows that have the usual width and no stray quote.
    regular: float
    header: int | None


def read_delimited(lines: Iterator[Line], source: str, suffix: str, reading: Reading) -> Records:
    sample = _first_lines(lines, reading.sample_rows)
    separators = _SEPARATORS
    if sample and (hint := _EXCEL_HINT.fullmatch(sample[0][1])) and hint[1] not in '" ':
        separators, sample, suffix = hint[1], sample[1:], ".csv"
    trials = [trial for separator in separators if (trial := _try(sample, separator, source, reading))]
    best = max(trials, key=lambda trial: _rank(trial, suffix, reading), default=None)
    first = next((name_key(text) for _, text in sample if text.strip()), "")
    is_table_file = reading.labelled or suffix in (".csv", ".tsv", ".tab")
    names = known_names(reading.names) if is_table_file else {"text", *map(name_key, reading.names)}
    starts_with_name = reading.header is not False and first in names
    everything = chain(sample, lines)
    if best and _is_table(best, is_table_file, starts_with_name, reading):
        return read_grid(split_rows(everything, best.dialect, source), source, reading, delimited=True)
    if is_table_file or starts_with_name or reading.header:
        return read_grid(split_rows(everything, _ONE_COLUMN, source), source, reading, delimited=True)
    rows = (Record(number, {"text": text[:-1]}) for number, text in everything if text.strip())
    return Records(source, ["text"], rows, unit="line", has_header=False)


def _first_lines(lines: Iterator[Line], count: int) -> list[Line]:
    sample, length = [], 0
    for line in lines:
        sample.append(line)
        length += len(line[1])
        if len(sample) >= count or length > 4 * MAX_ROW_CHARS:
            break
    return sample


def _try(sample: Sequence[Line], separator: str, source: str, reading: Reading) -> _Trial | None:
    texts = [text for _, text in sample if separator in text]
    if not texts:
        return None
    dialect = Dialect(separator, spaced=True)
    rows = [row for row in split_rows(sample, Dialect(separator), source) if row.filled]
    if not all(cell.startswith(" ") or not cell for row in rows for cell in row.cells[1:]):
        dialect = Dialect(separator)
    else:
        rows = [row for row in split_rows(sample, dialect, source) if row.filled]
    widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    if not widths:
        return None
    header = None if reading.header is False else named_header(rows, reading)
    if header is not None and len(rows[header].cells) < 2:
        header = None
    width = widths.most_common(1)[0][0]
    whole = [row for row in rows if len(row.cells) == width]
    columns = {column: [row.cells[column] for row in whole] for column in range(width)}
    categories = {
        column: frozenset(tally(cells))
        for column, cells in columns.items()
        if is_categorical(cells[0 if header is None else 1 :])
    }
    regular = sum(0.5 if row.stray_quote else 1 for row in whole) / len(rows[header or 0 :])
    return _Trial(replace(dialect, width=width, categories=categories), rows, min(regular, 1), header)


def _rank(trial: _Trial, suffix: str, reading: Reading) -> tuple[bool, bool, bool, bool, float]:
    """Two familiar names settle it. One may be chance, as in the title `Reviews, March`."""
    header = [] if trial.header is None else trial.rows[trial.header].cells
    familiar = len(known_names(reading.names).intersection(map(name_key, header)))
    promised = suffix in (".tsv", ".tab") and trial.dialect.separator == "\t" and trial.regular > 0.5
    return familiar > 1, trial.regular > 0.5, familiar > 0, promised, trial.regular


def _is_table(trial: _Trial, is_table_file: bool, starts_with_name: bool, reading: Reading) -> bool:
    """Prose has commas too, so where plain lines are possible a table needs more than a separator."""
    dialect, rows = trial.dialect, trial.rows
    if reading.labelled:
        return trial.header is not None or trial.regular > 0.5
    if trial.header is not None:
        header = rows[trial.header]
        keys = {name_key(cell) for cell in header.cells}
        has_prose_commas = any(cell.startswith(" ") for cell in header.cells[1:])
        is_asked_for = bool(keys & {"text", *map(name_key, reading.names)})
        if is_asked_for and not (has_prose_commas or dialect.spaced):
            return True
        is_plausible = is_asked_for or not (has_prose_commas or dialect.spaced)
        if trial.regular > 0.5 and (is_plausible or (is_table_file and trial.header == 0)):
            return trial.header == 0 or not has_prose_commas
    if trial.regular <= 0.5:
        return False
    whole = [row for row in rows if len(row.cells) == dialect.width]
    has_header = reading.header is None and looks_like_header(whole[0], whole[1:]) is True
    if starts_with_name:
        return has_header and not dialect.spaced
    if reading.header or (dialect.separator == "\t" and (is_table_file or trial.regular == 1)):
        return True
    if has_header and not dialect.spaced and (is_table_file or trial.regular >= 0.8):
        return True
    has_numbers = any(all(is_number(row.cells[end]) for row in whole[1:] or whole) for end in (0, -1))
    # Prose puts a space after its commas.
    is_tight = not dialect.spaced and all(not row.cells[-1].startswith(" ") for row in whole)
    has_labels = bool(dialect.categories) and trial.regular == 1 and len(whole) >= 8
    return is_table_file and (has_numbers or is_tight or has_labels)
