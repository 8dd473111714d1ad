"""Which files or hub set the settings name, read as one table a split."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from promptopt.data.files import SUFFIXES, open_records
from promptopt.data.hub import SPLIT_NAMES, is_saved, read_hub, read_saved
from promptopt.data.records import Reading
from promptopt.data.remarks import listed
from promptopt.data.table import Table, collect
from promptopt.errors import UserError
from promptopt.settings import DataSettings, TaskSettings

SAMPLE = Path(__file__).with_name("sample.csv")
DEFAULT_SPLIT = "16-100"


@dataclass(frozen=True)
class Source:
    tables: Mapping[str, Table]
    is_hub: bool = False


def read_source(data: DataSettings, task: TaskSettings, reading: Reading) -> Source:
    files = {split: name for split in SPLIT_NAMES if (name := getattr(data, split))}
    if data.split not in (None, DEFAULT_SPLIT) and not data.root:
        reading.remarks.warnings.append(f"data.split={data.split} has no effect without data.root")
    if data.dir and data.root:
        reading.remarks.warnings.append("data.root has no effect, because data.dir is set")
    tables: dict[str, Table] = {}
    is_hub = False
    if folder := _folder(data, task):
        tables = _read_folder(folder, files, reading)
    elif data.hub and not files:
        tables, is_hub = read_hub(data.hub, reading, data.seed if data.shots else None), True
    elif task.hub and not files:
        tables, is_hub = read_hub(task.hub.id, reading, data.seed), True
    elif task.name == "sample" and not files:
        tables = {"train": collect(open_records(SAMPLE, Reading()))}
    if data.hub and not is_hub:
        reading.remarks.warnings.append(f"data.hub={data.hub} has no effect, because local data is named")
    for split, name in files.items():
        tables[split] = _read_file(name, f"data.{split}", reading)
    return Source(tables, is_hub)


def _folder(data: DataSettings, task: TaskSettings) -> Path | None:
    if data.dir:
        folder = expand(data.dir)
        if os.path.isfile(folder):  # noqa: PTH113 (unlike Path's, it never raises)
            raise UserError(f"data.dir={data.dir} is a file, not a folder. Set data.train={data.dir} instead.")
        fix = "data.dir"
    elif data.root:
        if not task.folder:
            raise UserError(
                f"data.root is for the presets, and task={task.name} has no folder under it. "
                "Set data.dir or data.train instead, or set task.folder."
            )
        folder, fix = (
            expand(data.root) / task.folder / (data.split or DEFAULT_SPLIT),
            "data.root and data.split",
        )
    else:
        return None
    if not os.path.isdir(folder):  # noqa: PTH112
        raise UserError(f"There is no folder {folder}.{_neighbours(folder)} Check {fix}.")
    return folder


def expand(name: str) -> Path:
    # Path.expanduser raises for names such as Excel's `~$book.xlsx`.
    return Path(os.path.expanduser(name))  # noqa: PTH111


def _neighbours(path: Path) -> str:
    try:
        names = sorted(entry.name for entry in path.parent.iterdir() if not entry.name.startswith("."))
    except (OSError, ValueError):
        return ""
    return f" {path.parent.resolve()} holds {listed(names)}." if names else ""


def _read_folder(folder: Path, overridden: Mapping[str, str], reading: Reading) -> dict[str, Table]:
    try:
        if is_saved(folder):
            return read_saved(folder, reading)
        entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    except OSError as error:
        raise UserError(f"Cannot read {folder}: {error.strerror}. Check data.dir.") from None
    readable = [entry for entry in entries if entry.suffix.lower() in SUFFIXES or is_saved(entry)]
    tables = {}
    for split, names in SPLIT_NAMES.items():
        matches = [entry for entry in readable if entry.stem.lower() in names and split not in overridden]
        if len(matches) > 1:
            raise UserError(
                f"{folder} has several {split} files: {listed([match.name for match in matches])}. "
                f"Set data.{split} to the one to use."
            )
        if matches:
            tables[split] = _read_file(str(matches[0]), "data.dir", reading)
    if not tables and not overridden:
        raise UserError(
            f"{folder} has no file named train ({', '.join(SUFFIXES)}). It holds "
            f"{listed([entry.name for entry in entries]) or 'nothing'}. Set data.train to a file, or "
            "data.dir to a folder with train, dev and test files, or data.hub to one in the hub's layout."
        )
    for split in SPLIT_NAMES.keys() - tables.keys() - overridden.keys():
        if near := [entry.name for entry in entries if any(name in entry.stem.lower() for name in SPLIT_NAMES[split])]:
            reading.remarks.warnings.append(f"{folder}: did not read {listed(near)}. To use one, set data.{split}.")
    return tables


def _read_file(name: str, key: str, reading: Reading) -> Table:
    path = expand(name)
    if not os.path.exists(path):  # noqa: PTH110
        hint = " Download it first, or set data.hub to a hub id." if "://" in name else _neighbours(path)
        raise UserError(f"{key}={name}: there is no such file.{hint}")
    if not path.is_dir():
        return collect(open_records(path, reading))
    if (path / "state.json").is_file():
        return read_saved(path, reading)["train"]
    raise UserError(f"{key}={name} is a folder, not a file. Set data.dir={name} instead.")
