"""Which rows a run gets: seeded, stratified splits that share no copies, and a sample of the unlabelled rows."""

import random
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace

from promptopt.data.examples import Example, Remarks, Splits, counted, listed, quoted
from promptopt.data.labels import label_key, natural_order, tidy
from promptopt.data.sameness import TextKey, copy_groups, one_of_each, text_key, unseen
from promptopt.data.sources import Inputs
from promptopt.data.table import MAX_FILE_BYTES, MAX_ROWS
from promptopt.errors import UserError
from promptopt.settings import DataSettings, TaskSettings

Given = Mapping[str, list[Example]]
KEPT_ROWS = 2000  # A run keeps this many unlabelled rows.
FEWEST_A_LABEL = 4  # With fewer unlabelled rows a label than this, guessed labels add too little to matter.
ROWS_A_LABEL = 2  # A label without examples needs this many unlabelled rows to be learned from.
JUDGE_EXAMPLES = 500  # A style judge is fitted on at most this many examples of each style, and tested on as many.


def arrange(given: Given, labels: Sequence[str], data: DataSettings, remarks: Remarks, test_is_enough: bool) -> Splits:
    """Return the given splits, less the copies of an earlier split's rows, and draw the missing ones from train."""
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
        train, dev = (_deal(part, data.seed, shots, 1)[0] if shots else part for part in (pool, given["dev"]))
        how = f"Took {shots} a class from train and dev:" if shots else "Using"
        if unseen_dev := _without_copies("dev", dev, train, "train", remarks):
            dev = unseen_dev
        elif test:  # Such a dev split can still choose a prompt, but it cannot give the run's score.
            remarks.warnings.append("The dev split is a copy of train, so its scores will be too hopeful.")
        else:
            remarks.warnings.append("The dev split is a copy of train, so another is drawn from train in its place.")
            train, dev, _ = _deal(train, data.seed, None, 2)
    else:
        train, dev, rest = _deal(pool, data.seed, shots, 2 if test else 3)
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
        remarks.warnings.append(f"Too few rows have the label {listed(rare)} to learn and test it. Label 8 or more.")
    return Splits(train, dev or train, test, labels, test_was_drawn=bool(rest) and not (shots or given.get("test")))


def _deal(examples: Sequence[Example], seed: int, shots: int | None, ways: int) -> list[list[Example]]:
    """Return train, dev and the rest. `ways` says how many of train, dev and test must be drawn."""
    # The rows are sorted, so that their order in the file plays no part.
    groups = _grouped(sorted(examples, key=lambda row: (text_key(row), row.labels, *row.fields.values())))
    random.Random(seed).shuffle(groups)
    sizes = Counter(example.label for example in examples)
    by_label = defaultdict(list)
    # Copies stay together, so drawing them last keeps the number of shots exact.
    for index, group in sorted(enumerate(groups), key=lambda pair: bool(shots) and len(pair[1]) > 1):
        by_label[min((sizes[row.label], row.label) for row in group)[1]].append(index)
    part_of: dict[int, int] = {}
    classes = [by_label[label] for label in sorted(by_label)]
    for own, (train, dev) in zip(classes, _quotas(list(map(len, classes)), shots, ways), strict=True):
        part_of |= {index: 0 if at < train else 1 if at < train + dev else 2 for at, index in enumerate(own)}
    # If each text of a label was dealt under another label, one of them moves to train, which needs every label.
    for label in sorted(sizes.keys() - by_label.keys()):
        holders = [index for index, group in enumerate(groups) if any(row.label == label for row in group)]
        part_of[min(holders, key=part_of.__getitem__)] = 0
    return [[row for index, group in enumerate(groups) if part_of[index] == part for row in group] for part in range(3)]


def _quotas(counts: Sequence[int], shots: int | None, ways: int) -> Iterator[tuple[int, int]]:
    """Yield how many of each class go to train and to dev: `shots` to each, or else 50/20/30 or 5:2 of the class."""
    whole = 10 if ways == 3 else 7
    seen = in_train = in_dev = 0

    def share(count: int, parts: int, dealt: int) -> int:
        """Each class makes up for the rounding of those before it, so that the totals come out right."""
        least = count * parts // whole
        return min(max(round(seen * parts / whole - dealt), least), least + 1)

    for count in counts:
        seen += count
        if shots:
            train = min(shots, count if ways == 1 else max(count - max(count // 4, 1), 1))
            dev = min(shots, count - train)
        else:
            room = count - 1 if ways == 3 and count > 2 else count
            train = max(min(share(count, 5, in_train), room - 1), 1)
            dev = min(max(share(count, 2, in_dev), 1), room - train) if ways == 3 else count - train
        in_train += train
        in_dev += dev
        yield train, dev


def _grouped(rows: Sequence[Example]) -> list[list[Example]]:
    groups = defaultdict(list)
    for row, number in zip(rows, copy_groups(rows), strict=True):
        groups[number].append(row)
    return list(groups.values())


def _repeats(given: Given) -> Iterator[str]:
    """Yield a warning for each split in which texts repeat."""
    for split, rows in given.items():
        counts = Counter(map(text_key, rows))
        if extra := len(rows) - len(counts):
            where = f"The {split} data" if len(given) > 1 else "The data"
            example = " ".join(max(counts, key=counts.__getitem__))
            message = f"{where} has {counted(extra, 'duplicate row')}, all kept, such as {quoted(example)}."
            labels = Counter(key for key, _ in {(text_key(row), row.label) for row in rows})
            if clashes := [" ".join(key) for key in counts if labels[key] > 1]:
                message += f" The labels conflict for {counted(len(clashes), 'text')}: {listed(clashes, 2)}."
                message += " If a text may have several labels, set task=multilabel."
            yield message


def _without_copies(
    split: str, rows: Sequence[Example], learned: Sequence[Example], where: str, remarks: Remarks
) -> list[Example]:
    kept = unseen(rows, learned)
    if kept and (texts := [" ".join(row.fields.values()) for row in left_out(rows, kept)]):
        share = f"{len(texts):,} of {counted(len(rows), f'{split} row')}"
        remarks.warnings.append(f"Left out {share} as copies of rows in {where}: {listed(texts, 2)}.")
    return kept


def unseen_test(test: Sequence[Example], learned: Sequence[Example], where: str, remarks: Remarks) -> list[Example]:
    """Return the test rows that are no copy of a learned row. `where` tells the user where those rows are."""
    kept = _without_copies("test", test, learned, where, remarks)
    if test and not kept:
        problem = f"Every test row is a copy of a row in {where}, so a score on them would mean nothing"
        raise UserError(f"{problem}. Set data.test to rows that were not learned from.")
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
    """Move drawn test rows beyond the limit to train, since they would be neither scored nor learned from."""
    if not splits.test_was_drawn or limit is None or len(splits.test) <= limit:
        return splits
    test: list[Example] = []
    train = list(splits.train)
    # Drawn rows are in a random order, so the first of them are a fair sample.
    for group in _grouped(splits.test):
        (test if len(test) + len(group) <= limit else train).extend(group)
    remarks.notes.append(f"Kept {len(test):,} of the test rows (data.max_test), so train has {len(train):,}")
    return replace(splits, train=train, test=test, test_was_drawn=bool(test))


def by_style(splits: Splits, task: TaskSettings, seed: int, remarks: Remarks) -> Splits:
    """The inputs of style transfer are the rows that lack the target style. A judge is fitted on all styles."""
    parts = [splits.train, splits.dev, splits.test]
    styles = {label_key(row.label): tidy(row.label) for part in parts for row in part if row.label}
    target = label_key(task.target or "")
    key, name = ("task.target", task.target) if task.source is None else ("task.source", task.source)
    if styles and label_key(name or "") not in styles:
        other = ", or task.source to the one to rewrite" if task.judge and task.source is None else ""
        found = listed(natural_order(styles.values()))
        raise UserError(f"{key} is {name!r}, but the styles in the data are {found}. Set {key} to one of them{other}.")
    rewritten = {"", *(styles.keys() - {target} if task.source is None else [label_key(task.source)])}
    train, dev, test = ([replace(row, label="") for row in part if label_key(row.label) in rewritten] for part in parts)
    if not (train and dev if splits.train else test):
        raise UserError(f"There are too few texts to rewrite. Add some whose style is not {task.target!r}.")
    if styles:
        remarks.notes.append(f"Rewriting {len(train):,} train, {len(dev):,} dev, {len(test):,} test rows")
    if task.judge:
        return Splits(train, dev, test, [])
    known = {label_key(row.label) for row in splits.train if row.label}
    fitting = {"train": _judge_rows(splits.train, known, seed), "dev": _judge_rows(splits.dev, known, seed)}
    if target not in known or len(known) < 2 or not fitting["dev"]:
        raise UserError(
            f"Without task.judge, a judge is fitted on the training data, which needs labelled examples of "
            f"{task.target!r} and of another style. Add those, or set task.judge to a Hugging Face classifier."
        )
    return Splits(train, dev, test, [], fitting)


def _judge_rows(rows: Sequence[Example], styles: Container[str], seed: int) -> list[Example]:
    found = defaultdict(list)
    for row in random.Random(seed).sample(rows, len(rows)):
        if (style := label_key(row.label)) in styles:
            found[style].append(Example(row.fields, style))
    return [row for own in found.values() for row in own[:JUDGE_EXAMPLES]]


def sample_rows(inputs: Inputs, data: DataSettings, splits: Splits, remarks: Remarks) -> list[Example]:
    """Return a uniform sample of the different texts of data.unlabelled that are not in dev or test.

    `suggest` writes an apostrophe before a text that looks like a formula. The rows that such labelled texts came
    from are returned too, so that the apostrophe can be taken off again.
    """
    draw = random.Random(data.seed)
    held_out = set(map(text_key, [*splits.dev, *splits.test]))
    guarded = {text_key(row) for row in [*splits.train, *splits.dev, *splits.test] if _has_apostrophe(row)}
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
        if (key := text_key(example)) in guarded:
            originals.setdefault(key, example)
        elif any(key) and key not in held_out and hash(key) not in met:
            met.add(hash(key))
            if len(met) <= KEPT_ROWS:
                kept.append(example)
            elif (place := draw.randrange(len(met))) < KEPT_ROWS:
                kept[place] = example
    remarks.notes.append(f"Read {counted(read, 'unlabelled row')} of {data.unlabelled}, and kept {len(kept):,}")
    if kept:
        remarks.notes.append(f"One of them: {' '.join(quoted(text, 80) for text in kept[0].fields.values())}")
    elif not originals:
        remarks.warnings.append(f"data.unlabelled has no effect: {data.unlabelled} has no text but dev's and test's.")
    remarks.warnings.extend(inputs.warnings)
    return [*kept, *originals.values()]


def with_pool(splits: Splits, pool: Sequence[Example], held_out: Sequence[Example], seed: int) -> Splits:
    """The pool keeps one row of each group of copies, no copy of a labelled row, and no text that is `held_out`."""
    train, dev, test = (as_in_pool(part, pool) for part in (splits.train, splits.dev, splits.test))
    excluded = set(map(text_key, held_out)) if pool else set()
    rows = one_of_each([row for row in pool if text_key(row) not in excluded], [*train, *dev, *test])
    kept = random.Random(seed).sample(rows, min(len(rows), KEPT_ROWS))
    return replace(splits, train=train, dev=dev, test=test, unlabelled=kept)


def check_missing(splits: Splits, task: TaskSettings, remarks: Remarks) -> None:
    """A class without examples is learned from the unlabelled rows or, among several labels, from its name."""
    is_multilabel = task.kind == "multilabel"
    present = {label for row in [*splits.train, *(splits.dev if is_multilabel else ())] for label in row.labels}
    if not (missing := [label for label in splits.labels if label not in present]):
        return
    problem = f"There is no example of {listed(missing)}"
    if is_multilabel:
        remarks.warnings.append(f"{problem} in train or dev, so only the name tells it apart.")
    elif task.verbalizer != "fitted":
        raise UserError(f"{problem}. Add some, or set task.verbalizer=fitted.")
    elif len(splits.unlabelled) < ROWS_A_LABEL * len(missing):
        rows = counted(len(splits.unlabelled), "row")
        raise UserError(f"{problem}, and data.unlabelled has only {rows}. Add rows, or change task.labels.")
    elif present:
        remarks.warnings.append(f"{problem}, so the unlabelled rows most like it stand in.")


def as_in_pool(rows: Sequence[Example], pool: Sequence[Example]) -> list[Example]:
    """Return the rows without the apostrophe that `suggest` wrote before a text of the pool."""
    originals = {text_key(row): row.fields for row in pool}
    return [
        replace(row, fields=originals.get(text_key(row), row.fields)) if _has_apostrophe(row) else row for row in rows
    ]


def _has_apostrophe(row: Example) -> bool:
    return any(text.startswith("'") for text in row.fields.values())
