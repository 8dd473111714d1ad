"""Reading the label from what a model writes."""

import csv
import io
import json
import re
from pathlib import Path

import pytest

import promptopt
from promptopt.models.mentions import named_label
from tests.tiny import SHORT_ROWS, write_csv

TEAMS = "billing delivery login"


@pytest.mark.parametrize(
    ("labels", "reply", "wanted"),
    [
        ("spam not_spam", "Not spam", "not_spam"),
        ("spam not_spam", "This isn't spam.", "not_spam"),
        ("spam not_spam", "It is not a spam message", "not_spam"),
        ("spam NotSpam", "**Non-spam**", "NotSpam"),
        ("spam not_spam", "not\\_spam", "not_spam"),
        ("spam not_spam", "No, spam.", "spam"),
        ("spam ham", "Not spam", None),
        ("spam ham", "Not spam, ham.", "ham"),
        ("toxic fine", "non-toxic", None),
        ("card card_payment", "Card payment", "card_payment"),
        ("card card_payment", "_card_", "card"),
        ("card cash", "card_payment", None),
        ("sign_in other", "SIGN-IN", "sign_in"),
        ("Sci/Tech World", "sci tech", "Sci/Tech"),
        ("C C++ C#", "It is C++.", "C++"),
        ("good bad", "Goodness, a badge.", None),
        ("A B C", "This is a category B message.", "B"),
        ("A B C", "This is a category A message.", "A"),
        ("A B C", "A customer wants a refund.", None),
        ("A B C", "A is correct.", "A"),
        ("A B C", "I'd pick (c)", "C"),
        ("D E I", "I think it's E, e.g. by its tone", "E"),
        ("A B", "N/A", None),
        ("A B", "a", "A"),
        ("yes no", "There is no doubt: yes", "yes"),
        ("yes no", "No, it is not.", "no"),
        ("yes no", "Yes, no doubt", "yes"),
        ("1 5 10", "10", "10"),
        ("1 5 10", "On a scale of 1 to 10, I give it 5", "5"),
        ("1 5 10", "7/10", None),
        ("1 5 10", "5 out of 10", "5"),
        ("1 5 10", "1.5", None),
        ("1 5 10", "5.0 stars", "5"),
        ("-2 0 2", "**-2**", "-2"),
        ("-2 0 2", "Score: \u22122", "-2"),
        ("-2 0 2", "(+2)", "2"),
        ("0 2", "-2", None),
        ("1-5 6-10", "It takes 6-10 days", "6-10"),
        (TEAMS, '```json\n{\n  "label": "login"\n}\n```', "login"),
        (TEAMS, '{"reason": "delivery went well", "label": "billing"}', "billing"),
        (TEAMS, '{"billing": false, "login": true}', "login"),
        ("text image", "```text\nimage\n```", "image"),
        ("caf\u00e9 bar", '{"label": "caf\\u00e9"}', "caf\u00e9"),
        ("question answer", "Answer: question", "question"),
        (TEAMS, "Sure!\n\n## Login", "login"),
        (TEAMS, "Of billing, delivery and login, I pick login.", "login"),
        (TEAMS, "Labels: billing, delivery, login\ndelivery", "delivery"),
        (TEAMS, "1. billing\n2. delivery\n3. login", None),
        (TEAMS, "billing or delivery", None),
        (TEAMS, "Not billing or delivery but login", "login"),
        (TEAMS, "It mentions a delivery, but the label is billing.", "billing"),
        (TEAMS, "Billing. The other likely category is login.", "billing"),
        (TEAMS, "Billing, since the delivery was charged twice", "billing"),
        (TEAMS, "[THINK]Maybe billing.[/THINK]login", "login"),
        (TEAMS, "<|channel>thought\nMaybe billing", None),
        ("正面 负面", "这是正面的", "正面"),
        (TEAMS, "", None),
    ],
)
def test_a_reply_gives_the_label_that_it_answers_with(labels, reply, wanted):
    assert named_label(reply, {label: label for label in labels.split()}) == wanted


def replying(replies):
    """This server answers each text with its reply, or refuses it if that is None. Each digit is a token."""

    def tokens(reply):
        return re.findall(r" ?[A-Za-z]+|.", reply, re.DOTALL)

    def upstream(path, body):
        reply = next((reply for text, reply in replies.items() if text in body["messages"][0]["content"]), "Hello")
        if reply is None:
            return 400, {"error": {"code": "content_filter"}}
        said = tokens(reply)[: body["max_tokens"]]
        top = {tokens(other)[0]: -6 for other in ["The", *replies.values()] if other} | {said[0]: -0.1}
        listed = {"content": [{"top_logprobs": [{"token": token, "logprob": p} for token, p in top.items()]}]}
        choice = {"message": {"content": "".join(said)}, "logprobs": listed if "logprobs" in body else None}
        return 200, {"choices": [choice], "usage": {"total_tokens": 9}}

    return upstream


def evaluated(cli, server, replies, *more, code=0):
    """Each label has two rows, to which the server gives that label's reply."""
    rows = [(f"Row {index} of kind {kind}.", label) for kind, label in enumerate(replies) for index in range(2)]
    server.upstream = replying({text: replies[label] for text, label in rows})
    endpoint = [f"task_lm.url={server.url}", "task_lm.name=any", f"data.test={write_csv(Path('rows.csv'), rows)}"]
    return cli("eval", *endpoint, "--prompt", "Classify the text.", "--json", *more, code=code)


STYLES = [["prompt.style=instruction"], ["prompt.style=words"], ["prompt.style=words", "task_lm.logprobs=0"]]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    "replies",
    [
        {"1": "1", "5": "5", "10": "10"},
        {"5": "5", "10": "10"},
        {"spam": "Spam", "not_spam": "Not spam"},
        {"card_lost": "Card lost", "card_payment": "Card payment", "cash": "Cash"},
        {"so bad": "so bad", "so good": "So good"},
        {"billing": "billing", "login": '```json\n{"label": "login"}\n```'},
    ],
)
def test_right_replies_score_in_full(cli, server, replies, style):
    finished = evaluated(cli, server, replies, *style)
    assert json.loads(finished.out)["metrics"]["accuracy"] == 1 and "no label" not in finished.err


@pytest.mark.parametrize("style", STYLES)
def test_a_reply_without_a_label_and_a_failed_request_count_as_wrong(cli, server, style):
    finished = evaluated(cli, server, {"billing": "Hard to say", "delivery": None}, *style)
    assert json.loads(finished.out)["metrics"]["accuracy"] == 0
    assert "For 2 of 4 inputs" in finished.err and "'Hard to say'" in finished.err and "content filter" in finished.err


def test_an_example_that_the_model_makes_up_is_not_its_answer(cli, server):
    finished = evaluated(cli, server, {"billing": "Hm\n\nText: Pay\nLabel: billing", "login": "login"})
    assert json.loads(finished.out)["metrics"]["accuracy"] == 0.5


def test_unanswered_rows_get_no_prediction_whatever_the_offsets(cli, remote, server):
    cli("train", *remote, "budget.steps=0", "task.calibrate=true", "task_lm.logprobs=0", "run.dir=run")
    replies = {"First": "great", "Second": "Hard to say", "Third": None}
    server.upstream = replying(replies)
    finished = cli("predict", "run", write_csv(Path("new.csv"), [[text] for text in replies], ["text"]))
    assert [row["prediction"] for row in csv.DictReader(io.StringIO(finished.out))] == ["positive", "", ""]
    assert "For 1 of 3 inputs" in finished.err and "'Hard to say'" in finished.err
    answers = [(each.prediction, each.unanswered) for each in promptopt.load("run").answers(list(replies))]
    assert answers == [("positive", None), (None, "no_label"), (None, "failed")]


def test_a_failed_request_gives_no_output(cli, remote, server):
    data = write_csv(Path("pairs.csv"), SHORT_ROWS[:20], ("text", "reference"))
    generating = [each for each in remote if not each.startswith("task.")]
    cli("train", *generating, f"data.train={data}", "task=generate", "budget.steps=0", "run.dir=run")
    server.upstream = replying({"First": "Fine", "Second": None})
    assert promptopt.load("run").predict(["First", "Second", " "]) == ["Fine", None, None]


def test_label_words_in_the_wrong_order_are_refused(cli, server):
    replies = {"negative": "bad", "positive": "good"}
    assert "another label's name" in evaluated(cli, server, replies, "task.words=[Positive,negative]", code=2).err
    assert "'negative': 'bad', 'positive': 'good'" in evaluated(cli, server, replies, "task.words=[bad,good]").err
    swapped = {"negative": "positive", "positive": "negative"}
    finished = evaluated(cli, server, swapped, "task.words={negative: positive, positive: negative}")
    assert json.loads(finished.out)["metrics"]["accuracy"] == 1
