"""A cell of any type as text, and what a column of cells looks like."""

import ast
import datetime
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

_NUMBER = re.compile(r"\s*[-+]?\d[\d.,:/T -]*")
_SURROGATE = re.compile("[\ud800-\udfff]")
# Scripts written without spaces: Thai, kana and Han.
_UNSPACED = re.compile("[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]")


def cell_text(value: object) -> str:
    """Missing values are empty. The text `NA` is not missing."""
    if isinstance(value, str):
        return whole_characters(str.replace(value, "\r\n", "\n"))
    if hasattr(value, "tolist"):
        return cell_text(value.tolist())
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return "" if value != value else str(int(value) if value.is_integer() else value)
    if isinstance(value, bytes):
        return cell_text(value.decode(errors="replace"))
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if is_nested(value):
        return json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
    return str(value)


def parsed(value: object) -> Any:
    """A list or an object that JSON, Python or NumPy printed, as itself. Any other value is returned as it is."""
    if not isinstance(value, str) or value.strip()[:1] + value.strip()[-1:] not in ("[]", "{}", "()"):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        literal = ast.literal_eval(re.sub(r"(?<=['\"])\s+(?=['\"])", ", ", value.strip()))  # NumPy prints no commas
        return list(literal) if isinstance(literal, tuple | set) else literal if is_nested(literal) else value
    return value


def whole_characters(text: str) -> str:
    """Half an emoji, left where a text was cut, can be neither tokenized nor written to a file."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def is_nested(value: object) -> bool:
    return isinstance(value, list | tuple | set | Mapping) or getattr(value, "ndim", 0) > 0


def is_number(text: str) -> bool:
    """Dates and times count too: like numbers, they are neither prose nor column names."""
    return _NUMBER.fullmatch(text) is not None


def word_count(text: str) -> float:
    text = text[:500]
    return 0 if is_number(text) else len(text.split()) + len(_UNSPACED.findall(text)) / 2


def mean_words(cells: Sequence[str]) -> float:
    counts = [word_count(cell) for cell in cells if cell.strip()]
    return sum(counts) / len(counts) if counts else 0


def tally(cells: Sequence[str]) -> Counter[str]:
    return Counter(cell.strip().casefold() for cell in cells if cell.strip())


def is_categorical(cells: Sequence[str]) -> bool:
    """Whether the cells are short and most of them repeat, as labels do."""
    counts = tally(cells)
    repeated = sum(count for count in counts.values() if count > 1)
    return repeated > 0 and 2 * repeated >= counts.total() and mean_words(list(counts)) <= 5
