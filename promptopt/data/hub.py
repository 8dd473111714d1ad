"""Data sets through the `datasets` library: on the hub, in a folder laid out like it, or saved to disk."""

import random
import re
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from threading import Thread
from typing import Any

from promptopt.data.files import open_records
from promptopt.data.records import Reading
from promptopt.data.table import Table, class_names, collect, table_from
from promptopt.errors import UserError

SPLIT_NAMES = {"train": ("train",), "dev": ("dev", "validation", "valid", "val"), "test": ("test",)}

_WAIT_SECONDS = 4
# Few-shot splits are drawn from this many rows of a larger set, which saves converting millions.
_POOL_ROWS = 100_000
# Other builders read images, audio or pickles.
_BUILDERS = ("parquet", "arrow", "json", "csv", "text")
_USE_LOCAL = "To use local files, set data.dir to a folder with train, dev and test files, or set data.train."


def is_saved(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or (folder / "state.json").is_file()


def _local_folder(name: str) -> Path | None:
    """The folder that `name` or `name:config` means, if it is one."""
    paths = (Path(text).expanduser() for text in (name, name.rpartition(":")[0]) if text)
    return next((path for path in paths if path.is_dir()), None)


def read_saved(folder: Path, reading: Reading) -> dict[str, Table]:
    """A folder from `save_to_disk`. A lone Dataset counts as train."""
    with _quiet_datasets() as datasets:
        try:
            saved = datasets.load_from_disk(str(folder))
        except Exception as error:
            raise UserError(f"{folder} cannot be read as a saved data set ({error}). Save it again.") from None
        if not isinstance(saved, Mapping):
            return {"train": table_from(saved, str(folder))}
        names = _split_names(list(saved), str(folder), reading)
        return {split: table_from(saved[name], str(folder / name)) for split, name in names.items()}


def read_hub(name: str, reading: Reading, pool_seed: int | None) -> dict[str, Table]:
    """`name` is an id or a folder, and may end in `:config`. `pool_seed` samples a huge train split."""
    folder = _local_folder(name)
    if folder and is_saved(folder):
        return read_saved(folder, reading)
    if folder:
        path, config = (
            str(folder.resolve()),
            "" if folder == Path(name).expanduser() else name.rpartition(":")[2],
        )
    else:
        path, _, config = name.partition(":")
        _check_hub(path)
    # A local folder gets no lasting cache, which would go stale when its files change.
    with _quiet_datasets() as datasets, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        try:
            builder = datasets.load_dataset_builder(path, config or None, cache_dir=scratch if folder else None)
            if builder.info.builder_name not in _BUILDERS:
                raise UserError(f"The data set {name} is not stored as Parquet, Arrow, JSON or CSV. {_USE_LOCAL}")
            if builder.info.builder_name == "csv":
                files = {str(split): paths for split, paths in (builder.config.data_files or {}).items()}
                if folder and all(len(paths) == 1 for paths in files.values()):
                    return _read_csv_files(files, builder.info.features, name, reading)
                # Otherwise the texts `NA` and `null` become missing values.
                builder.config.keep_default_na = False
                builder.config.na_values = [""]
            builder.download_and_prepare()
            splits = builder.as_dataset()
        except UserError:
            raise
        except Exception as error:
            cause = " ".join(str(error.__cause__ or error).split())[:400]
            raise UserError(
                f"Cannot load the data set {name}: {cause} Check data.hub (ID or ID:CONFIG). {_USE_LOCAL}"
            ) from None
        tables = {}
        for split, key in _split_names(list(splits), name, reading).items():
            rows, source = splits[key], f"{name} ({key})"
            if split == "train" and pool_seed is not None and len(splits) > 1 and len(rows) > _POOL_ROWS:
                chosen = sorted(random.Random(pool_seed).sample(range(len(rows)), _POOL_ROWS))
                reading.remarks.notes.append(f"Drew from {_POOL_ROWS:,} of the {len(rows):,} rows of {source}")
                table = table_from(rows.select(chosen, keep_in_memory=True), source)
                tables[split] = replace(table, numbers=[chosen[number - 1] + 1 for number in table.numbers])
            else:
                tables[split] = table_from(rows, source)
        return tables


def _read_csv_files(files: Mapping[str, Any], features: Any, name: str, reading: Reading) -> dict[str, Table]:
    """The library's own CSV loader merges rows at a stray quote and turns `007` into 7."""
    return {
        split: replace(collect(open_records(Path(files[key][0]), reading)), class_names=class_names(features))
        for split, key in _split_names(list(files), name, reading).items()
    }


def _split_names(found: list[str], source: str, reading: Reading) -> dict[str, str]:
    names = {
        split: str(matches[0])
        for split, aliases in SPLIT_NAMES.items()
        if (matches := [name for name in found if name.lower() in aliases])
    }
    if not names and len(found) == 1:
        return {"train": found[0]}
    if unused := [str(name) for name in found if name not in names.values()]:
        reading.remarks.notes.append(f"{source}: did not use the splits {', '.join(unused)}")
    return names


def _check_hub(dataset_id: str) -> None:
    """One quick request, since the library itself retries for a minute or more."""
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", dataset_id):
        raise UserError(
            f"data.hub={dataset_id} is neither a folder nor a full hub id, such as fancyzhx/ag_news. " + _USE_LOCAL
        )
    from huggingface_hub import HfApi, constants

    if constants.HF_HUB_OFFLINE:
        return
    outcome: Future[object] = Future()

    def ask() -> None:
        try:
            outcome.set_result(HfApi().dataset_info(dataset_id, timeout=_WAIT_SECONDS))
        except Exception as error:
            outcome.set_exception(error)

    # In a thread, because the request's own timeout does not cover looking up the host.
    Thread(target=ask, daemon=True).start()
    try:
        outcome.result(_WAIT_SECONDS)
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            raise UserError(
                f"The hub did not give the data set {dataset_id} (HTTP {status}). Check data.hub, log in if "
                f"the set is private, and check that the hub is reachable from here. {_USE_LOCAL}"
            ) from None
        cause = f"HTTP {status}" if status else type(error).__name__
        raise UserError(
            f"Cannot reach the hub to load {dataset_id} ({cause}). {_USE_LOCAL} "
            "If the set was downloaded before, HF_HUB_OFFLINE=1 uses that copy."
        ) from None


@contextmanager
def _quiet_datasets() -> Iterator[Any]:
    import datasets

    was_quiet = datasets.are_progress_bars_disabled()
    datasets.disable_progress_bars()
    try:
        yield datasets
    finally:
        if not was_quiet:
            datasets.enable_progress_bars()
