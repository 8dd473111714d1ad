"""Which files or hub set the settings name, read as one table a split."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from promptopt.data.columns import find_column
from promptopt.data.files import SUFFIXES, open_records
from promptopt.data.folders import entries, read_class_folders, read_parallel_files
from promptopt.data.hub import is_saved, read_hub, read_saved
from promptopt.data.limits import check_length
from promptopt.data.names import SPLIT_NAMES, name_key, split_of
from promptopt.data.nested import unnested
from promptopt.data.records import Reading
from promptopt.data.remarks import counted, explained, listed
from promptopt.data.table import Table, collect
from promptopt.errors import UserError
from promptopt.settings import DataSettings, TaskSettings

SAMPLE = Path(__file__).with_name("sample.csv")
DEFAULT_SPLIT = "16-100"


def read_source(
    data: DataSettings, task: TaskSettings, reading: Reading, given: Mapping[str, Table] | None = None
) -> tuple[Mapping[str, Table], bool]:
    """The tables in the order train, dev, test, and whether they are a hub set. `given` replaces the settings."""
    if unknown := sorted(set(given or ()) - set(SPLIT_NAMES)):
        raise UserError(f"The splits are train, dev and test, not {listed(unknown)}.")
    found, is_hub = _read_named(data, task, reading) if given is None else (given, False)
    tables: dict[str, Table] = {}
    for split in filter(found.__contains__, SPLIT_NAMES):
        table = unnested(found[split], reading.names, data.label, reading.remarks)
        for index, row in enumerate(table.rows):
            check_length(table.place(index), sum(map(len, row)))
        parts = _by_split_column(table, reading)
        wanted = {
            name: part for name, part in parts.items() if name == split or (split == "train" and name not in found)
        }
        tables |= wanted if split in parts else {split: table}
    return {split: tables[split] for split in SPLIT_NAMES if split in tables}, is_hub


def expand(name: str) -> Path:
    # Path.expanduser raises for names such as Excel's `~$book.xlsx`.
    return Path(os.path.expanduser(name))  # noqa: PTH111


def _by_split_column(table: Table, reading: Reading) -> dict[str, Table]:
    """The parts of a table that has a column which assigns its rows to splits. Empty for any other table."""
    asked = {find_column(table, name) for name in reading.names}
    for column in (each for each in table.columns if each not in asked):
        is_named = name_key(column).rpartition(" ")[2] in ("split", "set", "subset", "dataset", "partition", "fold")
        splits = list(map(split_of, table.cells(column))) if is_named else []
        if len(set(splits) - {None}) > 1:
            rows = {split: [at for at, each in enumerate(splits) if each == split] for split in set(splits)}
            if lost := table.only(rows.pop(None, [])).numbers:
                which = f"{counted(len(lost), 'row')} whose {column!r} is not train, dev or test"
                reading.remarks.warn(f"{table.source}: left out {which} ({table.unit} {listed(lost)})")
            return {
                str(split): replace(table.only(at), source=f"{table.source} ({split})") for split, at in rows.items()
            }
    return {}


def _read_named(data: DataSettings, task: TaskSettings, reading: Reading) -> tuple[Mapping[str, Table], bool]:
    files = {split: name for split in SPLIT_NAMES if (name := getattr(data, split))}
    if data.split not in (None, DEFAULT_SPLIT) and not data.root:
        reading.remarks.warn(f"data.split={data.split} has no effect without data.root")
    tables: dict[str, Table] = {}
    if data.dir:
        tables = _read_folder(expand(data.dir), "data.dir", files, reading)
        reading.remarks.warnings.extend(["data.root has no effect, because data.dir is set"] if data.root else [])
    elif data.root:
        if not task.folder:
            raise UserError(f"data.root is for the presets, and task={task.name} has no task.folder. Set data.dir.")
        folder = expand(data.root) / task.folder / (data.split or DEFAULT_SPLIT)
        tables = _read_folder(folder, "data.root and data.split", files, reading)
    elif not files and (name := data.hub or (task.hub and task.hub.id)):
        return read_hub(name, reading, data.seed if data.shots or not data.hub else None), True
    elif not files and task.name == "sample":
        tables = {"train": collect(open_records(SAMPLE, Reading()))}
    if data.hub:
        reading.remarks.warn(f"data.hub={data.hub} has no effect, because local data is named")
    return tables | {split: _read_path(name, f"data.{split}", reading) for split, name in files.items()}, False


def _read_folder(folder: Path, key: str, overridden: Mapping[str, str], reading: Reading) -> dict[str, Table]:
    if os.path.isfile(folder):  # noqa: PTH113 (unlike Path's, it never raises)
        raise UserError(f"{folder} is a file, not a folder. Set data.train={folder} instead.")
    with explained(f"Cannot read the folder {folder}", f"{_neighbours(folder)}Check {key}."):
        if is_saved(folder):
            return read_saved(folder, reading)
        held = entries(folder)
    tables, unread = {}, []
    for split in (split for split in SPLIT_NAMES if split not in overridden):
        named = [entry for entry in held if split_of(entry.stem.removesuffix("_text")) == split]
        named = [entry for entry in named if entry.stem.lower() in SPLIT_NAMES[split]] or named
        matches = [each for each in named if each.suffix.lower() in SUFFIXES] or list(filter(Path.is_dir, named))
        if len(matches) > 1:
            raise UserError(
                f"{folder} has several {split} files: {listed([each.name for each in matches])}. Set data.{split}."
            )
        if matches:
            tables[split] = _read_path(str(matches[0]), "data.dir", reading)
        elif near := [each.name for each in held if any(name in each.stem.lower() for name in SPLIT_NAMES[split])]:
            unread.append(f"{folder}: did not read {listed(near)}. To use one, set data.{split}.")
    if not tables and not overridden:
        if not unread and (records := read_class_folders(folder, reading)):
            return {"train": collect(records)}
        fix = "Set data.train to a file or to a folder of class folders, or data.hub to a folder in the hub's layout."
        raise UserError(
            f"{folder} has no file named train. It holds {listed([each.name for each in held]) or 'nothing'}. {fix}"
        )
    reading.remarks.warnings.extend(unread)
    return tables


def _read_path(name: str, key: str, reading: Reading) -> Table:
    if not os.path.exists(path := expand(name)):  # noqa: PTH110
        hint = "Download it first, or set data.hub to a hub id." if "://" in name else _neighbours(path)
        raise UserError(f"{key}={name}: there is no such file. {hint}".strip())
    if (path / "state.json").is_file():
        return read_saved(path, reading)["train"]
    return collect(read_parallel_files(path, reading) or open_records(path, reading))


def _neighbours(path: Path) -> str:
    try:
        return f"{path.parent.resolve()} holds {listed([entry.name for entry in entries(path.parent)]) or 'nothing'}. "
    except (OSError, ValueError):
        return ""
