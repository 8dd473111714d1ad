import pytest

from promptopt.errors import UserError
from promptopt.prompts.prompt import Template


@pytest.mark.parametrize(
    ("source", "prompt", "expected"),
    [
        ("{text} {prompt} {mask} .", "", "{text} {mask} ."),
        ("{prompt} {mask} : {text}", "", "{mask} : {text}"),
        ("{text}{prompt}{mask}", "", "{text}{mask}"),
        ("{text} {prompt} {mask}", " It was ", "{text}  It was  {mask}"),
        ('{"a": {text}} {prompt} {mask}', "${x", '{"a": {text}} ${x {mask}'),
    ],
)
def test_the_prompt_goes_in_as_written(source, prompt, expected):
    assert Template.parse(source).text(prompt) == expected


def test_slots_are_the_datas_columns():
    assert Template.parse("{premise} {prompt} {mask}, {Second sentence}").slots == ["premise", "Second sentence"]


@pytest.mark.parametrize(
    "source", ["{text} {mask}", "{text} {prompt}", "{prompt} {mask}", "{text}{prompt}{mask}{mask}"]
)
def test_a_missing_or_repeated_slot_is_refused(source):
    with pytest.raises(UserError, match="needs one"):
        Template.parse(source)


def test_a_causal_model_needs_the_answer_last():
    assert Template.parse("{text} {prompt} {mask} .").for_causal().text() == "{text} {prompt} {mask}"
    with pytest.raises(UserError, match="cannot see it"):
        Template.parse("{mask} {prompt} {text}").for_causal()
