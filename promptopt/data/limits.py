"""The largest data that is read. Anything larger is far likelier a wrong file than a few-shot task."""

import re

from promptopt.errors import UserError

MAX_FILE_BYTES = 250_000_000
MAX_ROWS = 1_000_000
MAX_ROW_CHARS = 1_000_000
MAX_CLASSES = 200
MAX_UNPACKED_BYTES = 1_000_000_000  # an xlsx or Parquet file of a legal size can unpack to many times that
_FIX = "Save a sample of its rows: a few thousand are plenty to learn a prompt."


def check_size(source: str, size: int, *, unpacked: bool = False) -> None:
    limit, verb = (MAX_UNPACKED_BYTES, "unpacks to") if unpacked else (MAX_FILE_BYTES, "is")
    if size > limit:
        raise UserError(f"{source} {verb} {size / 1e6:,.0f} MB, over the limit of {limit / 1e6:,.0f} MB. {_FIX}")


def check_rows(source: str, count: int) -> None:
    if count > MAX_ROWS:
        raise UserError(f"{source} has more rows than the limit of {MAX_ROWS:,}. {_FIX}")


def check_lines(source: str, content: bytes) -> None:
    """Refuse a text file with too many rows at once, where parsing them all would take half a minute."""
    if content.count(b"\n") >= MAX_ROWS and not content.lstrip().startswith((b"[", b"{\n", b"{\r")):
        is_json = content.lstrip().startswith(b"{")
        unquoted = content if is_json else re.sub(rb'"[^"]*"', b"x", content)
        filled = sum(1 for line in unquoted.split(b"\n") if line.strip(b" ,;\t\r\0"))
        check_rows(source, filled if is_json else filled - 1)


def check_length(place: str, length: int) -> None:
    if length > MAX_ROW_CHARS:
        raise UserError(f"{place} is longer than the limit of {MAX_ROW_CHARS:,} characters. Shorten or remove it.")
