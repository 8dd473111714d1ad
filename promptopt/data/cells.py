"""A cell of any type as text, and what a column of cells looks like."""

import ast
import datetime
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any


def cell_text(value: object) -> str:
    """Missing values are empty. The text `NA` is not missing."""
    if isinstance(value, str):
        text = str.replace(value, "\r\n", "\n") if "\r" in value else str.__str__(value)
        # Half an emoji, left where a text was cut, can be neither tokenized nor written to a file.
        return text if text.isascii() else re.sub("[\ud800-\udfff]", "\ufffd", text)
    if hasattr(value, "tolist"):
        return cell_text(value.tolist())
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return ""
    if isinstance(value, float):
        return "" if value != value else str(int(value) if value.is_integer() else value)
    if isinstance(value, bytes):
        return cell_text(value.decode(errors="replace"))
    if isinstance(value, bool) or is_nested(value):
        return cell_text(json.dumps(value, ensure_ascii=False, default=str, skipkeys=True))
    return str(value).removesuffix(" 00:00:00") if isinstance(value, datetime.datetime) else str(value)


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


def is_nested(value: object) -> bool:
    return isinstance(value, list | tuple | set | Mapping) or getattr(value, "ndim", 0) > 0


def is_number(text: str) -> bool:
    """Dates and times count too: like numbers, they are neither prose nor column names."""
    return re.fullmatch(r"\s*[-+]?\d[\d.,:/T -]*([AP]M|Z)?", text) is not None


def mean_words(cells: Sequence[str]) -> float:
    """Thai, kana and Han are written without spaces, so two of their characters count as a word."""
    texts = [cell[:500] for cell in cells if cell.strip()]
    words = " ".join(text for text in texts if not is_number(text))
    unspaced = re.findall("[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]", words)
    return (len(words.split()) + len(unspaced) / 2) / max(len(texts), 1)


def tally(cells: Sequence[str]) -> Counter[str]:
    return Counter(cell.strip().casefold() for cell in cells if cell.strip())


def is_categorical(cells: Sequence[str]) -> bool:
    """Whether the cells are short and most of them repeat, as labels do."""
    counts = tally(cells)
    repeated = sum(count for count in counts.values() if count > 1)
    return repeated > 0 and 2 * repeated >= counts.total() and mean_words(list(counts)) <= 5
