"""The files or the hub set that the settings name, read as one table for each split."""

import os
import random
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

from promptopt.data.columns import find_column, name_key
from promptopt.data.examples import SPLIT_NAMES, split_of
from promptopt.data.files import SUFFIXES, entries, open_records
from promptopt.data.nested import join_repeats, unnested, without_assertions
from promptopt.data.remarks import explained, listed
from promptopt.data.table import ReadOptions, Table, check_size, class_names, collect, table_from, unpacked_bytes
from promptopt.errors import UserError
from promptopt.settings import DataSettings, TaskSettings

SAMPLE = Path(__file__).with_name("sample.csv")
DEFAULT_SPLIT = "16-100"
Tables = Mapping[str, Table]
_POOL_ROWS = 100_000  # few-shot splits are drawn from this many rows of a larger set, to save converting millions
_USE_LOCAL = "To use local files, set data.dir to a folder with train, dev and test files, or set data.train."


def read_source(
    data: DataSettings, task: TaskSettings, options: ReadOptions, given: Tables | None
) -> tuple[Tables, bool]:
    """The tables in the order train, dev, test, and whether they are a hub set. `given` replaces the settings."""
    if unknown := sorted(set(given or ()) - set(SPLIT_NAMES)):
        raise UserError(f"The splits are train, dev and test, not {listed(unknown)}.")
    found, is_hub = _read_named(data, task, options) if given is None else (given, False)
    tables: dict[str, Table] = {}
    for split, table in found.items():
        table = unnested(without_assertions(table), options.names, data.label, options.remarks)
        table = join_repeats(table, data.label, options.remarks)
        parts = _by_split_column(table, options)
        tables[split] = parts.get(split, table)
        if split == "train" and split in parts:
            tables = parts | tables  # a file that is named for a split beats the training file's part
    return {split: tables[split] for split in SPLIT_NAMES if split in tables}, is_hub


def expand(name: str) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for Excel's `~$book.xlsx`)


def _by_split_column(table: Table, options: ReadOptions) -> dict[str, Table]:
    """The parts of a table that has a column which assigns its rows to splits. Empty for any other table."""
    for column in (each for each in table.columns if each not in [find_column(table, name) for name in options.names]):
        is_named = name_key(column).rpartition(" ")[2] in ("split", "set", "subset", "dataset", "partition", "fold")
        if is_named and len(set(splits := list(map(split_of, table.cells(column)))) - {None}) > 1:
            parts = {}
            for split in set(splits):
                part = table.only([at for at, each in enumerate(splits) if each == split])
                parts[split or ""] = replace(part, source=f"{table.source} ({split})")
            if lost := parts.pop("", None):
                problem = f"{table.source}: left out the rows whose {column!r} is not train, dev or test"
                options.remarks.warnings.append(f"{problem} ({table.unit} {listed(lost.numbers)})")
            return parts
    return {}


def _read_named(data: DataSettings, task: TaskSettings, options: ReadOptions) -> tuple[Tables, bool]:
    files = {split: name for split in SPLIT_NAMES if (name := getattr(data, split))}
    is_local = files or data.dir or data.root
    tables = {}
    unused = {
        "data.split has no effect without data.root": data.split not in (None, DEFAULT_SPLIT) and not data.root,
        "data.root has no effect, because data.dir is set": data.root and data.dir,
        "data.hub has no effect, because local data is named": data.hub and is_local,
    }
    options.remarks.warnings.extend(filter(unused.get, unused))
    if data.dir:
        tables = _read_folder(expand(data.dir), "data.dir", files, options)
    elif data.root:
        if not task.folder:
            raise UserError(f"data.root is for the presets, and task={task.name} has no task.folder. Set data.dir.")
        folder = expand(data.root) / task.folder / (data.split or DEFAULT_SPLIT)
        tables = _read_folder(folder, "data.root and data.split", files, options)
    elif not files and (name := data.hub or (task.hub and task.hub.id)):
        return read_hub(name, options, data.seed if data.shots or not data.hub else None), True
    elif not files and task.name == "sample":
        tables = {"train": collect(open_records(SAMPLE, ReadOptions()))}
    return tables | {split: _read_path(expand(name), f"data.{split}", options) for split, name in files.items()}, False


def _read_folder(folder: Path, key: str, overridden: Mapping[str, str], options: ReadOptions) -> dict[str, Table]:
    if _existing(folder, key).is_file():
        raise UserError(f"{folder} is a file, not a folder. Set data.train={folder} instead.")
    with explained(f"Cannot read {folder}", f"Check {key}."):
        if is_saved(folder):
            return read_saved(folder, options)
        held = entries(folder)
    tables = {}
    for split in (split for split in SPLIT_NAMES if split not in overridden):
        named = [each for each in held if each.stem.lower().removesuffix("_text") in SPLIT_NAMES[split]]
        matches = [each for each in named if each.suffix.lower() in SUFFIXES] or list(filter(Path.is_dir, named))
        if len(matches) > 1:
            raise UserError(f"There are several {split} files: {listed(list(map(str, matches)))}. Set data.{split}.")
        if matches:
            tables[split] = _read_path(matches[0], key, options)
        elif near := [each.name for each in held if any(name in each.stem.lower() for name in SPLIT_NAMES[split])]:
            options.remarks.warnings.append(f"{folder}: did not read {listed(near)}. To use one, set data.{split}.")
    return tables if tables or overridden else {"train": _read_path(folder, key, options)}


def _read_path(path: Path, key: str, options: ReadOptions) -> Table:
    is_dataset = (_existing(path, key) / "state.json").is_file()
    return read_saved(path, options)["train"] if is_dataset else collect(open_records(path, options))


def _existing(path: Path, key: str) -> Path:
    with explained(f"Cannot read {path}", f"Check {key}. It takes a local path, so download any URL first."):
        if not path.exists():
            beside = listed([entry.name for entry in entries(path.parent)]) or "nothing"
            raise UserError(f"There is no such file or folder as {path}. Its folder holds {beside}. Check {key}.")
    return path


def is_saved(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or (folder / "state.json").is_file()


def read_saved(folder: Path, options: ReadOptions) -> dict[str, Table]:
    """A folder from `save_to_disk`. A lone Dataset counts as train."""
    with _quiet_datasets() as datasets, explained(f"{folder} cannot be read as a saved data set", "Save it again."):
        _check_unpacked([*folder.glob("*.arrow"), *folder.glob("*/*.arrow")])
        if not isinstance(saved := datasets.load_from_disk(str(folder)), Mapping):
            return {"train": table_from(saved, str(folder))}
        return {split: table_from(saved[key], str(folder / key)) for split, key in _keys(saved, str(folder), options)}


def read_hub(name: str, options: ReadOptions, pool_seed: int | None) -> dict[str, Table]:
    """`name` is an id or a folder, and may end in `:config`. `pool_seed` samples a huge train split."""
    path, config = name.rsplit(":", 1) if ":" in name and not Path(name).expanduser().is_dir() else (name, None)
    if is_saved(folder := Path(path).expanduser()):
        return read_saved(folder, options)
    if is_local := folder.is_dir():
        path = str(folder.resolve())
    elif not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path):
        raise UserError(f"data.hub={path} is neither a folder nor a full hub id, like fancyzhx/ag_news. {_USE_LOCAL}")
    failure = explained(f"Cannot load the data set {name}", f"Check data.hub (ID or ID:CONFIG). {_USE_LOCAL}")
    # A local folder gets no lasting cache, which would go stale when its files change.
    with _quiet_datasets() as datasets, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, failure:
        builder = datasets.load_dataset_builder(path, config or None, cache_dir=scratch if is_local else None)
        if builder.info.builder_name not in ("parquet", "arrow", "json", "csv", "text"):  # others may unpickle
            raise UserError(f"The data set {name} is not stored as Parquet, Arrow, JSON or CSV. {_USE_LOCAL}")
        files = builder.config.data_files or {}
        _check_unpacked(Path(each) for paths in files.values() for each in paths if is_local)
        if builder.info.builder_name == "csv":
            # The library's CSV loader merges rows at a stray quote, and turns `007` into 7 and `NA` into nothing.
            names = class_names(builder.info.features)
            if is_local and all(len(paths) == 1 for paths in files.values()):
                paths = [(split, Path(files[key][0])) for split, key in _keys(files, name, options)]
                return {split: replace(collect(open_records(at, options)), class_names=names) for split, at in paths}
            builder.config.keep_default_na = False
            builder.config.na_values = [""]
        builder.download_and_prepare()
        splits = builder.as_dataset()
        tables = {}
        for split, key in _keys(splits, name, options):
            rows = splits[key]
            source = f"{name} ({key})"
            if split == "train" and pool_seed is not None and len(splits) > 1 and len(rows) > _POOL_ROWS:
                chosen = sorted(random.Random(pool_seed).sample(range(len(rows)), _POOL_ROWS))
                options.remarks.notes.append(f"Drew from {_POOL_ROWS:,} of the {len(rows):,} rows of {source}")
                rows = rows.select(chosen, keep_in_memory=True)
                source = f"the sample of {source}"
            tables[split] = table_from(rows, source)
        return tables


def _check_unpacked(paths: Iterable[Path]) -> None:
    """`datasets` unpacks a whole file at once, so the size that it would reach is checked first."""
    import pyarrow

    for path in paths:
        if path.suffix == ".parquet":
            next(open_records(path, ReadOptions(labelled=False)).rows, None)
        elif path.suffix == ".arrow":
            with pyarrow.memory_map(str(path)) as file:
                file.seek(8 if file.read(6) == b"ARROW1" else 0)  # The file format holds a stream after its mark.
                for size in accumulate(
                    unpacked_bytes(each) for batch in pyarrow.ipc.open_stream(file) for each in batch
                ):
                    check_size(str(path), size if size > 2 * file.size() else 0, unpacked=True)


def _keys(splits: Mapping[Any, Any], source: str, options: ReadOptions) -> list[tuple[str, str]]:
    """Each of our splits that the set has, with the set's name for it. A lone split of another name is train."""
    keys = {split_of(str(key)) or ("train" if len(splits) == 1 else ""): str(key) for key in list(splits)[::-1]}
    if unused := [str(key) for key in splits if keys.get(split_of(str(key)) or "train") != str(key)]:
        options.remarks.notes.append(f"{source}: did not use the splits {', '.join(unused)}")
    return [(split, key) for split, key in keys.items() if split]


@contextmanager
def _quiet_datasets() -> Iterator[Any]:
    import datasets

    with ExitStack() as stack:
        if not datasets.are_progress_bars_disabled():
            datasets.disable_progress_bars()
            stack.callback(datasets.enable_progress_bars)
        yield datasets
