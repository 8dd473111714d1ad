"""A run's own copy of its rows, which outlives any change to the user's files."""

from collections.abc import Mapping, Sequence
from itertools import chain, repeat

from promptopt.data.examples import Example, Splits
from promptopt.runs.folder import RunFolder
from promptopt.runs.records import StoredData
from promptopt.runs.storage import read_record, write_atomically


def by_split(splits: Splits) -> dict[str, list[Example]]:
    return {"train": list(splits.train), "dev": list(splits.dev), "test": list(splits.test)}


def store_splits(folder: RunFolder, splits: Splits) -> None:
    def rows(parts: Mapping[str, Sequence[Example]]) -> dict[str, list[tuple[dict[str, str], str]]]:
        return {name: [(dict(e.fields), e.label) for e in examples] for name, examples in parts.items()}

    parts = by_split(splits)
    references = {name: [e.reference for e in each] for name, each in parts.items() if any(e.reference for e in each)}
    stored = StoredData(
        splits=rows(parts),
        references=references,
        styles=rows(splits.styles),
        unlabelled=[dict(row.fields) for row in splits.unlabelled],
        test_was_drawn=splits.test_was_drawn,
    )
    write_atomically(folder.data_file, stored.model_dump_json())


def stored_splits(folder: RunFolder) -> Splits:
    stored = read_record(folder.data_file, StoredData)

    def examples(name: str) -> list[Example]:
        references = chain(stored.references.get(name, ()), repeat(""))
        return [Example(*row, reference) for row, reference in zip(stored.splits[name], references, strict=False)]

    styles = {name: [Example(*row) for row in rows] for name, rows in stored.styles.items()}
    labels, unlabelled = folder.manifest().labels, [Example(fields, "") for fields in stored.unlabelled]
    return Splits(
        examples("train"), examples("dev"), examples("test"), labels, styles, unlabelled, stored.test_was_drawn
    )
