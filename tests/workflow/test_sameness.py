from pathlib import Path

import pytest

from promptopt.data.examples import Example
from promptopt.data.sameness import copy_groups
from promptopt.runs.folder import RunFolder
from promptopt.workflows.splits import stored_splits
from tests.tiny import ROWS, write_csv

LONG = "I ordered a blue kettle from your shop last week and it still has not been sent to my address"
CHINESE = "我上个星期在你们的商店订购了一个蓝色的水壶但是到现在还没有发货"


def groups(*texts, labels=None):
    return copy_groups([Example({"text": text}, labels[index] if labels else "") for index, text in enumerate(texts)])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Refund", " REFUND\n"),
        ("caf\u00e9 \uff21", "cafe\u0301 a\u200b"),
        ("=1+1", "'=1+1"),
        ("Help!", "Help! Thanks."),
        ("my card is lost", "my card is lost Thanks."),
        ("Ticket 17: my parcel never came", "Ticket 18: my parcel never came"),
        ("Where is order A48211 now", "Where is order B90377 now"),
        ("Please reset my old password.\nBest, Anna", "Please reset my old password.\nRegards, Omar Aziz"),
        (LONG, LONG.replace("blue", "red")),
        ("我的卡丢了", "我的卡丢了谢谢。"),
        (CHINESE, CHINESE.replace("蓝", "红")),
        ("บัตรของฉันหาย", "บัตรของฉันหาย, ขอบคุณ"),
    ],
)
def test_copies_share_a_group(first, second):
    assert groups(first, "something else", second) == [0, 1, 0]


@pytest.mark.parametrize(
    "texts",
    [
        ("good", "not good"),
        ("I want to open an account", "I want to close an account"),
        ("What is the capital of France?", "What is the capital of Spain?"),
        ("I give it 1 star out of 5", "I give it 5 star out of 5"),
        ("error 404", "error 500"),
        ("Hello, refund please", "Hello, new password"),
        ("我想查询信用卡的账单", "我想查询借记卡的账单"),
        ("so \U0001f600", "so \U0001f621"),
        ("?", "!"),
    ],
)
def test_short_texts_that_differ_stay_apart(texts):
    assert groups(*texts) == [0, 1]


def test_another_label_sets_a_near_copy_apart_but_not_the_same_text():
    assert groups(LONG, LONG.replace("not", "now"), LONG.upper(), labels="abc") == [0, 1, 0]


def test_a_shared_form_makes_no_copies_and_hides_none():
    texts = [f"{LONG}. {LONG[::-1]}. {text}" for text, _ in ROWS[:40]]
    assert groups(*texts) == list(range(40))
    assert groups(*texts, texts[0] + " Thanks.")[-1] == 0


def test_one_text_under_many_ticket_numbers_is_one_group():
    assert set(groups(*(f"#{number} my parcel never came" for number in range(500)))) == {0}


def test_every_field_must_be_a_copy():
    rows = [Example({"context": LONG, "question": question}, "") for question in ("Who?", "When?", "who? ")]
    assert copy_groups(rows) == [0, 1, 0]


def loaded(cli, models, *data):
    cli("train", *models, "task.effort=fast", "budget.steps=0", "run.dir=run", *data)
    return stored_splits(RunFolder(Path("run")))


def originals(rows):
    return [row.fields["text"].removesuffix(" Thanks.") for row in rows]


def test_copies_stay_on_one_side_and_every_row_is_kept(cli, models):
    rows = [(text + ending, label) for text, label in ROWS[:60] for ending in ("", " Thanks.")]
    splits = loaded(cli, models, f"data.train={write_csv(Path('rows.csv'), rows)}", "data.max_test=11")
    sides = [originals(part) for part in (splits.train, splits.dev, splits.test)]
    assert list(map(len, sides)) == [86, 24, 10] and [len(set(side)) for side in sides] == [43, 12, 5]


def test_copies_leave_the_test_rows_and_the_pool(cli, models):
    thanked = [(text + " Thanks.", label) for text, label in ROWS]
    train = write_csv(Path("train.csv"), ROWS[:30])
    test = write_csv(Path("test.csv"), thanked[20:50])
    pool = write_csv(Path("pool.csv"), [*[ROWS[60]] * 5000, *ROWS[:80], *thanked[:80]])
    splits = loaded(cli, models, f"data.train={train}", f"data.test={test}", f"data.unlabelled={pool}")
    assert originals(splits.test) == [text for text, _ in ROWS[30:50]]
    assert sorted(originals(splits.unlabelled)) == sorted(text for text, _ in ROWS[50:80])
    assert "Every test row is a copy" in cli("train", *models, f"data.train={train}", f"data.test={train}", code=2).err
