"""Seeded, stratified splits that share no text, and checks on the splits that users bring."""

import random
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations

from promptopt.data.examples import Example
from promptopt.data.remarks import counted, listed, quoted

TextKey = tuple[str, ...]
# Given a class's number of distinct texts, how many go to train and to dev. The rest go to test.
Quota = Callable[[int], tuple[int, int]]
Parts = tuple[list[Example], list[Example], list[Example]]


def text_key(example: Example) -> TextKey:
    """Texts that differ only in case or spacing would leak between splits just as copies do."""
    return tuple(" ".join(unicodedata.normalize("NFC", text).casefold().split()) for text in example.fields.values())


def split_by_share(examples: Sequence[Example], seed: int, *, with_test: bool) -> Parts:
    """50/20/30, or the same 5:2 when test comes from elsewhere."""
    whole = 10 if with_test else 7
    seen = in_train = in_dev = 0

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


def split_by_shots(examples: Sequence[Example], seed: int, shots: int, *, with_dev: bool = True) -> Parts:
    """`shots` a class in train and in dev, and the rest. A class that is short of them fills train first."""

    def quota(count: int) -> tuple[int, int]:
        if not with_dev:
            return min(shots, count), 0
        train = max(min(shots, count - max(count // 4, 1)), 1)
        return train, min(shots, count - train)

    return _deal(examples, seed, quota, copies_last=True)


def _near(wanted: float, share: float) -> int:
    return min(max(round(wanted), int(share)), int(share) + 1)


def _deal(examples: Sequence[Example], seed: int, quota: Quota, *, copies_last: bool) -> Parts:
    groups: dict[TextKey, list[Example]] = defaultdict(list)
    for example in examples:
        groups[text_key(example)].append(example)
    # Sorted first, so that the order of the rows plays no part.
    keys = sorted(groups)
    random.Random(seed).shuffle(keys)
    sizes = Counter(example.label for example in examples)
    by_label = defaultdict(list)
    # Copies stay together, so drawing them last keeps the number of shots exact.
    for key in sorted(keys, key=lambda key: copies_last and len(groups[key]) > 1):
        rarest = min((sizes[example.label], example.label) for example in groups[key])[1]
        by_label[rarest].append(key)
    part_of: dict[TextKey, int] = {}
    for label in sorted(by_label):
        train, dev = quota(len(by_label[label]))
        for position, key in enumerate(by_label[label]):
            part_of[key] = 0 if position < train else 1 if position < train + dev else 2
    # A label whose every text also has a rarer label has had no quota of its own.
    for label in sorted(sizes.keys() - by_label.keys()):
        holders = [key for key in keys if any(example.label == label for example in groups[key])]
        part_of[min(holders, key=part_of.__getitem__)] = 0
    parts: Parts = ([], [], [])
    for key in keys:
        parts[part_of[key]].extend(sorted(groups[key], key=lambda one: (one.label, *one.fields.values())))
    return parts


def repeat_warnings(given: Mapping[str, Sequence[Example]]) -> list[str]:
    """Texts that repeat within a split, and texts that two splits share."""
    warnings = []
    keys = {split: [text_key(example) for example in examples] for split, examples in given.items()}
    for split, examples in given.items():
        labels = defaultdict(list)
        for key, example in zip(keys[split], examples, strict=True):
            labels[key].append(example.label)
        if repeated := [key for key, found in labels.items() if len(found) > 1]:
            where = f"The {split} data" if len(given) > 1 else "The data"
            message = (
                f"{where} has {counted(len(examples) - len(labels), 'duplicate row')}, such as "
                f"{quoted(' '.join(repeated[0]))}. Duplicates are kept."
            )
            if clashes := [key for key in repeated if len(set(labels[key])) > 1]:
                message += (
                    f" The labels conflict for {counted(len(clashes), 'text')}, such as "
                    f"{quoted(' '.join(clashes[0]))} ({listed(sorted(set(labels[clashes[0]])))})."
                )
            warnings.append(message)
    for first, second in combinations(given, 2):
        earlier = set(keys[first])
        shared = [key for key in keys[second] if key in earlier]
        if shared and earlier == set(keys[second]):
            warnings.append(f"The {second} split is a copy of {first}, so its scores will be too hopeful.")
        elif shared:
            warnings.append(
                f"The {first} and {second} splits overlap in {counted(len(shared), 'row')} of {second}'s "
                f"{len(keys[second]):,}, such as {quoted(' '.join(shared[0]))}."
            )
    return warnings
