import pytest

from promptopt.data.examples import Example
from promptopt.data.sameness import copy_groups
from tests.tiny import ROWS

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
