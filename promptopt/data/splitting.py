"""Seeded, stratified splits that share no copies, and checks on the splits that users bring."""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from promptopt.data.examples import Example, Splits
from promptopt.data.remarks import Remarks, counted, listed, quoted
from promptopt.data.sameness import copy_groups, text_key, unseen
from promptopt.errors import UserError
from promptopt.settings import DataSettings

Given = dict[str, list[Example]]
Quota = Callable[[int], tuple[int, int]]  # of a class's groups of copies, how many go to train and how many to dev
Parts = tuple[list[Example], list[Example], list[Example]]


def arrange(given: Given, labels: Sequence[str], data: DataSettings, remarks: Remarks, test_is_enough: bool) -> Splits:
    """Returns the given splits, less the copies of an earlier split's rows, and draws the missing ones from train."""
    pool = given.get("train", [])
    test = given.get("test", [])
    shots = data.shots
    remarks.warnings.extend(_repeats(given))
    if not pool:
        if test and test_is_enough:
            return Splits([], [], test, labels)
        key, what = ("data.test", "data to evaluate on") if test_is_enough else ("data.train", "training data")
        raise UserError(f"There is no {what}. Set {key} to a file, or data.dir to a folder with a file for each split.")
    rest: list[Example] = []
    if "dev" in given:
        parts = (pool, given["dev"])
        train, dev = (_by_shots(part, data.seed, shots, with_dev=False)[0] if shots else part for part in parts)
        train, dev = _apart(train, dev, bool(test), data.seed, remarks)
        how = f"Took {shots} a class from train and dev:" if shots else "Using"
    else:
        train, dev, rest = _by_shots(pool, data.seed, shots) if shots else _by_share(pool, data.seed, not test)
        how = f"Drew from {counted(len(pool), 'training row')}:" if test else f"Split {counted(len(pool), 'row')} into"
    # Outputs that `eval` is given match the test file line for line, so there a task without labels keeps every row.
    if labels or not test_is_enough:
        test = unseen_test(test, [*train, *dev], "train or dev", remarks)
    test = test or rest
    remarks.notes.append(f"{how} {len(train):,} train, {len(dev):,} dev, {len(test):,} test")
    if not dev:
        remarks.warnings.append("No class has a different text to spare, so dev is a copy of train. Add more.")
    sizes = Counter(label for example in pool for label in example.labels)
    if shots and (few := [label for label in labels if sizes[label] < shots * (1 if "dev" in given else 2)]):
        remarks.warnings.append(f"Too few rows for data.shots={shots} of {listed(few)}: used what there is.")
    elif rare := [label for label in labels if sizes[label] < 3 and "dev" not in given]:
        remarks.warnings.append(
            f"Too few rows have the label {listed(rare)} to learn and test it. Label 8 or more of each."
        )
    return Splits(train, dev or train, test, labels, test_was_drawn=bool(test) and not (shots or given.get("test")))


def unseen_test(test: Sequence[Example], learned: Sequence[Example], where: str, remarks: Remarks) -> list[Example]:
    """Returns the test rows that are no copy of a learned row. `where` tells the user where those rows are."""
    kept = unseen(test, learned)
    if test and not kept:
        raise UserError(
            f"Every test row is a copy of a row in {where}, so a score on them would mean nothing. "
            "Set data.test to rows that were not learned from."
        )
    _report_left_out("test", test, kept, where, remarks)
    return kept


def with_unseen_test(splits: Splits, learned: Sequence[Example], where: str, remarks: Remarks) -> Splits:
    """Drawn test rows were given to learn from, so those that cannot be scored move to train."""
    test = unseen_test(splits.test, learned, where, remarks)
    moved = left_out(splits.test, test) if splits.test_was_drawn else []
    return replace(splits, train=[*splits.train, *moved], test=test)


def left_out(rows: Sequence[Example], kept: Sequence[Example]) -> list[Example]:
    stayed = set(map(id, kept))
    return [row for row in rows if id(row) not in stayed]


def with_test_limit(splits: Splits, limit: int | None, remarks: Remarks) -> Splits:
    """Moves drawn test rows beyond the limit to train, since they would be neither scored nor learned from."""
    if not splits.test_was_drawn or limit is None or len(splits.test) <= limit:
        return splits
    test: list[Example] = []
    train = list(splits.train)
    # Drawn rows are in a random order, so the first of them are a fair sample.
    for group in _grouped(splits.test):
        (test if len(test) + len(group) <= limit else train).extend(group)
    remarks.notes.append(f"Kept {len(test):,} of the test rows (data.max_test), so train has {len(train):,}")
    return replace(splits, train=train, test=test, test_was_drawn=bool(test))


def _apart(
    train: list[Example], dev: list[Example], has_test: bool, seed: int, remarks: Remarks
) -> tuple[list[Example], list[Example]]:
    """A dev split that only repeats train can still choose a prompt, but it cannot give the run's score."""
    if kept := unseen(dev, train):
        _report_left_out("dev", dev, kept, "train", remarks)
        return train, kept
    if has_test:
        remarks.warnings.append("The dev split is a copy of train, so its scores will be too hopeful.")
        return train, dev
    remarks.warnings.append("The dev split is a copy of train, so another is drawn from train in its place.")
    return _by_share(train, seed, with_test=False)[:2]


def _report_left_out(split: str, rows: Sequence[Example], kept: list[Example], where: str, remarks: Remarks) -> None:
    if texts := [" ".join(row.fields.values()) for row in left_out(rows, kept)]:
        remarks.warnings.append(
            f"Left out {len(texts):,} of {counted(len(rows), f'{split} row')} as copies of rows in {where}: "
            f"{listed(texts, 2)}."
        )


def _grouped(rows: Sequence[Example]) -> list[list[Example]]:
    groups = defaultdict(list)
    for row, number in zip(rows, copy_groups(rows), strict=True):
        groups[number].append(row)
    return list(groups.values())


def _by_share(examples: Sequence[Example], seed: int, with_test: bool) -> Parts:
    """50/20/30, or the same 5:2 when test comes from elsewhere."""
    whole = 10 if with_test else 7
    seen = 0
    in_train = 0
    in_dev = 0

    def quota(count: int) -> tuple[int, int]:
        # Each class makes up for the rounding of those before it, so that the totals come out right.
        nonlocal seen, in_train, in_dev
        seen += count
        spare = 1 if with_test and count > 2 else 0
        train = max(min(_near(seen * 5 / whole - in_train, count * 5 / whole), count - 1 - spare), 1)
        dev = min(max(_near(seen * 2 / whole - in_dev, count * 2 / whole), 1), count - train - spare)
        dev = dev if with_test else count - train
        in_train = in_train + train
        in_dev = in_dev + dev
        return train, dev

    return _deal(examples, seed, quota, copies_last=False)


def _by_shots(examples: Sequence[Example], seed: int, shots: int, *, with_dev: bool = True) -> Parts:
    """`shots` a class in train and in dev, and the rest. A class that is short of them fills train first."""

    def quota(count: int) -> tuple[int, int]:
        train = max(min(shots, count - max(count // 4, 1)), 1)
        return (train, min(shots, count - train)) if with_dev else (min(shots, count), 0)

    return _deal(examples, seed, quota, copies_last=True)


def _near(wanted: float, share: float) -> int:
    return min(max(round(wanted), int(share)), int(share) + 1)


def _deal(examples: Sequence[Example], seed: int, quota: Quota, *, copies_last: bool) -> Parts:
    # The rows are sorted, so that their order in the file plays no part.
    groups = _grouped(sorted(examples, key=lambda row: (text_key(row), row.labels, *row.fields.values())))
    keys = list(range(len(groups)))
    random.Random(seed).shuffle(keys)
    sizes = Counter(example.label for example in examples)
    by_label = defaultdict(list)
    # Copies stay together, so drawing them last keeps the number of shots exact.
    for key in sorted(keys, key=lambda key: copies_last and len(groups[key]) > 1):
        rarest = min((sizes[example.label], example.label) for example in groups[key])[1]
        by_label[rarest].append(key)
    part_of: dict[int, int] = {}
    for label in sorted(by_label):
        train, dev = quota(len(by_label[label]))
        part_of |= {key: 0 if at < train else 1 if at < train + dev else 2 for at, key in enumerate(by_label[label])}
    # If each text of a label was dealt under another label, one of them moves to train, which needs every label.
    for label in sorted(sizes.keys() - by_label.keys()):
        holders = [key for key in keys if any(example.label == label for example in groups[key])]
        part_of[min(holders, key=part_of.__getitem__)] = 0
    parts: Parts = ([], [], [])
    for key in keys:
        parts[part_of[key]].extend(groups[key])
    return parts


def _repeats(given: Given) -> Iterator[str]:
    """Warns of texts that repeat within a split."""
    keys = {split: Counter(map(text_key, examples)) for split, examples in given.items()}
    for split, counts in keys.items():
        if extra := counts.total() - len(counts):
            where = f"The {split} data" if len(given) > 1 else "The data"
            example = max(counts, key=counts.__getitem__)
            message = f"{where} has {counted(extra, 'duplicate row')}, all kept, such as {quoted(' '.join(example))}."
            labels = Counter(key for key, _ in {(text_key(each), each.label) for each in given[split]})
            if clashes := [" ".join(key) for key in counts if labels[key] > 1]:
                message += f" The labels conflict for {counted(len(clashes), 'text')}: {listed(clashes, 2)}."
                message += " If a text may have several labels, set task=multilabel."
            yield message
