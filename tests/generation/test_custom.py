import json
from pathlib import Path

import pytest

from promptopt.runs.folder import RunFolder
from tests.tiny import SHORT_ROWS, write_csv


@pytest.fixture
def custom(small):
    def write(body, parameters="prompts, examples"):
        Path("mine.py").write_text(f"import torch\n\ndef reward({parameters}):\n    {body}\n")
        return ["train", "task=custom", "task.reward=mine.py:reward", *small, "run.dir=run"]

    return write


def result():
    return RunFolder(Path("run")).result()


def test_a_reward_needs_neither_data_nor_a_task_lm(cli, custom, monkeypatch):
    command = custom("return torch.tensor([p.count('e') for p in prompts])")
    cli(*command, "task_lm.name=absent", "budget.queries=400", "search.prompts=16")
    found = result()
    assert found.metrics["dev"].scores["reward"] == found.prompt.count("e") >= 8
    assert found.queries <= 400 and "nothing to predict" in cli("predict", "run", "-", code=2).err
    cli("report", "run")
    monkeypatch.chdir("run")
    cli("resume", ".", "budget.queries=600")
    assert json.loads(cli("eval", ".", "--prompt", "eerie", "--json").out)["metrics"] == {"reward": 3}


def test_a_reward_gets_every_column_and_the_outputs(cli, custom):
    write_csv(Path("rows.csv"), [(text, "007") for text, _ in SHORT_ROWS[:12]], ("question", "code"))
    body = "return [len(o) + 100 * (e['code'] == '007') for e, o in zip(examples, outputs, strict=True)]"
    cli(*custom(body, "prompts, examples, outputs"), "data.train=rows.csv", "task.stop=", "task.max_new_tokens=3")
    outputs = RunFolder(Path("run")).predictions()
    assert all(each.scores["reward"] == 100 + len(each.prediction) for each in outputs)
    assert any(each.prediction for each in outputs)
    Path("mine.py").unlink()  # predicting runs none of the user's code
    assert len(cli("predict", "run", "rows.csv").out.splitlines()) >= 13


def test_a_task_lm_can_continue_the_prompt_alone(cli, custom):
    cli(*custom("return [len(o) for o in outputs]", "prompts, examples, outputs"), "task.stop=", "budget.steps=2")
    (output,) = RunFolder(Path("run")).predictions()
    assert result().metrics["dev"].scores["reward"] == len(output.prediction) > 0


def test_a_reward_that_fails_on_the_empty_prompt_keeps_its_run(cli, custom):
    finished = cli(*custom("return [1 / len(p) for p in prompts]"))
    assert "empty baseline has no score" in finished.err and result().baselines["empty"] is None


@pytest.mark.parametrize(
    ("body", "message", "code"),
    [
        ("return 1.0", "returned a single number", 2),
        ("return [1.0]", "returned the shape (1,)", 2),
        ("return [[1.0] for _ in prompts]", ", 1). It must return one number for each", 2),
        ("return ['1' for _ in prompts]", "returned ['1', ", 2),
        ("pass", "returned None", 2),
        ("return [float('nan')] * len(prompts)", "gave nan for the prompt", 1),
        ("return [None] * len(prompts)", "must be finite", 1),
        ("return [e['x'] for e in examples]", "KeyError: 'x' (", 2),
        ("raise SystemExit", "mine.py, line 4: raise SystemExit", 2),
        ("return (", "Could not import task.reward", 2),
    ],
)
def test_a_faulty_reward_gets_a_clear_message(cli, custom, body, message, code):
    err = cli(*custom(body), code=code).err
    assert message in err and "Traceback" not in err


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mine.py", "file.py:function"),
        ("other.py:reward", "there is no file"),
        ("mine.py:other", "It has: reward"),
        ("no_such_module:reward", "No module named"),
        ("math:sqrt", "cannot be called"),
    ],
)
def test_a_reward_that_cannot_be_found(cli, custom, name, message):
    assert message in cli(*custom("pass"), f"task.reward={name}", code=2).err
