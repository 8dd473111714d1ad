"""The one writer of CSV."""

import csv
import io
from collections.abc import Iterable

from promptopt.runs.formatting import spreadsheet_text, visible


def csv_line(cells: Iterable[object], separator: str = ",", escaped: bool = False) -> str:
    """The line reads back as one row, in which no cell is a formula. With `escaped`, a terminal can show it safely."""
    texts = (spreadsheet_text(visible(cell) if escaped else cell) if isinstance(cell, str) else cell for cell in cells)
    line = io.StringIO()
    # The library quotes a line break only if its own line ending holds that character, and the default holds both.
    csv.writer(line, delimiter=separator).writerow(texts)
    return line.getvalue().removesuffix("\r\n") + "\n"
