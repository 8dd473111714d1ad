"""Data sets through the `datasets` library: on the hub, in a folder laid out like it, or saved to disk."""

import random
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from promptopt.data.examples import split_of
from promptopt.data.files import open_records
from promptopt.data.records import Reading
from promptopt.data.remarks import explained
from promptopt.data.table import Table, class_names, collect, table_from
from promptopt.errors import UserError

_POOL_ROWS = 100_000  # few-shot splits are drawn from this many rows of a larger set, to save converting millions
_USE_LOCAL = "To use local files, set data.dir to a folder with train, dev and test files, or set data.train."


def is_saved(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or (folder / "state.json").is_file()


def read_saved(folder: Path, reading: Reading) -> dict[str, Table]:
    """A folder from `save_to_disk`. A lone Dataset counts as train."""
    with _quiet_datasets() as datasets, explained(f"{folder} cannot be read as a saved data set", "Save it again."):
        if not isinstance(saved := datasets.load_from_disk(str(folder)), Mapping):
            return {"train": table_from(saved, str(folder))}
        return {split: table_from(saved[key], str(folder / key)) for split, key in _keys(saved, str(folder), reading)}


def read_hub(name: str, reading: Reading, pool_seed: int | None) -> dict[str, Table]:
    """`name` is an id or a folder, and may end in `:config`. `pool_seed` samples a huge train split."""
    path, config = name.rsplit(":", 1) if ":" in name and not Path(name).expanduser().is_dir() else (name, None)
    if is_saved(folder := Path(path).expanduser()):
        return read_saved(folder, reading)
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
        if builder.info.builder_name == "csv":
            # The library's CSV loader merges rows at a stray quote, and turns `007` into 7 and `NA` into nothing.
            files, names = builder.config.data_files or {}, class_names(builder.info.features)
            if is_local and all(len(paths) == 1 for paths in files.values()):
                paths = [(split, Path(files[key][0])) for split, key in _keys(files, name, reading)]
                return {split: replace(collect(open_records(at, reading)), class_names=names) for split, at in paths}
            builder.config.keep_default_na, builder.config.na_values = False, [""]
        builder.download_and_prepare()
        splits, tables = builder.as_dataset(), {}
        for split, key in _keys(splits, name, reading):
            rows, source = splits[key], f"{name} ({key})"
            if split == "train" and pool_seed is not None and len(splits) > 1 and len(rows) > _POOL_ROWS:
                chosen = sorted(random.Random(pool_seed).sample(range(len(rows)), _POOL_ROWS))
                reading.remarks.notes.append(f"Drew from {_POOL_ROWS:,} of the {len(rows):,} rows of {source}")
                rows, source = rows.select(chosen, keep_in_memory=True), f"the sample of {source}"
            tables[split] = table_from(rows, source)
        return tables


def _keys(splits: Mapping[Any, Any], source: str, reading: Reading) -> list[tuple[str, str]]:
    """Each of our splits that the set has, with the set's name for it. A lone split of another name is train."""
    keys = {split_of(str(key)) or ("train" if len(splits) == 1 else ""): str(key) for key in list(splits)[::-1]}
    if unused := [str(key) for key in splits if keys.get(split_of(str(key)) or "train") != str(key)]:
        reading.remarks.notes.append(f"{source}: did not use the splits {', '.join(unused)}")
    return [(split, key) for split, key in keys.items() if split]


@contextmanager
def _quiet_datasets() -> Iterator[Any]:
    import datasets

    with ExitStack() as stack:
        if not datasets.are_progress_bars_disabled():
            datasets.disable_progress_bars()
            stack.callback(datasets.enable_progress_bars)
        yield datasets
