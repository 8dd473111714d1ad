"""The one writer of CSV."""

import csv
import io
from collections.abc import Iterable

from promptopt.runs.formatting import spreadsheet_text


def csv_line(cells: Iterable[object], separator: str = ",") -> str:
    """The line reads back as one row, in which no cell is a formula."""
    texts = (spreadsheet_text(cell) if isinstance(cell, str) else cell for cell in cells)
    line = io.StringIO()
    # The library quotes a line break only if its own line ending holds that character, and the default holds both.
    csv.writer(line, delimiter=separator).writerow(texts)
    return line.getvalue().removesuffix("\r\n") + "\n"
