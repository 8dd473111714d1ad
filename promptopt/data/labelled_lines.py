"""Lines that hold a text with its label at one end, such as `__label__billing text` and `text@billing`."""

import re
from collections.abc import Iterator, Sequence

from promptopt.data.cells import is_categorical, tally
from promptopt.data.csv_rows import unquoted
from promptopt.data.header import Row
from promptopt.data.lines import Line
from promptopt.data.records import Records
from promptopt.data.remarks import quoted
from promptopt.errors import UserError

_FASTTEXT = re.compile(r"(?<!\S)__label__(\S+)(?: , )?")
# For each unusual separator, what a label beside it looks like. Any first word would do for a space, so it gets less.
_LABEL_BESIDE = dict.fromkeys(("@", ":::", "::", "~", "^", "#", " - ", ":"), r"\w[\w ./:&+-]{0,30}")
_LABEL_BESIDE = {" ": r"[-+]?\d+|[A-Z_]{2,}(:\w+)?|\w+:\w+", **_LABEL_BESIDE}


def read_fasttext(sample: Sequence[str], lines: Iterator[Line], source: str) -> Records | None:
    """None unless most lines have a `__label__`."""
    if 2 * sum(1 for text in sample if _FASTTEXT.search(text)) <= len(sample):
        return None
    parts = ((number, _FASTTEXT.sub("", text).strip(), _FASTTEXT.findall(text)) for number, text in lines)
    rows = (
        (n, {"text": text, "label": tags if tags[1:] else "".join(tags)}) for n, text, tags in parts if text or tags
    )
    return Records(source, ["text", "label"], rows, unit="line")


def split_at_label(sample: Sequence[str], lines: Iterator[Line], separator: str) -> Iterator[Row] | None:
    """Splits once, at the end where the labels are, since the text may hold the separator too. None for a CSV."""
    counts = sorted(text.count(separator) for text in sample) or [0]
    usual = counts[len(counts) // 2]
    if usual == 0 or (len(separator) == 1 and separator != " " and (usual > 1 or counts[0] == 0)):
        return None
    first, last = _ends(sample, separator)
    split = str.split if separator == " " or len(tally(first)) <= len(tally(last)) else str.rsplit
    most = 1 if usual == 1 or separator == " " else -1
    return (Row(n, [unquoted(cell.strip()) for cell in split(text.strip(), separator, most)]) for n, text in lines)


def check_separator(sample: Sequence[str], source: str) -> None:
    """Stops at a file whose labels stand beside a separator that is never guessed."""
    for separator, shape in _LABEL_BESIDE.items():
        for labels in _ends(sample, separator)[: 1 if separator == " " else 2]:
            fitting = sum(1 for label in labels if re.fullmatch(shape, label.strip()))
            if fitting > 0.8 * len(sample) and is_categorical(labels):
                value = "space" if separator == " " else f"'{separator}'"
                problem = f"{source} looks like lines of a text and a label with {separator!r} between them"
                raise UserError(f"{problem}, such as {quoted(sample[0], 80)}. Set data.separator={value}.")


def _ends(sample: Sequence[str], separator: str) -> tuple[list[str], list[str]]:
    parts = [text.split(separator) for text in sample if separator in text]
    return [each[0] for each in parts], [each[-1] for each in parts]
