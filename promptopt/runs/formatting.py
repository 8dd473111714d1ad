"""How prompts, scores and tables are written for people to read."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Container, Iterable, Mapping, Sequence

MISSING = "-"
# These scores are stored from 0 to 1, and shown in per cent.
SHARES = ("accuracy", "macro_f1", "micro_f1")
_SCORE_NAMES = {"macro_f1": "macro-F1", "token_f1": "token F1", "chrf": "chrF", "rouge_l": "ROUGE-L"}
_SCORE_NAMES |= {"micro_f1": "micro-F1", "bleu": "BLEU", "bertscore": "BERTScore"}
_UNPRINTABLE = {"Cc", "Cf", "Cs", "Zl", "Zp"}
# Emoji and several scripts need these two to be drawn correctly.
_JOINERS = "\u200c\u200d"


def visible(text: str) -> str:
    """Escape the characters that would move a terminal's cursor, reorder a line or not show at all."""
    return "".join(
        char.encode("unicode_escape").decode()
        if unicodedata.category(char) in _UNPRINTABLE and char not in _JOINERS
        else char
        for char in text
    )


def quoted(prompt: str) -> str:
    """A prompt as a string literal, so that spaces at its ends show."""
    return '"' + visible(prompt.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def assignments(overrides: Mapping[str, str]) -> str:
    return visible(" ".join(f"{key}={value}" for key, value in overrides.items()))


def spreadsheet_text(cell: str) -> str:
    """Keep a spreadsheet from running a cell as a formula. A signed number is harmless, and stays one."""
    is_number = re.fullmatch(r"[+-]\d+(\.\d*)?([eE][+-]?\d+)?", cell)
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) and not is_number else cell


def csv_line(cells: Iterable[object], separator: str = ",") -> str:
    """The line reads back as one row, in which no cell is a formula."""
    texts = (spreadsheet_text(cell) if isinstance(cell, str) else cell for cell in cells)
    line = io.StringIO()
    # The library quotes a line break only if its own line ending holds that character, and the default holds both.
    csv.writer(line, delimiter=separator).writerow(texts)
    return line.getvalue().removesuffix("\r\n") + "\n"


def percent(share: float | None) -> str:
    return MISSING if share is None else f"{100 * share:.1f}"


def score_name(name: str) -> str:
    return _SCORE_NAMES.get(name, name.replace("_", " "))


def decimals(name: str, values: Sequence[float]) -> int:
    """A custom reward may have any scale, and gets four digits. Every other score reads well with one decimal."""
    largest = max(map(abs, values), default=0.0)
    return max(0, 3 - math.floor(math.log10(largest))) if name == "reward" and largest > 1e-12 else 1


def score_text(name: str, value: float | None, like: float | None = None) -> str:
    """Numbers that stand together take their decimals from the same one, `like`."""
    if value is None or name in SHARES:
        return percent(value)
    return f"{value:z.{decimals(name, [like or value])}f}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def aligned(rows: Sequence[Sequence[str]], left: Container[int] = (0,)) -> str:
    """A table whose `left` columns are flush left and whose others are flush right."""
    rows = [list(map(visible, row)) for row in rows]
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        gaps = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = [cell + gaps[i] if i in left else gaps[i] + cell for i, cell in enumerate(row)]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def _width(text: str) -> int:
    """Terminal cells: two for a Chinese character or an emoji, none for an accent."""
    spacing = (char for char in text if not unicodedata.combining(char))
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in spacing)
