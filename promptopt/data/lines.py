"""Bytes as numbered lines of text."""

import io
import re
from collections.abc import Iterator
from pathlib import Path

import chardet

from promptopt.data.limits import MAX_FILE_BYTES, check_rows, check_size
from promptopt.data.records import Reading
from promptopt.data.remarks import counted, quoted
from promptopt.errors import UserError

Line = tuple[int, str]
_UNDECODED = re.compile("[\udc80-\udcff]")
_FIX = "Set data.encoding to the file's encoding, such as cp1252, cp1250 or shift_jis, or save it as UTF-8."


def identify(content: bytes) -> chardet.DetectionDict:
    """The encoding and the media type. DOS tools end a file with Ctrl-Z, which is no part of it."""
    era, content = chardet.EncodingEra.MODERN_WEB, content.removesuffix(b"\x1a")
    return chardet.detect(content, encoding_era=era, max_bytes=MAX_FILE_BYTES, compat_names=False)


def decode_lines(stream: io.BufferedIOBase, source: str, found: str | None, reading: Reading) -> Iterator[Line]:
    """Each line ends in `\\n`, whatever the file uses. `found` is the encoding that `identify` gave."""
    # data.encoding covers all of a run's files at once, so it gives way to a file that is marked as Unicode.
    is_marked = str(found).startswith(("utf-8-sig", "utf-16", "utf-32"))
    encoding = found if is_marked else reading.encoding or ("utf-8" if found == "ascii" else found)
    if encoding is None:
        raise UserError(f"{source} is not a text file. If it is one, set data.encoding.")
    try:
        text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")  # type: ignore[type-var]
    except LookupError:
        raise UserError(f"data.encoding={encoding} is not a known encoding. {_FIX}") from None
    if not encoding.startswith("utf-8") and (is_marked or reading.encoding):
        reading.remarks.note(f"Read {source} as {encoding}")
    number, is_guess = 0, not (encoding.startswith("utf") or reading.encoding)
    try:
        for number, line in enumerate(iter(lambda: text.readline(MAX_FILE_BYTES), ""), 1):
            if not line.isascii() and _UNDECODED.search(line):
                raise UserError(f"{source}, line {number} is not valid {encoding}. {_FIX}")
            if is_guess and (sign := re.search(r".{0,15}[^\0-\x7f].{0,20}", line)):
                is_guess, guess = False, f"{source} is not UTF-8, and was read as {encoding}"
                reading.remarks.warn(f"{guess}. If {quoted(sign[0])} in line {number} looks wrong, set data.encoding.")
            # Files that were joined have a byte-order mark at each seam.
            yield number, line.lstrip("\ufeff").rstrip("\n\x1a") + "\n"
    except UnicodeError:
        raise UserError(f"{source}, at or after line {number + 1}, is not valid {encoding}. {_FIX}") from None
    finally:
        if not stream.closed:
            text.detach()  # otherwise the wrapper closes the stream, which may be standard input


def read_lines(path: Path, reading: Reading) -> list[str]:
    """Every line, empty ones too, since such files match each other line for line."""
    try:
        check_size(str(path), path.stat().st_size)
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    lines = decode_lines(io.BytesIO(content), str(path), identify(content)["encoding"], reading)
    texts = [text.strip() for _, text in lines]
    check_rows(str(path), len(texts))
    return texts


def matching_lines(path: Path, count: int, what: str, reading: Reading) -> list[str]:
    """One line for each of `count` things. Empty lines after those do not count."""
    lines = read_lines(path, reading)
    if len(lines) < count or any(lines[count:]):
        raise UserError(f"{path} has {counted(len(lines), 'line')}, but it needs one for each of the {count:,} {what}.")
    return lines[:count]
