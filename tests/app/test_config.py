import re
import runpy
from pathlib import Path

import hydra
import pytest
from hypothesis import given
from hypothesis import strategies as st

from promptopt.cli.main import main
from promptopt.config import presets
from promptopt.config.compose import amend, choices, compose
from promptopt.config.overrides import GROUPS, from_arguments, from_file, parse, render, updated
from promptopt.errors import UserError
from promptopt.settings import Settings
from tests.tiny import ROOT


def known_keys():
    fields = {name: getattr(field.annotation, "model_fields", None) for name, field in Settings.model_fields.items()}
    return [f"{section}.{name}" for section, own in fields.items() for name in own or ()] + ["seed", "device"]


def settings(*arguments):
    return compose(from_arguments(arguments))


@pytest.mark.parametrize("preset", [f"{group}={name}" for group in GROUPS for name in presets(group)])
def test_every_preset_composes(preset):
    needed = {
        "task=custom": ["task.reward=mine.py:reward"],
        "task=style": ["task.target=formal"],
        "task_lm=endpoint": ["task_lm.url=http://127.0.0.1:1/v1", "task_lm.name=any"],
        "proposer=endpoint": ["proposer.url=http://127.0.0.1:1/v1", "proposer.name=any", "task=generate"],
        "experiment=paper_style": ["task=yelp_to_negative"],
    }
    task = settings(preset, *needed.get(preset, [])).task
    assert task.hub is None or len(task.labels) == len(task.words) == len(task.hub.values)


def test_the_papers_settings():
    paper = settings("+experiment=paper")
    assert paper.task_lm.name == "FacebookAI/roberta-large"
    assert (paper.budget.queries, paper.budget.steps, paper.search.race) == (None, 12000, 0)
    assert (paper.learner.lr, paper.learner.replay, paper.learner.final_reward_scale) == (5e-5, 0, None)
    assert settings("experiment=paper", "task_lm=gpt2").task_lm.name == "openai-community/gpt2"


@pytest.mark.parametrize("text", ["{text} {prompt}", "café", "it's", "${x}", "???", "a, b", "007", "x=y", " padded "])
def test_text_stays_text(text):
    assert settings(f"task.manual={text}").task.manual == text
    assert settings(f"task.manual={render(text)}").task.manual == text


@pytest.mark.parametrize("path", ["~/d.csv", "a(1).csv", "my file's.csv", "données.csv", "C:\\data\\new.csv", "2024"])
def test_any_file_name_works_and_implies_the_classify_task(path):
    found = settings(f"data.train={path}")
    assert (found.data.train, found.task.name) == (path, "classify")


def test_labels_keep_their_spelling_and_maps_replace_the_presets():
    found = settings("task=sst2", "task.labels=[true,null,1e3]", "task.words={true:it's fine,null:[a b,'c,d']}")
    assert found.task.labels == ["true", "null", "1e3"]
    assert found.task.words == {"true": "it's fine", "null": ["a b", "c,d"]}


def test_paths_may_interpolate():
    assert settings("run.dir=out/${seed}", "seed=7").run.dir == "out/7"


@given(st.recursive(st.text(), lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=6))
def test_any_value_survives_being_written_and_read(value):
    assert parse(render(value)) == value


@given(st.text("[]{}:,'\"\\ a", max_size=12))
def test_any_text_is_read_or_refused(text):
    try:
        assert isinstance(parse(text), str | list | dict)
    except UserError as error:
        assert "bracket" in str(error) or "colon" in str(error)


def test_sweep_values():
    assert choices("seed", "range(3)") == ["0", "1", "2"]
    assert choices("task.words", "[a,b],[c,d]") == ["[a,b]", "[c,d]"]
    assert choices("task.manual", "it's,'a, b'") == ["it's", "'a, b'"]
    assert choices("task", "glob(sst*)") == ["sst2", "sst5"]


def test_a_users_file(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "d.csv").touch()
    path = tmp_path / "mine" / "config.yaml"  # the packaged config's own name
    path.write_text(
        "defaults: [_self_, {override /learner: reinforce}]\ntask_lm: gpt2\nbudget: {queries: ~, steps: 5}\n"
        "task: {labels: [yes, no], manual: '${x}', words: {yes: [on, 1.0], no: off}}\ndata: {train: d.csv}\n"
    )
    found = compose(from_file(path) | {"budget.steps": "6"})
    assert (found.learner.name, found.task_lm.name) == ("reinforce", "openai-community/gpt2")
    assert (found.task.labels, found.task.manual) == (["yes", "no"], "${x}")
    assert found.task.words == {"yes": ["on", "1.0"], "no": "off"}
    assert (found.budget.queries, found.budget.steps) == (None, 6)
    assert Path(found.data.train) == tmp_path / "mine" / "d.csv"


def test_commas_part_banned_words_in_a_file_too(tmp_path):
    (tmp_path / "task.yaml").write_text("prompt:\n  banned: first, last week\n  required: ['well, yes']\n")
    found = compose(from_file(tmp_path / "task.yaml")).prompt
    assert (found.banned, found.required) == (["first", "last week"], ["well, yes"])


def test_amending_changes_only_what_is_named():
    stored = ["seed=4", "budget.steps=3", "learner.lr=0.5", "task.manual=It was"]
    before = settings(*stored)
    after = amend(before, {"budget.queries": "99", "tracker": "wandb"})
    assert (after.seed, after.budget.steps, after.budget.queries, after.tracker.name) == (4, 3, 99, "wandb")
    assert after == settings(*stored, "budget.queries=99", "tracker=wandb")


def test_a_callers_own_hydra_is_left_alone(tmp_path):
    (tmp_path / "theirs.yaml").write_text("x: 1")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert settings("seed=2").seed == 2
        assert hydra.compose("theirs") == {"x": 1}


def test_the_reference_of_settings_is_current():
    page = (ROOT / "docs" / "reference" / "settings.md").read_text(encoding="utf-8")
    assert page == runpy.run_path(ROOT / "scripts" / "settings_page.py")["page"](), "run scripts/settings_page.py"
    assert {"seed", "budget.queries"} <= set(known_keys())
    assert [key for key in known_keys() if page.count(f"\n| `{key}` |") != 1] == []


def test_help_and_the_reference_open_with_the_same_few_settings(capsys):
    page = (ROOT / "docs" / "reference" / "settings.md").read_text(encoding="utf-8")
    sections = {part.split("\n")[0]: re.findall(r"^\| `(\S+)`", part, re.MULTILINE) for part in page.split("\n## ")[1:]}
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    shown = [word for word in re.findall(r"^  (\S+)  ", capsys.readouterr().out, re.MULTILINE) if word in known_keys()]
    assert shown == next(iter(sections.values())) and len(shown) == 25
    assert "learner.kl_weight" in sections["`learner=ppo`"] and "task.judge" in sections["`task=style`"]
    assert "task_lm.retries" in sections["`task_lm=endpoint`"]


def test_a_new_preset_replaces_the_keys_of_its_section():
    stored = {"workers": "ray", "workers.count": "2", "seed": "1"}
    assert updated(stored, {"workers": "none"}) == {"workers": "none", "seed": "1"}
    assert updated(stored, {"workers.count": "3"}) == stored | {"workers.count": "3"}
