import json
import re
from pathlib import Path

import openai
import pytest
import transformers

import promptopt
from promptopt.config.compose import compose
from promptopt.config.overrides import from_arguments
from promptopt.models.fast import PrefixTries
from promptopt.policy.instruction_policy import InstructionPolicy
from promptopt.runs.folder import RunFolder
from tests.endpoint.servers import Proxy
from tests.tiny import SHORT_ROWS, write_csv

RUN = RunFolder(Path("run"))


def asked(proxy):
    return [body["messages"][0]["content"] for body in proxy.bodies]


def recording(reply):
    """A chat server that answers with `reply(content)`."""

    def upstream(path, body):
        proxy.bodies.append(body)
        message = {"content": reply(body["messages"][0]["content"])}
        return 200, {"choices": [{"message": message}], "usage": {"total_tokens": 10}}

    proxy = Proxy(upstream)
    proxy.bodies = []
    return proxy


@pytest.mark.parametrize(
    ("given", "style"),
    [
        ("task=classify", "words"),
        ("task=classify task_lm=smollm2-instruct", "chat"),
        ("task=classify task_lm=smollm2-instruct task_lm.chat=false", "words"),
        ("task=classify task_lm=flan-t5-base prompt.length=60", "instruction"),
        ("task=classify task_lm=flan-t5-base prompt.style=words", "words"),
        ("task=classify task_lm=flan-t5-base task.verbalizer=words", "words"),
        ("task=classify task_lm.url=http://localhost:1/v1 task_lm.name=any", "chat"),
        ("task=classify task_lm.url=http://localhost:1/v1 task_lm.name=any task_lm.chat=false", "instruction"),
        ("task=classify task_lm.name=CHAT", "chat"),
        ("task=classify task_lm.name=T5", "words"),
        ("task=generate", "instruction"),
        ("task=generate task_lm=gpt2 prompt.style=instruction", "instruction"),
        ("task=sst2 task_lm=smollm2-instruct", "words"),
        ("task=style task.target=a task_lm=smollm2-instruct", "words"),
    ],
)
def test_the_style_follows_the_task_lm(tiny, given, style):
    settings = compose(from_arguments(given.replace("CHAT", tiny("chat")).replace("T5", tiny("t5")).split()))
    assert settings.prompt.style == style
    assert ("Instruct" in settings.policy_lm.name) == (style == "instruction")


def test_the_exported_messages_give_the_reported_answers_through_the_openai_client(cli, remote, server):
    cli("train", *remote, "run.dir=run", "prompt.shots=2")
    exported = cli("export", "run", "--format", "messages")
    (message,) = json.loads(exported.out)
    client = openai.OpenAI(base_url=server.url, api_key="none")
    for row in RUN.predictions():
        filled = [message | {"content": message["content"].replace("{text}", row.fields["text"])}]
        said = client.chat.completions.create(model="made-up", messages=filled).choices[0].message.content
        assert row.prediction == ("positive" if "great" in said else "negative")
    assert not exported.err and RUN.result().readings["learned"] == "generated reply"
    assert json.loads(cli("eval", "run", "--json").out)["metrics"] == RUN.result().metrics["test"].scores
    texts = [row.fields["text"] for row in RUN.predictions()]
    assert promptopt.load("run").predict(texts) == [row.prediction for row in RUN.predictions()]


def test_plain_generate_gives_the_reported_outputs(cli, instructed, tiny):
    data = write_csv(Path("pairs.csv"), SHORT_ROWS[:20], ("text", "reference"))
    cli("train", *instructed, f"data.train={data}", "task=generate", "task.words=null", "run.dir=run")
    (message,) = json.loads(cli("export", "run", "--format", "messages").out)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny("long_instruct"))
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny("long_instruct"))
    for row in RUN.predictions():
        filled = [message | {"content": message["content"].replace("{text}", row.fields["text"])}]
        given = tokenizer.apply_chat_template(filled, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**given, max_new_tokens=3, do_sample=False)[0, given["input_ids"].shape[1] :]
        assert tokenizer.decode(tokens, skip_special_tokens=True).strip().split("\n")[0].strip() == row.prediction


def test_an_export_that_needs_more_than_its_text_says_so(cli, quick):
    cli("train", *quick, "task.calibrate=true", "budget.steps=1", "run.dir=run")
    assert "its calibration offsets" in cli("export", "run").err
    assert "masked model" in cli("export", "run", "--format", "messages", code=2).err


def test_a_reply_without_a_label_is_wrong_and_the_users_instruction_wins_the_tie(cli, instructed):
    with recording(lambda content: "I cannot say.") as proxy:
        own = "Judge it.\nBe brief."
        cli("train", *instructed, f"task_lm.url={proxy.url}", "task_lm.name=a", f"prompt.init={own}", "run.dir=run")
        assert promptopt.load("run").predict(["Fine"]) == [None]
    result = RUN.result()
    assert result.prompt == own and result.metrics["test"].scores == {"accuracy": 0, "macro_f1": 0}
    assert any("named no label" in warning for warning in result.warnings)


def test_no_row_meets_itself_as_a_demonstration(cli, instructed):
    with recording(lambda content: "great") as proxy:
        cli("train", *instructed, f"task_lm.url={proxy.url}", "task_lm.name=a", "prompt.shots=3", "budget.steps=8")
    rows = [re.findall(r"Text: (.*)\nLabel:", content) for content in asked(proxy)]
    assert max(map(len, rows)) == 4 and all(len(set(texts)) == len(texts) for texts in rows)
    assert len({tuple(texts[:-1]) for texts in rows}) > 4


def test_a_prompt_with_its_demonstrations_is_read_once_for_all_rows(cli, instructed, monkeypatch):
    computed, past = [], PrefixTries.past

    def counting(self, prefix):
        computed.extend([prefix] * (len(prefix) > 30 and ((), prefix) not in self._cache))
        return past(self, prefix)

    monkeypatch.setattr(PrefixTries, "past", counting)
    cli("train", *instructed, "prompt.shots=2", "run.dir=run")
    assert 9 <= len(computed) == len(set(computed))


def test_the_policy_is_shown_the_mistakes_of_the_best_instruction(cli, remote, monkeypatch):
    briefs, sample = [], InstructionPolicy.sample
    monkeypatch.setattr(InstructionPolicy, "sample", lambda *given: briefs.append(given[3][0]) or sample(*given))
    cli("train", *remote, "task.description=Sort reviews.", "search.examples=12")
    assert all("Sort reviews." in brief and "terrible and great" in brief for brief in briefs)
    assert "wrong" not in briefs[0] and re.search(r"Label: (great \(not terrible|terrible \(not great)", briefs[1])


def test_a_proposers_draft_can_win_and_its_tokens_count(cli, instructed, monkeypatch):
    truth = {text: "great" if label == "positive" else "terrible" for text, label in SHORT_ROWS}
    monkeypatch.setenv("PROMPTOPT_API_KEY", "for-the-task-lm")
    monkeypatch.setenv("PROMPTOPT_PROPOSER_API_KEY", "for-the-proposer")

    def judge(content):
        return truth[re.findall(r"Text: (.*)", content)[-1]] if "Weigh the tone." in content else "great"

    def write(brief):
        return 'Here is one:\n"Weigh the tone."' if "gets these examples wrong" in brief else "Guess."

    with recording(judge) as task_lm, recording(write) as writer:
        servers = [f"task_lm.url={task_lm.url}", "task_lm.name=a", f"proposer.url={writer.url}", "proposer.name=b"]
        cli("train", *instructed, *servers, "run.dir=run")
        cli("report", "run")
    result = RUN.result()
    assert result.prompt == "Weigh the tone. Answer with only terrible or great."
    assert result.metrics["test"].scores["accuracy"] == 1
    assert result.tokens + result.evaluation_tokens == 10 * (len(task_lm.bodies) - 1 + len(writer.bodies))
    assert "for-the-proposer" in str(writer.keys) and "for-the-task-lm" not in str(writer.keys)
    page, wrong = Path("run/report.html").read_text(), sum(row.label == "negative" for row in RUN.predictions())
    assert "Classify the text." in page and f"{wrong} became right, and 0 became wrong" in page


def test_a_proposer_that_refuses_is_named(cli, instructed, server):
    finished = cli("train", *instructed, f"proposer.url={server.url}", "proposer.name=other", code=2)
    assert "proposer.name" in finished.err and "task_lm.name" not in finished.err


def test_lora_trains_a_prompt_of_words_and_tensorboard_shows_it(cli, quick):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    cli("train", *quick, "policy_lm.adaptor=lora", "budget.steps=3", "tracker=tensorboard", "run.dir=run")
    (events,) = Path("run").rglob("events.*")
    tags = EventAccumulator(str(events)).Reload().Tags()["scalars"]
    assert any("lora_B" in tag and tag.endswith("/update") for tag in tags)
    assert not any("never changed" in warning for warning in RUN.result().warnings)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("policy_lm.name=./nowhere", "Could not find the model"),
        ("policy_lm.name=ROBERTA", "must be a causal model"),
        ("task_lm.name=ROBERTA", "cannot reply to an instruction"),
        ("task.description=" + "very " * 600, "too little for task.description"),
        ("task.description=Is {text} good?", "Slots belong"),
        ("prompt.shots=16", "needs 32 training rows"),
        ("prompt.shots=12|task_lm.max_length=128", "Lower prompt.shots"),
        ("prompt.shots=2|task.template={text} {prompt} {mask}", "{prompt} before the text"),
        ("prompt.shots=2|prompt.style=words", "is for prompt.style=instruction"),
        ("policy_lm.gradient_checkpointing=true", "is for policy_lm.adaptor=lora"),
        ("task.calibrate=true", "task.calibrate"),
        ("proposer=endpoint", "proposer.url"),
    ],
    ids=lambda each: each[:24],
)
def test_mistakes_are_refused_before_any_weights_load(cli, instructed, tiny, more, message):
    finished = cli("train", *instructed, *more.replace("ROBERTA", tiny("roberta")).split("|"), code=2)
    assert message in finished.err and "Loading" not in finished.err
