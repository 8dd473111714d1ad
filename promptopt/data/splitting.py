"""Seeded, stratified splits that share no text, and checks on the splits that users bring."""

import random
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations

from promptopt.data.examples import Example, Splits
from promptopt.data.remarks import Remarks, counted, listed, quoted
from promptopt.errors import UserError
from promptopt.settings import DataSettings

TextKey = tuple[str, ...]
# Given a class's number of distinct texts, how many go to train and to dev. The rest go to test.
Quota = Callable[[int], tuple[int, int]]
Parts = tuple[list[Example], list[Example], list[Example]]


def arrange(
    given: Mapping[str, list[Example]],
    labels: Sequence[str],
    data: DataSettings,
    remarks: Remarks,
    test_is_enough: bool,
) -> Splits:
    """The given splits, and the missing ones drawn from train."""
    pool, dev, test, shots, seed = given.get("train"), given.get("dev"), given.get("test"), data.shots, data.seed
    if not pool:
        if test and test_is_enough:
            remarks.warnings.extend(repeat_warnings({"test": test}))
            return Splits([], [], test, labels)
        key, what = ("data.test", "data to evaluate on") if test_is_enough else ("data.train", "training data")
        raise UserError(f"There is no {what}. Set {key} to a file, or data.dir to a folder with a file for each split.")
    if dev is not None:
        train, dev = (split_by_shots(part, seed, shots, with_dev=False)[0] if shots else part for part in (pool, dev))
        taken = f"Took {shots} a class from train and dev:" if shots else "Using"
        remarks.note(f"{taken} {len(train):,} train, {len(dev):,} dev, {len(test or ()):,} test rows")
    else:
        train, dev, rest = split_by_shots(pool, seed, shots) if shots else split_by_share(pool, seed, test is None)
        made = f"{len(train):,} train, {len(dev):,} dev"
        if test is None:
            remarks.note(f"Split {counted(len(pool), 'row')} into {made}, {len(test := rest):,} test")
        else:
            remarks.note(f"Drew {made} from {counted(len(pool), 'training row')}; {len(test):,} test")
    used = {"train": train, "dev": dev, "test": test or []}
    remarks.warnings.extend(repeat_warnings(given if len(given) == 1 else used))
    if not dev:
        remarks.warn("No class has an example to spare, so dev is a copy of train. Add more rows.")
    sizes = Counter(example.label for example in pool)
    if shots and (few := [label for label in labels if sizes[label] < shots * (1 if "dev" in given else 2)]):
        remarks.warn(f"Too few rows for data.shots={shots} of {listed(few)}: used what there is.")
    elif rare := [label for label in labels if sizes[label] < 3 and "dev" not in given]:
        fix = "Check the spelling, or add rows."
        remarks.warn(f"Fewer than 3 rows have the label {listed(rare)}, too few to be in every split. {fix}")
    return Splits(train, dev or train, test or [], labels)


def text_key(example: Example) -> TextKey:
    """Texts that differ only in case or spacing would leak between splits just as copies do."""
    return tuple(" ".join(unicodedata.normalize("NFC", text).casefold().split()) for text in example.fields.values())


def split_by_share(examples: Sequence[Example], seed: int, with_test: bool) -> Parts:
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
