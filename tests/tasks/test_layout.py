import json
from pathlib import Path

import pytest

from promptopt.models.local import LocalLM
from promptopt.prompts.prompt import Template, layouts
from tests.tiny import SHORT_ROWS


@pytest.mark.parametrize(
    ("template", "texts"),
    [("Q: {a} A: {b} {prompt} {mask}", "{a} A: {b}"), ("{a} {prompt} {b} {mask}", "{a} {b}")],
)
def test_layouts_keep_every_text(template, texts):
    found = [each.text() for each in layouts(Template.parse(template), causal=True)]
    assert found == [template, f"{texts} {{prompt}} {{mask}}", f"{{prompt}} {texts} {{mask}}"]


@pytest.mark.parametrize(
    ("family", "working", "more"),
    [
        ("roberta", "{prompt} {mask} : {text}", []),
        ("roberta", "{prompt} {mask} : {text}", ["task.words=null", "task.calibrate=auto"]),
        ("gpt2", "{prompt} {text} {mask}", []),
    ],
)
def test_the_layout_that_works_is_found_exported_and_evaluated(cli, quick, tiny, monkeypatch, family, working, more):
    labels = dict(SHORT_ROWS)

    def score(lm, inputs, words, precision):
        """Right when the prompt leads and, for a masked model, the text comes last. Otherwise a tie."""
        scores = real_score(lm, inputs, words, precision) * 0
        for row, segments in zip(scores, inputs, strict=True):
            if segments[0].role == "prompt" and (family == "gpt2" or segments[-1].role == "text"):
                label = labels[next(text for role, text in segments if role == "text")]
                right = {"negative": " terrible", "positive": " great"}[label]
                row += [9 * (word in (right, f" {label}")) for word in words]
        return scores

    real_score = LocalLM.score
    monkeypatch.setattr(LocalLM, "score", score)
    out = cli("train", *quick, f"task_lm.name={tiny(family)}", "search.layouts=true", *more, "run.dir=run").out
    result, export = (json.loads(Path("run", name).read_text()) for name in ("result.json", "prompt.json"))
    assert export["source_template"] == working and working in out and result["queries"] <= 1500
    assert result["metrics"]["test"]["accuracy"] == 1 > result["baselines"]["empty"]["test"]["accuracy"]
    assert json.loads(cli("eval", "run", "--json").out)["metrics"]["accuracy"] == 1
