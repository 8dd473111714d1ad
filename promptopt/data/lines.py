"""Bytes as numbered lines of text."""

import io
import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import chardet

from promptopt.data.limits import MAX_FILE_BYTES, check_rows, check_size
from promptopt.data.records import Reading
from promptopt.data.remarks import counted, explained, quoted
from promptopt.errors import UserError

Line = tuple[int, str]
_FIX = "Set data.encoding to the file's encoding, such as cp1252, cp1250 or shift_jis, or save it as UTF-8."


def identify(content: bytes) -> chardet.DetectionDict:
    """The encoding and the media type. DOS tools end a file with Ctrl-Z, which is no part of it."""
    era, content = chardet.EncodingEra.MODERN_WEB, content.removesuffix(b"\x1a")
    return chardet.detect(content, encoding_era=era, max_bytes=MAX_FILE_BYTES, compat_names=False)


def decode_lines(stream: BinaryIO, source: str, found: str | None, reading: Reading) -> Iterator[Line]:
    """Each line ends in `\\n`, whatever the file uses. `found` is the encoding that `identify` gave."""
    # data.encoding covers all of a run's files at once, so it gives way to a file that is marked as Unicode.
    named = None if str(found).startswith(("utf-8-sig", "utf-16", "utf-32")) else reading.encoding
    if not (encoding := named or ("utf-8" if found == "ascii" else found)):
        raise UserError(f"{source} is not a text file. If it is one, set data.encoding.")
    is_guess = not (named or encoding.startswith("utf"))
    if not (is_guess or encoding.startswith("utf-8")):
        reading.remarks.notes.append(f"Read {source} as {encoding}")
    with explained(f"{source} cannot be read as {encoding}", _FIX), ExitStack() as stack:
        text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
        stack.callback(lambda: stream.closed or text.detach())  # the stream may be standard input, so it stays open
        for number, line in enumerate(iter(lambda: text.readline(MAX_FILE_BYTES), ""), 1):
            if not line.isascii() and re.search("[\udc80-\udcff]", line):
                raise UserError(f"{source}, line {number} is not valid {encoding}. {_FIX}")
            if is_guess and (sign := re.search(r".{0,15}[^\0-\x7f].{0,20}", line)):
                is_guess, check = False, f"If {quoted(sign[0])} in line {number} looks wrong, set data.encoding."
                reading.remarks.warnings.append(f"{source} is not UTF-8, and was read as {encoding}. {check}")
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
