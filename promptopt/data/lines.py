"""Bytes as numbered lines of text."""

import io
import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import chardet
from chardet.registry import get_candidates

from promptopt.data.limits import MAX_FILE_BYTES, check_rows, check_size
from promptopt.data.records import Reading
from promptopt.data.remarks import counted, explained, quoted
from promptopt.errors import UserError

Line = tuple[int, str]
_FIX = "Set data.encoding to the file's encoding, such as cp1252, cp1250 or shift_jis, or save it as UTF-8."
_ENCODINGS = [*(each.name for each in get_candidates(chardet.EncodingEra.MODERN_WEB)), "mac-roman"]
# Text in Cyrillic, Greek, Hebrew, Arabic or Thai has whole words beyond ASCII.
_WITHOUT_OTHER_ALPHABETS = [each for each in _ENCODINGS if not re.fullmatch(r"cp125[1356]|cp874|koi8.*|tis.*", each)]
# A curly quote or a dash, or an accented letter within a word, as UTF-8 spells them.
_UTF8_LATIN = re.compile(rb"\xe2\x80[\x93-\xa6]|[a-z]\xc3[\xa0-\xbf]")


def identify(content: bytes) -> chardet.DetectionDict:
    """The encoding and the media type. DOS tools end a file with Ctrl-Z, which is no part of it."""
    ranked = chardet.detect_all(
        content.removesuffix(b"\x1a"),
        ignore_threshold=True,
        include_encodings=_ENCODINGS if re.search(rb"[\x80-\xff]{3}", content) else _WITHOUT_OTHER_ALPHABETS,
        max_bytes=MAX_FILE_BYTES,
        compat_names=False,
    )
    # A few accents say little, and cp1252 is by far the commonest, so another encoding must lead it clearly.
    found = max(ranked, key=lambda x: 1.5 * x["confidence"] + 0.03 if x["encoding"] == "cp1252" else x["confidence"])
    # UTF-8 with a few foreign lines is not guessed at. Reading it stops at the first of them.
    is_mixed = str(found["encoding"]).startswith(("cp125", "mac")) and _UTF8_LATIN.search(content)
    return {**found, "encoding": "utf-8"} if is_mixed else found


def decode_lines(stream: BinaryIO, source: str, found: str | None, reading: Reading) -> Iterator[Line]:
    """Each line ends in `\\n`, whatever the file uses. `found` is the encoding that `identify` gave."""
    # data.encoding covers all of a run's files at once, so it gives way to a file that is marked as Unicode.
    named = None if str(found).startswith(("utf-8-sig", "utf-16", "utf-32")) else reading.encoding
    if not (encoding := named or found):
        raise UserError(f"{source} is not a text file. If it is one, set data.encoding.")
    if (named or encoding.startswith("utf")) and not encoding.startswith("utf-8"):
        reading.remarks.notes.append(f"Read {source} as {encoding}")
    # A stream whose start is all ASCII gets its encoding from its first line that is not.
    is_open, is_told = not named and encoding == "ascii", bool(named)
    with explained(f"{source} cannot be read as {encoding}", _FIX), ExitStack() as stack:
        text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
        stack.callback(lambda: stream.closed or text.detach())  # the stream may be standard input, so it stays open
        for number, line in enumerate(iter(lambda: text.readline(MAX_FILE_BYTES), ""), 1):
            if not line.isascii():
                if is_open:
                    raw = line.encode("ascii", "surrogateescape")
                    encoding = encoding if is_told else str(identify(raw)["encoding"] or "utf-8")
                    line = raw.decode(encoding, "surrogateescape")
                if re.search("[\udc80-\udcff]", line):
                    raise UserError(f"{source}, line {number} is not valid {encoding}. {_FIX}")
                if not (is_told or encoding.startswith("utf")):
                    sign = quoted(re.findall(r".{0,15}[^\0-\x7f].{0,20}", line)[0])
                    check = f"If {sign} in line {number} looks wrong, set data.encoding."
                    reading.remarks.warnings.append(f"{source} is not UTF-8, and was read as {encoding}. {check}")
                is_told = True
            yield number, line.lstrip("\ufeff").rstrip("\n\x1a") + "\n"  # joined files have a mark at each seam


def read_lines(path: Path, reading: Reading) -> list[str]:
    """Every line, empty ones too, since such files match each other line for line."""
    with explained(f"Cannot read {path}", "Check the file and its name."):
        check_size(str(path), path.stat().st_size)
        content = path.read_bytes()
    lines = list(decode_lines(io.BytesIO(content), str(path), identify(content)["encoding"], reading))
    check_rows(str(path), len(lines))
    return [text.strip() for _, text in lines]


def matching_lines(path: Path, count: int, what: str, reading: Reading) -> list[str]:
    """One line for each of `count` things. Empty lines after those do not count."""
    lines = read_lines(path, reading)
    if len(lines) < count or any(lines[count:]):
        raise UserError(f"{path} has {counted(len(lines), 'line')}, but it needs one for each of the {count:,} {what}.")
    return lines[:count]
