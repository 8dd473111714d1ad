"""The training rows that are set aside as demonstrations, so that no row is ever scored with itself in the prompt."""

from dataclasses import replace

from promptopt.data.examples import Example, Splits
from promptopt.data.sameness import text_key
from promptopt.errors import UserError
from promptopt.search.sampling import balanced

# The policy chooses among at most this many rows, and among this many for each demonstration.
LARGEST_POOL, POOL_A_SHOT = 32, 3


def set_aside(splits: Splits, shots: int, seed: int) -> tuple[list[Example], Splits]:
    """The pool, and the splits without it. The pool takes at most half of train, and prefers the shorter rows."""
    if not shots:
        return [], splits
    scored = set(map(text_key, [*splits.dev, *splits.test]))
    free = [row for key, row in {text_key(row): row for row in splits.train}.items() if key not in scored]
    # In the exported text, such a row would read as a slot.
    free = [row for row in free if not any(f"{{{slot}}}" in f"{row}" for slot in row.fields)]
    if len(free) < 2 * shots:
        raise UserError(
            f"prompt.shots={shots} needs {2 * shots} training rows that are in neither dev nor test, and there are "
            f"{len(free)}. Lower it, or add rows."
        )
    size = min(LARGEST_POOL, len(free) // 2, max(POOL_A_SHOT * shots, 2 * len(splits.labels)))
    shorter = sorted(free, key=lambda row: sum(map(len, row.fields.values())))[: max(size, 2 * len(free) // 3)]
    pool = balanced(shorter, seed)[:size]
    taken = set(map(text_key, pool))
    return pool, replace(splits, train=[row for row in splits.train if text_key(row) not in taken])
