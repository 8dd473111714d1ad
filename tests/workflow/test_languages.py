from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from promptopt.config.compose import compose
from promptopt.models.encoding import Encoder
from promptopt.models.mentions import named_label
from promptopt.policy.backbone import Backbone, find_backbone
from promptopt.prompts.words import is_plain_word
from promptopt.runs.folder import RunFolder
from tests.tiny import write_csv


def test_words_of_other_scripts_are_whole_words():
    pieces = ["<unk>", "▁", "▁a", "体育", "好", "▁खेल", "▁sport", "ing", "。"]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    encoder = Encoder(PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>"), "masked")
    assert list(filter(is_plain_word, encoder.whole_words)) == [" a", "体育", "好", " खेल", " sport"]
    assert encoder.word("体育") == (3,) and encoder.word(" 体育") == (1, 3)


@pytest.mark.parametrize(
    ("text", "warns"), [("Доставка заняла слишком много времени", True), ("The parcel was late", False)]
)
def test_texts_that_the_tokenizer_shreds_get_a_warning(cli, models, text, warns):
    data = write_csv(Path("rows.csv"), [(f"{text} {number}", "ab"[number % 2]) for number in range(20)])
    assert ("task_lm=multilingual" in cli("train", *models, f"data.train={data}", "budget.steps=0").err) == warns


def test_the_preset_writes_prompts_in_the_task_lms_words(cli, models, opinions, tiny):
    assert "multilingual" in compose({"task": "classify", "task_lm": "multilingual"}).task.embedder
    cli(
        "train",
        "task_lm=multilingual",
        *models,
        f"task_lm.name={tiny('bert')}",
        f"data.train={opinions}",
        "run.dir=run",
    )
    known = Backbone(find_backbone(tiny("gpt2"), None), "cpu").pieces
    assert any(
        f" {word}" not in known for each in RunFolder(Path("run")).result().candidates for word in each.prompt.split()
    )


def test_a_label_is_found_inside_a_reply_without_spaces():
    assert named_label("这是正面的", {"正面": 1, "负面": 2}) == 1 and named_label("goodness", {"good": 1}) is None
