"""What the settings name, as tables: files, folders and hub sets to learn from, and a stream of rows to predict on."""

import os
import random
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from promptopt.data.columns import find_column, name_key, slot_columns
from promptopt.data.examples import SPLIT_NAMES, listed, split_of
from promptopt.data.files import SUFFIXES, check_unpacked, matching_lines, read_file, read_lines, table_from
from promptopt.data.grid import SAMPLE_ROWS
from promptopt.data.nested import flag_columns, flagged, unnested, with_inner_cells
from promptopt.data.table import ReadOptions, Table, TableRow, check_length, explained, peek
from promptopt.errors import UserError
from promptopt.settings import DataSettings, TaskSettings

SAMPLE = Path(__file__).with_name("sample.csv")
DEFAULT_SPLIT = "16-100"
Tables = Mapping[str, Table]
_POOL_ROWS = 100_000  # few-shot splits are drawn from this many rows of a larger set, to save converting millions
_SPLIT_COLUMN = re.compile(r"\b(split|set|subset|dataset|partition|fold)$")
_CHECK_HUB = "data.hub takes ID or ID:CONFIG. For local files, set data.dir to their folder, or set data.train."


def read_source(task: TaskSettings, options: ReadOptions, given: Tables | None = None) -> list[tuple[str, Table]]:
    """Return each table with its split, in the order train, dev, test. `given` replaces what the settings name."""
    if unknown := sorted(set(given or ()) - set(SPLIT_NAMES)):
        raise UserError(f"The splits are train, dev and test, not {listed(unknown)}.")
    found = _read_named(task, options) if given is None else list(given.items())
    tables: dict[str, list[Table]] = {split: [] for split in SPLIT_NAMES}
    flags: list[str] = []
    for split, table in sorted(found, key=lambda pair: list(SPLIT_NAMES).index(pair[0])):
        if not table.rows:
            content = f"only a header ({listed(table.columns)})" if table.columns else "no data"
            raise UserError(f"{table.source} is empty: it has {content}. It needs a row for each example.")
        table = unnested(replace(table, options=options))
        if not (task.generates or options.data.label) and (split == "train" or not tables["train"]):
            flags = flag_columns(table) or flags
        if flags and set(flags) <= set(table.columns):
            table = table.with_rows(
                [TableRow(row.number, row.cells | {"label": flagged(row, flags)}) for row in table.rows]
            )
        parts = _by_split_column(table)
        tables[split].append(parts.get(split, table))
        # A file that is named for a split beats the training file's part.
        for other in parts.keys() - dict(found).keys() if split == "train" and split in parts else ():
            tables[other].append(parts[other])
    return [(split, table) for split in tables for table in tables[split]]


def hub_name(data: DataSettings, task: TaskSettings) -> str | None:
    """Return the hub set that the run reads, if it names no local data."""
    is_local = any((data.train, data.dev, data.test, data.dir, data.root))
    return None if is_local else data.hub or (task.hub.id if task.hub else None)


def expand(name: str) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for Excel's `~$book.xlsx`)


def _by_split_column(table: Table) -> dict[str, Table]:
    """Return the parts of a table in which a column assigns the rows to splits. Any other table has none."""
    asked = [find_column(table, name) for name in table.options.names]
    for column in (each for each in table.columns if each not in asked and _SPLIT_COLUMN.search(name_key(each))):
        parts = defaultdict(list)
        for row, cell in zip(table.rows, table.cells(column), strict=True):
            parts[split_of(cell) or ""].append(row)
        lost = [row.number for row in parts.pop("", ())]
        if len(parts) > 1:
            if lost:
                table.warn(f"left out the rows whose {column!r} is not train, dev or test", lost)
            return {split: replace(table, source=f"{table.source} ({split})", rows=parts[split]) for split in parts}
    return {}


def _read_named(task: TaskSettings, options: ReadOptions) -> list[tuple[str, Table]]:
    data = options.data
    trained = data.train if isinstance(data.train, list) else [data.train]
    named = [*(("train", name) for name in trained), ("dev", data.dev), ("test", data.test)]
    files = [(split, expand(name)) for split, name in named if name]
    hub = hub_name(data, task)
    unused = {
        "data.split has no effect without data.root": data.split not in (None, DEFAULT_SPLIT) and not data.root,
        "data.root has no effect, because data.dir is set": data.root and data.dir,
        "data.hub has no effect, because local data is named": data.hub and not hub,
    }
    options.remarks.warnings.extend(filter(unused.get, unused))
    tables = {}
    if data.dir:
        styles = _read_styles(expand(data.dir), options) if task.kind == "style" else {}
        tables = styles or _read_folder(expand(data.dir), "data.dir", dict(files), options)
    elif data.root:
        if not task.folder:
            raise UserError(f"data.root is for the presets, and task={task.name} has no task.folder. Set data.dir.")
        folder = expand(data.root) / task.folder / (data.split or DEFAULT_SPLIT)
        tables = _read_folder(folder, "data.root and data.split", dict(files), options)
    elif hub:
        tables = _read_dataset(hub, options)
    elif not files and task.name == "sample":
        tables = {"train": _read_path(SAMPLE, "task", ReadOptions())}
    read = [(split, _read_path(path, f"data.{split}", options)) for split, path in files]
    return [(split, table) for split, table in tables.items() if split not in dict(files)] + read


def _read_folder(folder: Path, key: str, overridden: Mapping[str, Path], options: ReadOptions) -> dict[str, Table]:
    if _existing(folder, key).is_file():
        raise UserError(f"{folder} is a file, not a folder. Set data.train={folder} instead.")
    if _is_saved(folder):
        return _read_dataset(str(folder), options)
    held = _entries(folder)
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
    if (_existing(path, key) / "state.json").is_file():
        return _read_dataset(str(path), options)["train"]
    table = Table(str(path), options)
    labels = path.parent / path.name.replace("_text.txt", "_labels.txt")
    if labels == path or not options.labelled or not labels.is_file():
        return table.filled(_rows_of(path, table))
    # X_text.txt and X_labels.txt match line for line, and mapping.txt may name the classes.
    mapping = path.parent / "mapping.txt"
    listing = read_lines(mapping, options) if mapping.is_file() else []
    names = {words[0]: words[-1] for line in listing if (words := line.strip().split(maxsplit=1))}
    table.unit = "line"
    pairs = _line_pairs(path, labels, options)
    return table.filled(
        TableRow(number, {"text": text, "label": names.get(label, label)}) for number, text, label in pairs
    )


def _rows_of(path: Path | None, table: Table) -> Iterator[TableRow]:
    """A folder gives a row for each text file, labelled by the folder that the file is in."""
    if not (path and path.is_dir()):
        yield from read_file(path, table)
        return
    files = [file for each in _entries(path) if each.is_dir() for file in _entries(each)]
    texts = [file for file in files if file.is_file() and file.suffix.lower() in ("", ".txt", ".text", ".md", ".eml")]
    if 2 * len(texts) <= len(files) or any(split_of(file.parent.name) for file in files):
        problem = f"{path} holds {listed([each.name for each in _entries(path)]) or 'nothing'}"
        fix = "Set data.dir to a folder with a train file, data.hub to one in the hub's layout, or name one file."
        raise UserError(f"{problem}, and not a folder of text files for each class. {fix}")
    if others := sorted(str(file.relative_to(path)) for file in set(files) - set(texts)):
        table.warn(f"read only the text files, and not {listed(others)}")
    table.unit = "file"
    for file in texts:
        name = f"{file.parent.name}/{file.name}"
        text = "\n".join(map(str.strip, read_lines(file, table.options))).strip()
        yield TableRow(name, {"id": name, "text": text, "label": file.parent.name})


def _read_styles(folder: Path, options: ReadOptions) -> dict[str, Table]:
    """Read the files named STYLE.SPLIT.txt, with any rewrites from STYLE.SPLIT.reference.txt."""
    rows: dict[str, list[TableRow]] = defaultdict(list)
    for path in sorted(folder.glob("[!.]*.*.txt")):
        style, name, _ = path.name.rsplit(".", 2)
        if split := split_of(name):
            pairs = _line_pairs(path, path.with_suffix(".reference.txt"), options)
            rows[split] += [
                TableRow(n, {"text": text, "style": style, "reference": new}) for n, text, new in pairs if text
            ]
    return {split: Table(f"{folder} ({split})", options, unit="line").filled(rows[split]) for split in rows}


def _line_pairs(path: Path, beside: Path, options: ReadOptions) -> Iterator[tuple[int, str, str]]:
    """Yield each line's number and text, and the same line of the file beside it, if there is such a file."""
    texts = "\n".join(map(str.strip, read_lines(path, options))).rstrip().split("\n")
    count = len(texts)
    others = matching_lines(beside, count, f"lines of {path.name}", options) if beside.is_file() else [""] * count
    return zip(range(1, count + 1), texts, others, strict=True)


def _existing(path: Path, key: str) -> Path:
    with explained(f"Cannot read {path}", f"Check {key}."):
        if not path.exists():
            beside = listed([entry.name for entry in _entries(path.parent)]) if path.parent.is_dir() else ""
            hint = f"Its folder holds {beside}" if beside else "Download any URL first"
            raise UserError(f"There is no such file or folder as {path}. {hint}. Check {key}.")
    return path


def _entries(folder: Path) -> list[Path]:
    with explained(f"Cannot read {folder}", "Check its permissions."):
        return sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX")))


def _is_saved(folder: Path) -> bool:
    """Tell whether `save_to_disk` of `datasets` wrote the folder."""
    return (folder / "dataset_dict.json").is_file() or (folder / "state.json").is_file()


def _read_dataset(name: str, options: ReadOptions) -> dict[str, Table]:
    """Read a hub set or a saved folder with `datasets`. `name` is an id or a folder, and may end in `:config`."""
    import datasets

    data = options.data
    with ExitStack() as stack, explained(f"Cannot load the data set {name}", _CHECK_HUB):
        if not datasets.are_progress_bars_disabled():
            datasets.disable_progress_bars()
            stack.callback(datasets.enable_progress_bars)
        # A local folder gets no lasting cache, which would go stale when its files change.
        splits = _open_dataset(name, stack.enter_context(TemporaryDirectory(ignore_cleanup_errors=True)), options)
        # A lone split is train, whatever its name. Of two names for one split, the first counts.
        keys = {split_of(key) or ("train" if len(splits) == 1 else ""): key for key in reversed(list(splits))}
        keys.pop("", None)
        if unused := [key for key in splits if key not in keys.values()]:
            options.remarks.notes.append(f"{name}: did not use the splits {listed(unused)}")
        tables = {}
        for split, key in keys.items():
            rows = splits[key]
            source = f"{name} ({key})"
            takes_few = not _is_saved(expand(name)) and (data.shots or not data.hub) and len(splits) > 1
            if split == "train" and takes_few and getattr(rows, "num_rows", 0) > _POOL_ROWS:
                chosen = sorted(random.Random(data.seed).sample(range(len(rows)), _POOL_ROWS))
                options.remarks.notes.append(f"Drew from {_POOL_ROWS:,} of the {len(rows):,} rows of {source}")
                rows = rows.select(chosen, keep_in_memory=True)
                source = f"the sample of {source}"
            tables[split] = table_from(rows, source)
        return tables


def _open_dataset(name: str, cache: str, options: ReadOptions) -> Mapping[str, Any]:
    """Return each split under the set's own name for it."""
    import datasets

    path, config = name.rsplit(":", 1) if ":" in name and not expand(name).is_dir() else (name, None)
    if _is_saved(folder := expand(path)):
        for file in [*folder.glob("*.arrow"), *folder.glob("*/*.arrow")]:
            check_unpacked(file)
        saved = datasets.load_from_disk(str(folder))
        return saved if isinstance(saved, Mapping) else {"train": saved}
    if is_local := folder.is_dir():
        path = str(folder.resolve())
    elif not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path):
        raise UserError(f"data.hub={path} is neither a folder nor a full hub id, like fancyzhx/ag_news. {_CHECK_HUB}")
    builder = datasets.load_dataset_builder(path, config or None, cache_dir=cache if is_local else None)
    if builder.info.builder_name not in ("parquet", "arrow", "json", "csv", "text"):  # Others may unpickle.
        raise UserError(f"The data set {name} is not stored as Parquet, Arrow, JSON or CSV. {_CHECK_HUB}")
    files = {str(key): list(map(Path, paths)) for key, paths in (builder.config.data_files or {}).items() if is_local}
    for file in chain(*files.values()):
        check_unpacked(file)
    if builder.info.builder_name == "csv":
        # The library's CSV loader merges rows at a stray quote, and turns `007` into 7 and `NA` into nothing.
        if files and all(len(paths) == 1 for paths in files.values()):
            names = {key: kind.names for key, kind in (builder.info.features or {}).items() if hasattr(kind, "names")}
            return {key: replace(_read_path(files[key][0], "data.hub", options), class_names=names) for key in files}
        builder.config.keep_default_na = False
        builder.config.na_values = [""]
    builder.download_and_prepare()
    return {str(key): rows for key, rows in builder.as_dataset().items()}


@dataclass(frozen=True)
class InputRow:
    """One row: all of its `cells`, with JSON and Parquet values as they were, and the text for each slot."""

    cells: dict[str, object]
    fields: dict[str, str]


@dataclass(frozen=True)
class Inputs:
    """An open file of rows. A bad row raises only once `rows` reaches it, and `warnings` grows until the end."""

    columns: list[str]
    is_json: bool
    rows: Iterator[InputRow]
    warnings: list[str]
    slots: dict[str, str]  # the column that fills each


def open_inputs(path: str, slots: Sequence[str], preferred: Mapping[str, str], data: DataSettings) -> Inputs:
    """`path` may be `-`. `preferred` holds the column that filled each slot in training."""
    options = ReadOptions(data, [*preferred.values(), *slots], labelled=False)
    paths = options.names
    file = None if path == "-" else expand(path)
    table = Table(str(file or "standard input"), options)
    sample, everything = peek(_rows_of(file, table), SAMPLE_ROWS[False])
    columns = table.with_rows(sample).columns
    start = table.with_rows([with_inner_cells(row, paths) for row in sample])
    chosen = slot_columns(start, slots, data, preferred) if sample else {}
    blank: dict[str, object] = {} if table.is_json else dict.fromkeys(columns, "")  # JSON rows keep their own keys.

    def rows() -> Iterator[InputRow]:
        has_warned = False
        for row in everything:
            fields = table.fields(with_inner_cells(row, paths), chosen)
            check_length(table.place(row.number), sum(map(len, fields.values())))
            if not has_warned and not any(map(str.strip, fields.values())):
                table.warn(f"{table.unit} {row.number} has no text in {listed([*chosen.values()])}.")
                has_warned = True
            yield InputRow(blank | row.cells, fields)

    return Inputs(columns or list(slots), table.is_json, rows(), options.remarks.warnings, chosen)
