"""Rows that are spread over several files: a folder for each class, or texts and labels side by side."""

from pathlib import Path

from promptopt.data.lines import matching_lines, read_lines
from promptopt.data.names import split_of
from promptopt.data.records import Reading, Records
from promptopt.data.remarks import listed


def entries(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX")))


def read_class_folders(folder: Path, reading: Reading) -> Records | None:
    """A row for each text file, labelled by the folder that it is in. None if `folder` is not laid out so."""
    classes = [entry for entry in entries(folder) if entry.is_dir()]
    paths = [path for each in classes for path in entries(each)]
    texts = [path for path in paths if path.is_file() and path.suffix.lower() in ("", ".txt", ".text", ".md", ".eml")]
    if 2 * len(texts) <= len(paths) or any(split_of(each.name) == "train" for each in classes):
        return None
    if others := sorted(str(path.relative_to(folder)) for path in set(paths) - set(texts)):
        reading.remarks.warn(f"{folder}: read only the text files, and not {listed(others)}")
    names = ((f"{path.parent.name}/{path.name}", "\n".join(read_lines(path, reading)).strip(), path) for path in texts)
    rows = ((name, {"file": name, "text": text, "label": path.parent.name}) for name, text, path in names)
    return Records(str(folder), ["file", "text", "label"], rows, unit="file")


def read_parallel_files(path: Path, reading: Reading) -> Records | None:
    """X_text.txt with X_labels.txt, line for line, and the class names in mapping.txt. None for any other file."""
    beside, mapping = path.parent / path.name.replace("_text.", "_labels."), path.parent / "mapping.txt"
    if beside == path or path.suffix != ".txt" or not beside.is_file():
        return None
    texts = "\n".join(read_lines(path, reading)).rstrip().split("\n")
    labels = matching_lines(beside, len(texts), f"lines of {path.name}", reading)
    pairs = (line.split(maxsplit=1) for line in (read_lines(mapping, reading) if mapping.is_file() else ()))
    names = {pair[0]: pair[-1] for pair in pairs if pair}
    rows = ({"text": text, "label": names.get(label, label)} for text, label in zip(texts, labels, strict=True))
    return Records(str(path), ["text", "label"], enumerate(rows, 1), unit="line")
