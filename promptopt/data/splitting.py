"""Seeded, stratified splits that share no text, and checks on the splits that users bring."""

import random
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations

from promptopt.data.examples import Example, Splits
from promptopt.data.remarks import Remarks, counted, listed, quoted
from promptopt.errors import UserError
from promptopt.settings import DataSettings

Given = dict[str, list[Example]]
TextKey = tuple[str, ...]
Quota = Callable[[int], tuple[int, int]]  # of a class's distinct texts, how many go to train and how many to dev
Parts = tuple[list[Example], list[Example], list[Example]]


def arrange(given: Given, labels: Sequence[str], data: DataSettings, remarks: Remarks, test_is_enough: bool) -> Splits:
    """The given splits, and the missing ones drawn from train."""
    pool, dev, test, shots = given.get("train", []), given.get("dev"), given.get("test", []), data.shots
    if not pool:
        if test and test_is_enough:
            remarks.warnings.extend(_repeats({"test": test}))
            return Splits([], [], test, labels)
        key, what = ("data.test", "data to evaluate on") if test_is_enough else ("data.train", "training data")
        raise UserError(f"There is no {what}. Set {key} to a file, or data.dir to a folder with a file for each split.")
    if dev is not None:
        train, dev = (_by_shots(part, data.seed, shots, with_dev=False)[0] if shots else part for part in (pool, dev))
        how = f"Took {shots} a class from train and dev:" if shots else "Using"
    else:
        train, dev, rest = _by_shots(pool, data.seed, shots) if shots else _by_share(pool, data.seed, not test)
        how = f"Drew from {counted(len(pool), 'training row')}:" if test else f"Split {counted(len(pool), 'row')} into"
        test = test or rest
    remarks.notes.append(f"{how} {len(train):,} train, {len(dev):,} dev, {len(test):,} test")
    remarks.warnings.extend(_repeats(given if len(given) == 1 else {"train": train, "dev": dev, "test": test}))
    if not dev:
        remarks.warnings.append("No class has a different text to spare, so dev is a copy of train. Add more.")
    sizes = Counter(example.label for example in pool)
    if shots and (few := [label for label in labels if sizes[label] < shots * (1 if "dev" in given else 2)]):
        remarks.warnings.append(f"Too few rows for data.shots={shots} of {listed(few)}: used what there is.")
    elif rare := [label for label in labels if sizes[label] < 3 and "dev" not in given]:
        remarks.warnings.append(
            f"Too few rows have the label {listed(rare)} to learn and test it. Label 8 or more of each."
        )
    return Splits(train, dev or train, test, labels, test_was_drawn=bool(test) and not (shots or given.get("test")))


def text_key(example: Example) -> TextKey:
    """Texts that differ only in case or spacing would leak between splits just as copies do."""
    return tuple(map(folded, example.fields.values()))


def folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def _by_share(examples: Sequence[Example], seed: int, with_test: bool) -> Parts:
    """50/20/30, or the same 5:2 when test comes from elsewhere."""
    whole, seen, in_train, in_dev = 10 if with_test else 7, 0, 0, 0

    def quota(count: int) -> tuple[int, int]:
        # Each class makes up for the rounding of those before it, so that the totals come out right.
        nonlocal seen, in_train, in_dev
        seen += count
        spare = 1 if with_test and count > 2 else 0
        train = max(min(_near(seen * 5 / whole - in_train, count * 5 / whole), count - 1 - spare), 1)
        dev = min(max(_near(seen * 2 / whole - in_dev, count * 2 / whole), 1), count - train - spare)
        dev = dev if with_test else count - train
        in_train, in_dev = in_train + train, in_dev + dev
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
    groups: dict[TextKey, list[Example]] = defaultdict(list)
    for example in examples:
        groups[text_key(example)].append(example)
    keys = sorted(groups)  # so that the order of the rows plays no part
    random.Random(seed).shuffle(keys)
    sizes, by_label = Counter(example.label for example in examples), defaultdict(list)
    # Copies stay together, so drawing them last keeps the number of shots exact.
    for key in sorted(keys, key=lambda key: copies_last and len(groups[key]) > 1):
        rarest = min((sizes[example.label], example.label) for example in groups[key])[1]
        by_label[rarest].append(key)
    part_of: dict[TextKey, int] = {}
    for label in sorted(by_label):
        train, dev = quota(len(by_label[label]))
        part_of |= {key: 0 if at < train else 1 if at < train + dev else 2 for at, key in enumerate(by_label[label])}
    # If each text of a label was dealt under another label, one of them moves to train, which needs every label.
    for label in sorted(sizes.keys() - by_label.keys()):
        holders = [key for key in keys if any(example.label == label for example in groups[key])]
        part_of[min(holders, key=part_of.__getitem__)] = 0
    parts: Parts = ([], [], [])
    for key in keys:
        parts[part_of[key]].extend(sorted(groups[key], key=lambda one: (one.label, *one.fields.values())))
    return parts


def _repeats(given: Given) -> Iterator[str]:
    """Warnings about texts that repeat within a split, and texts that two splits share."""
    keys = {split: Counter(map(text_key, examples)) for split, examples in given.items()}
    for split, counts in keys.items():
        if extra := counts.total() - len(counts):
            where, example = f"The {split} data" if len(given) > 1 else "The data", max(counts, key=counts.__getitem__)
            message = f"{where} has {counted(extra, 'duplicate row')}, all kept, such as {quoted(' '.join(example))}."
            labels = Counter(key for key, _ in {(text_key(each), each.label) for each in given[split]})
            if clashes := [" ".join(key) for key in counts if labels[key] > 1]:
                message += f" The labels conflict for {counted(len(clashes), 'text')}: {listed(clashes, 2)}."
                message += " If a text may have several labels, set task=multilabel."
            yield message
    for first, second in combinations(given, 2):
        if keys[first] and set(keys[first]) == set(keys[second]):
            yield f"The {second} split is a copy of {first}, so its scores will be too hopeful."
        elif shared := [" ".join(key) for key in keys[second].elements() if key in keys[first]]:
            yield f"The {first} and {second} splits overlap in {counted(len(shared), 'row')}: {listed(shared, 2)}."
