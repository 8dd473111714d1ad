"""Bytes to lines of text, in one pass, so that pipes are read like files."""

import codecs
import io
import re
from collections.abc import Iterator

from promptopt.data.limits import MAX_FILE_BYTES, MAX_ROW_CHARS, check_length, check_size
from promptopt.data.records import Reading
from promptopt.data.remarks import quoted
from promptopt.errors import UserError

Line = tuple[int, str]

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_UNDECODED = re.compile("[\udc80-\udcff]")
# In cp1252, `É…` and `ß“` happen to be valid UTF-8, for letters that never follow a Latin one.
_BY_CHANCE = re.compile("[A-Z][\u0240-\u027f]|[a-z][\u07c0-\u07ff]")
_CONTROLS = re.compile("[\x01-\x08\x0e-\x19]")
# Any bytes decode as cp1252, so look for what other encodings turn into and Western text does not have.
_NOT_WESTERN = re.compile(
    r"""
      \ufffd                                   # one of the five unassigned bytes
    | [À-ÿ¡-¿ƒˆ˜‚„†‡‰ŠŒŽšœžŸ]{4}               # Cyrillic, Greek, Arabic and East Asian words
    | (?<![A-Za-z])[À-ÿ]{3}(?![A-Za-z])
    | [a-z][À-ÖØ-ÞŠŒŽŸ]                        # Mac Roman's accents and quotes
    | [A-Za-z][¡-¬¯-³µ¶¸-¿ˆ˜‚„†‡‰][a-z]        # Central European and DOS letters
    | [a-z][ƒ‚ˆ˜] | ƒ[A-Za-z]ƒ
    | [ÂÃ][¡-¿] | â€ | ðŸ                      # UTF-8 with a damaged byte elsewhere in the line
    """,
    re.VERBOSE,
)
_JSON_DOCUMENT = re.compile(r'\ufeff?\s*(\[\s*[{\["]|\{\s*")')


def decode_lines(stream: io.BufferedReader, source: str, reading: Reading) -> Iterator[Line]:
    """Numbered lines, each ending in `\\n` whatever the file uses."""
    encoding = _encoding(stream.peek(4096)[:4096], reading.encoding)
    try:
        text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
    except LookupError:
        raise UserError(
            f"data.encoding={encoding} is not a known encoding. Examples: utf-8, cp1252, cp1251, shift_jis."
        ) from None
    number, warned = 0, False
    try:
        while line := text.readline(MAX_ROW_CHARS + 1):
            number += 1
            if len(line) > MAX_ROW_CHARS and not line.endswith("\n"):
                # Minified JSON is one long line of many rows.
                if number > 1 or not _JSON_DOCUMENT.match(line):
                    check_length(f"{source}, line {number}", len(line))
                line += text.readline(MAX_FILE_BYTES)
                check_size(source, len(line))
            if number <= 20 and len(_CONTROLS.findall(line, 0, 1000)) > 4:
                raise UserError(f"{source} is not a text file: line {number} holds binary data.")
            if not line.isascii() and (_UNDECODED.search(line) or (warned and _BY_CHANCE.search(line))):
                if reading.encoding or encoding != "utf-8":
                    raise UserError(_wrong_encoding(f"{source}, line {number}", encoding))
                line = _as_cp1252(line, f"{source}, line {number}")
                if not warned:
                    warned = True
                    reading.remarks.warnings.append(
                        f"{source}, line {number} is not UTF-8, so it was read as cp1252 (Windows): "
                        f"{_excerpt(line)}. If that looks wrong, set data.encoding."
                    )
            # Joined files have a mark at each seam, and DOS tools end with Ctrl-Z.
            yield number, line.lstrip("\ufeff").rstrip("\n\x1a") + "\n"
    except UnicodeError:
        raise UserError(_wrong_encoding(f"{source}, at or after line {number + 1},", encoding)) from None
    finally:
        # The stream is the caller's, and may be standard input.
        if not stream.closed:
            text.detach()


def _encoding(head: bytes, named: str | None) -> str:
    # A mark beats data.encoding, which covers all of a run's files at once.
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if named and named.lower().replace("-", "") != "utf16":
        return named
    even, odd = head[0::2].count(0), head[1::2].count(0)
    # In UTF-16 without a mark, every other byte of ASCII is zero.
    if max(even, odd) > max(len(head) / 50, 2, 10 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    return named or "utf-8"


def _as_cp1252(line: str, place: str) -> str:
    western = line.encode(errors="surrogateescape").decode("cp1252", errors="replace")
    if odd := _NOT_WESTERN.search(western):
        raise UserError(
            f"{place} is not UTF-8, and as cp1252 it reads {_excerpt(western, odd.start())}. Save the file "
            "as UTF-8, or set data.encoding: for example cp1252, cp1250, cp1251, mac_roman, gbk or shift_jis."
        )
    return western


def _excerpt(line: str, position: int | None = None) -> str:
    if position is None:
        position = next(index for index, character in enumerate(line) if not character.isascii())
    return quoted(line[max(position - 15, 0) : position + 20].strip())


def _wrong_encoding(place: str, encoding: str) -> str:
    return f"{place} is not valid {encoding}. Set data.encoding to the file's encoding, or save it as UTF-8."
