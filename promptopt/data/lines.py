"""Files of one text a line, and the folder of them that holds a style's splits."""

from collections.abc import Mapping
from pathlib import Path

from promptopt.data.decoding import decode_lines
from promptopt.data.examples import Example
from promptopt.data.hub import SPLIT_NAMES
from promptopt.data.limits import check_rows, check_size
from promptopt.data.records import Reading
from promptopt.data.remarks import counted
from promptopt.errors import UserError


def read_lines(path: Path, reading: Reading) -> list[str]:
    """Every line, empty ones too, since such files match each other line for line."""
    try:
        check_size(str(path), path.stat().st_size)
        with path.open("rb") as stream:
            lines = [text.strip() for _, text in decode_lines(stream, str(path), reading)]
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    check_rows(str(path), len(lines))
    return lines


def matching_lines(path: Path, count: int, what: str, reading: Reading) -> list[str]:
    """One line for each of `count` things. Empty lines after those do not count."""
    lines = read_lines(path, reading)
    if len(lines) < count or any(lines[count:]):
        raise UserError(f"{path} has {counted(len(lines), 'line')}, but it needs one for each of the {count:,} {what}.")
    return lines[:count]


def style_files(folder: Path) -> dict[str, dict[str, Path]]:
    """By split and style, the files named STYLE.SPLIT.txt."""
    found: dict[str, dict[str, Path]] = {}
    for split, names in SPLIT_NAMES.items():
        for path in sorted(path for name in names for path in folder.glob(f"[!.]*.{name}.txt")):
            found.setdefault(split, {})[path.name.rsplit(".", 2)[0]] = path
    return found


def read_styles(files: Mapping[str, Path], reading: Reading) -> list[Example]:
    """Labelled by style, with any rewrites from STYLE.SPLIT.reference.txt."""
    examples = []
    for style, path in files.items():
        texts, beside = read_lines(path, reading), path.with_suffix(".reference.txt")
        while texts and not texts[-1]:
            texts.pop()
        rewrites = [""] * len(texts)
        if beside.is_file():
            rewrites = matching_lines(beside, len(texts), f"lines of {path.name}", reading)
        examples += [Example({"text": text}, style, each) for text, each in zip(texts, rewrites, strict=True) if text]
    return examples
