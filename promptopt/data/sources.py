"""Which files or hub set the settings name, read as one table a split."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from promptopt.data.columns import find_column, name_key
from promptopt.data.examples import SPLIT_NAMES, split_of
from promptopt.data.files import SUFFIXES, entries, open_records
from promptopt.data.hub import is_saved, read_hub, read_saved
from promptopt.data.limits import check_length
from promptopt.data.nested import join_repeats, unnested
from promptopt.data.records import Reading
from promptopt.data.remarks import explained, listed
from promptopt.data.table import Table, collect
from promptopt.errors import UserError
from promptopt.settings import DataSettings, TaskSettings

SAMPLE = Path(__file__).with_name("sample.csv")
DEFAULT_SPLIT = "16-100"
Tables = Mapping[str, Table]


def read_source(data: DataSettings, task: TaskSettings, reading: Reading, given: Tables | None) -> tuple[Tables, bool]:
    """The tables in the order train, dev, test, and whether they are a hub set. `given` replaces the settings."""
    if unknown := sorted(set(given or ()) - set(SPLIT_NAMES)):
        raise UserError(f"The splits are train, dev and test, not {listed(unknown)}.")
    found, is_hub = _read_named(data, task, reading) if given is None else (given, False)
    tables: dict[str, Table] = {}
    for split, table in found.items():
        for index, row in enumerate(table.rows):
            check_length(table.place(index), sum(map(len, row)))
        table = join_repeats(unnested(table, reading.names, data.label, reading.remarks), data.label, reading.remarks)
        parts = _by_split_column(table, reading)
        tables[split] = parts.get(split, table)
        if split == "train" and split in parts:
            tables = parts | tables  # a file that is named for a split beats the training file's part
    return {split: tables[split] for split in SPLIT_NAMES if split in tables}, is_hub


def expand(name: str) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for Excel's `~$book.xlsx`)


def _by_split_column(table: Table, reading: Reading) -> dict[str, Table]:
    """The parts of a table that has a column which assigns its rows to splits. Empty for any other table."""
    for column in (each for each in table.columns if each not in [find_column(table, name) for name in reading.names]):
        is_named = name_key(column).rpartition(" ")[2] in ("split", "set", "subset", "dataset", "partition", "fold")
        if is_named and len(set(splits := list(map(split_of, table.cells(column)))) - {None}) > 1:
            parts = {}
            for split in set(splits):
                kept = [at for at, each in enumerate(splits) if each == split]
                rows, numbers = [table.rows[at] for at in kept], [table.numbers[at] for at in kept]
                parts[split or ""] = replace(table, source=f"{table.source} ({split})", rows=rows, numbers=numbers)
            if lost := parts.pop("", None):
                problem = f"{table.source}: left out the rows whose {column!r} is not train, dev or test"
                reading.remarks.warnings.append(f"{problem} ({table.unit} {listed(lost.numbers)})")
            return parts
    return {}


def _read_named(data: DataSettings, task: TaskSettings, reading: Reading) -> tuple[Tables, bool]:
    files = {split: name for split in SPLIT_NAMES if (name := getattr(data, split))}
    is_local, tables = files or data.dir or data.root, {}
    unused = {
        "data.split has no effect without data.root": data.split not in (None, DEFAULT_SPLIT) and not data.root,
        "data.root has no effect, because data.dir is set": data.root and data.dir,
        "data.hub has no effect, because local data is named": data.hub and is_local,
    }
    reading.remarks.warnings.extend(filter(unused.get, unused))
    if data.dir:
        tables = _read_folder(expand(data.dir), "data.dir", files, reading)
    elif data.root:
        if not task.folder:
            raise UserError(f"data.root is for the presets, and task={task.name} has no task.folder. Set data.dir.")
        folder = expand(data.root) / task.folder / (data.split or DEFAULT_SPLIT)
        tables = _read_folder(folder, "data.root and data.split", files, reading)
    elif not files and (name := data.hub or (task.hub and task.hub.id)):
        return read_hub(name, reading, data.seed if data.shots or not data.hub else None), True
    elif not files and task.name == "sample":
        tables = {"train": collect(open_records(SAMPLE, Reading()))}
    return tables | {split: _read_path(expand(name), f"data.{split}", reading) for split, name in files.items()}, False


def _read_folder(folder: Path, key: str, overridden: Mapping[str, str], reading: Reading) -> dict[str, Table]:
    if _existing(folder, key).is_file():
        raise UserError(f"{folder} is a file, not a folder. Set data.train={folder} instead.")
    with explained(f"Cannot read {folder}", f"Check {key}."):
        if is_saved(folder):
            return read_saved(folder, reading)
        held, tables = entries(folder), {}
    for split in (split for split in SPLIT_NAMES if split not in overridden):
        named = [each for each in held if each.stem.lower().removesuffix("_text") in SPLIT_NAMES[split]]
        matches = [each for each in named if each.suffix.lower() in SUFFIXES] or list(filter(Path.is_dir, named))
        if len(matches) > 1:
            raise UserError(f"There are several {split} files: {listed(list(map(str, matches)))}. Set data.{split}.")
        if matches:
            tables[split] = _read_path(matches[0], key, reading)
        elif near := [each.name for each in held if any(name in each.stem.lower() for name in SPLIT_NAMES[split])]:
            reading.remarks.warnings.append(f"{folder}: did not read {listed(near)}. To use one, set data.{split}.")
    return tables if tables or overridden else {"train": _read_path(folder, key, reading)}


def _read_path(path: Path, key: str, reading: Reading) -> Table:
    is_dataset = (_existing(path, key) / "state.json").is_file()
    return read_saved(path, reading)["train"] if is_dataset else collect(open_records(path, reading))


def _existing(path: Path, key: str) -> Path:
    with explained(f"Cannot read {path}", f"Check {key}. It takes a local path, so download any URL first."):
        if not path.exists():
            beside = listed([entry.name for entry in entries(path.parent)]) or "nothing"
            raise UserError(f"There is no such file or folder as {path}. Its folder holds {beside}. Check {key}.")
    return path
