"""Dividing a batch evenly between workers, while keeping their prefix caches warm."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from promptopt.models.interface import Input, Kind

# How far above an even share a worker may go, to keep a group whole or where it was before.
SLACK = 1.08
# The control tokens and the answer, in characters.
FIXED_COST = 12
MAX_REMEMBERED = 200_000


@dataclass(frozen=True, slots=True)
class Work:
    """The estimated cost of one input, in characters."""

    cost: float
    # Items with the same start are cheaper together. None shares nothing.
    start: Hashable | None = None


def reading(segments: Input, kind: Kind) -> Work:
    if kind != "causal":
        return Work(FIXED_COST + _length(segments))
    start = _shared_start(segments)
    # A cached start is not computed again, so it costs about an eighth as much.
    return Work(FIXED_COST + _length(segments) - _length(start) * 7 / 8, start)


def writing(segments: Input, samples: int, kind: Kind) -> Work:
    """An output is taken to be about as long as its input."""
    return Work((FIXED_COST + _length(segments)) * (1 + samples), reading(segments, kind).start)


class Divider:
    """Divides batches between workers, and remembers which worker has cached which start."""

    def __init__(self) -> None:
        self._seen: dict[int, set[int]] = {}  # a start's hash -> the workers that have run it

    def divide(self, work: Sequence[Work], workers: Sequence[int]) -> dict[int, list[int]]:
        """For each worker that gets any, the indices of its items, in order."""
        groups: dict[Hashable, list[int]] = {}
        for index, item in enumerate(work):
            groups.setdefault(index if item.start is None else (item.start,), []).append(index)
        costed = [(sum(work[i].cost for i in group), group) for group in groups.values()]
        even = sum(cost for cost, _ in costed) / len(workers)
        loads = dict.fromkeys(workers, 0.0)
        shares: dict[int, list[int]] = {worker: [] for worker in workers}

        def give(worker: int, indices: list[int]) -> None:
            shares[worker] += indices
            loads[worker] += sum(work[i].cost for i in indices)
            if (start := work[indices[0]].start) is not None:
                self._seen.setdefault(hash(start), set()).add(worker)

        if len(self._seen) > MAX_REMEMBERED:
            self._seen.clear()
        homeless = []
        for cost, group in sorted(costed, key=lambda each: -each[0]):
            seen = self._seen.get(hash(work[group[0]].start), ())
            if homes := [w for w in workers if w in seen and loads[w] + cost <= even * SLACK]:
                give(min(homes, key=loads.__getitem__), group)
            else:
                homeless.append(group)
        for group in homeless:
            while group:
                worker = min(workers, key=loads.__getitem__)
                count = _fitting([work[i].cost for i in group], even - loads[worker], even * (SLACK - 1))
                give(worker, group[:count])
                group = group[count:]
        return {worker: sorted(share) for worker, share in shares.items() if share}


def _fitting(costs: list[float], room: float, slack: float) -> int:
    """All of a group if it nearly fits, or else as many as fill the room, and at least one."""
    if sum(costs) <= room + slack:
        return len(costs)
    for count, cost in enumerate(costs):
        if room < cost / 2:
            return max(count, 1)
        room -= cost
    return len(costs)


def _shared_start(segments: Input) -> Input:
    """A leading text is scored with many prompts, and a leading prompt with many texts, so inputs share it."""
    varying = [(index, role) for index, (role, _) in enumerate(segments) if role != "template"]
    return segments[: next((index for index, role in varying if role != varying[0][1]), len(segments))]


def _length(segments: Input) -> int:
    return sum(len(segment.text) for segment in segments)
