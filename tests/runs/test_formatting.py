import pytest

from promptopt.runs.formatting import aligned, duration, quoted, visible


def test_control_characters_are_escaped_and_real_text_is_kept():
    assert visible("a\n\t\x1b[2J\x9b\u202e\u2028") == r"a\n\t\x1b[2J\x9b\u202e\u2028"
    assert visible("café 好 👩\u200d💻") == "café 好 👩\u200d💻"


def test_a_quoted_prompt_tells_a_backslash_from_a_line_break():
    assert quoted(' "\\n\n') == r'" \"\\n\n"'


@pytest.mark.parametrize(
    ("seconds", "text"), [(0.2, "0 s"), (59.7, "1 min 0 s"), (192.4, "3 min 12 s"), (7500, "2 h 5 min")]
)
def test_durations(seconds, text):
    assert duration(seconds) == text


def test_wide_characters_keep_columns_aligned():
    assert aligned([["好好", "1"], ["abc", "22"]]) == "好好   1\nabc   22"
