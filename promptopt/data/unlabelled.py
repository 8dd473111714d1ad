"""`data.unlabelled`: a sample of a file of any size, drawn as it streams past."""

import random
from collections.abc import Container, Sequence
from dataclasses import replace

from promptopt.data.examples import Example
from promptopt.data.inputs import Inputs
from promptopt.data.remarks import Remarks, counted, quoted
from promptopt.data.sameness import TextKey, text_key
from promptopt.data.table import MAX_FILE_BYTES, MAX_ROWS
from promptopt.settings import DataSettings

KEPT_ROWS = 2000
# With fewer rows a label than this, guessed labels add too little to matter.
FEWEST_A_LABEL = 4


def sample_rows(
    inputs: Inputs, data: DataSettings, held_out: Container[TextKey], labelled: Sequence[Example], remarks: Remarks
) -> list[Example]:
    """Returns a uniform sample of the different texts that are not `held_out`.

    `suggest` writes an apostrophe before a text that looks like a formula. The rows that such `labelled` texts came
    from are returned too, so that the apostrophe can be taken off again.
    """
    draw = random.Random(data.seed)
    guarded = {text_key(row) for row in labelled if _has_apostrophe(row)}
    kept: list[Example] = []
    originals: dict[TextKey, Example] = {}
    met: set[int] = set()  # hashes, so that a huge file is not held in memory
    read = characters = 0
    for row in inputs.rows:
        if read == MAX_ROWS or characters > MAX_FILE_BYTES:
            limits = f"{MAX_ROWS:,} rows or {MAX_FILE_BYTES // 10**6} million characters"
            remarks.warnings.append(f"data.unlabelled is over the limit of {limits}, so only its start was read.")
            break
        read += 1
        characters += sum(map(len, row.fields.values()))
        example = Example(row.fields, "")
        key = text_key(example)
        if key in guarded:
            originals.setdefault(key, example)
        if not any(key) or key in guarded or key in held_out or hash(key) in met:
            continue
        met.add(hash(key))
        if len(met) <= KEPT_ROWS:
            kept.append(example)
        elif (place := draw.randrange(len(met))) < KEPT_ROWS:
            kept[place] = example
    remarks.notes.append(f"Read {counted(read, 'unlabelled row')} of {data.unlabelled}, and kept {len(kept):,}")
    if kept:
        remarks.notes.append(f"One of them: {' '.join(quoted(text, 80) for text in _texts(kept[0]))}")
    elif not originals:
        remarks.warnings.append(
            f"data.unlabelled has no effect: {data.unlabelled} has no text beside dev's and test's."
        )
    remarks.warnings.extend(inputs.warnings)
    return [*kept, *originals.values()]


def as_in_pool(rows: Sequence[Example], pool: Sequence[Example]) -> list[Example]:
    """Returns the rows without the apostrophe that `suggest` wrote before a text of the pool."""
    originals = {text_key(row): row.fields for row in pool}
    return [
        replace(row, fields=originals.get(text_key(row), row.fields)) if _has_apostrophe(row) else row for row in rows
    ]


def _has_apostrophe(row: Example) -> bool:
    return any(text.startswith("'") for text in _texts(row))


def _texts(row: Example) -> list[str]:
    return list(row.fields.values())
