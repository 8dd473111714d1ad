from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import promptopt
from promptopt.config.compose import compose
from promptopt.models.encoding import Encoder
from promptopt.models.mentions import named_label
from promptopt.policy.backbone import Backbone, find_backbone
from promptopt.prompts.words import is_plain_word
from promptopt.runs.folder import RunFolder
from tests.tiny import SHORT_ROWS, write_csv

TASK_LM = "FacebookAI/xlm-roberta-base"
EMBEDDER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
NOTE = "These texts are not in English, so multilingual models are used."
COMPLAINTS = {
    "German": "Das Paket kam zu spät|Ich möchte mein Geld zurück|Die Anmeldung geht nicht|Danke für die schnelle Hilfe|"
    "Die Rechnung ist diesen Monat falsch|Wo bleibt meine Bestellung?",
    "French": "Le colis est arrivé en retard|Je voudrais être remboursé|Impossible de me connecter à mon compte|"
    "Merci pour votre aide|La facture est fausse|Où est ma commande ?",
    "Spanish": "El paquete llegó tarde|Quiero que me devuelvan el dinero|No puedo entrar en mi cuenta|"
    "Gracias por la ayuda|La factura de este mes está mal|¿Dónde está mi pedido?",
    "Russian": "Посылка пришла поздно|Хочу вернуть деньги|Не могу войти в аккаунт|Спасибо за быструю помощь|"
    "Счёт за этот месяц неверный|Где мой заказ?",
    "Chinese": "包裹到得太晚了|我想要退款|我无法登录账户|谢谢你们的帮助|这个月的账单不对|我的订单123在哪里",
}


def complaints(language, labels=("a", "b")):
    texts = COMPLAINTS[language].split("|")
    pairs = [f"{first} {second}" for first in texts for second in texts if first < second]
    return write_csv(Path("rows.csv"), [(text, labels[number % len(labels)]) for number, text in enumerate(pairs)])


@pytest.fixture
def defaults(tiny):
    """Overrides for a short run that names no model. Tiny ones lie in folders that are named like the defaults."""
    english = {"distilbert/distilroberta-base": "roberta", "sentence-transformers/all-mpnet-base-v2": "bert"}
    for name, family in (english | {TASK_LM: "roberta", EMBEDDER: "bert"}).items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).symlink_to(tiny(family))
    return [f"policy_lm.name={tiny('gpt2')}", "task.effort=fast", "run.dir=run"]


def models_of(run):
    export = RunFolder(Path(run)).export()
    names = [export.task_lm, *(reader.name for reader in export.head.readers if reader.kind == "embedding")]
    return ["/".join(Path(name).parts[-2:]) for name in names]


@pytest.mark.parametrize("language", COMPLAINTS)
def test_texts_that_are_not_english_get_multilingual_models(cli, defaults, language):
    planned = cli("train", *defaults, f"data.train={complaints(language)}", "--dry-run")
    assert NOTE in planned.err and TASK_LM in planned.out


@pytest.mark.parametrize("texts", [[text for text, _ in SHORT_ROWS], [f"{n * 7919**3:x} ERR_{n}" for n in range(40)]])
def test_english_texts_and_codes_keep_the_english_models(cli, defaults, texts):
    data = write_csv(Path("rows.csv"), [(text, "ab"[number % 2]) for number, text in enumerate(texts)])
    planned = cli("train", *defaults, f"data.train={data}", "--dry-run")
    assert "English" not in planned.err and "distilroberta" in planned.out


def test_a_fast_run_and_a_student_get_the_multilingual_embedder(cli, defaults):
    promptopt.optimize(complaints("German"), settings=dict(each.split("=") for each in defaults), progress=False)
    assert models_of("run") == [TASK_LM, EMBEDDER]
    words = COMPLAINTS["German"].replace("|", " ").split()
    pool = write_csv(Path("pool.csv"), [[f"{a} {b}"] for a in words[::3] for b in words[1::3]], ["text"])
    cli("train", defaults[0], "experiment=student", "data.teacher=run", f"data.unlabelled={pool}", "run.dir=student")
    settings = RunFolder(Path("student")).manifest().settings
    assert settings.task_lm.name.endswith(TASK_LM) and settings.task.embedder.endswith(EMBEDDER)


def test_rows_with_several_labels_get_multilingual_models_too(cli, defaults):
    cli("train", *defaults, f"data.train={complaints('French', ['a', 'b', 'a;b', 'b;c', 'c'])}")
    assert models_of("run") == [TASK_LM, EMBEDDER] and promptopt.load("run").labels == ["a", "b", "c"]


def test_a_task_lm_that_the_user_named_stays(cli, defaults):
    said = cli("train", *defaults, f"data.train={complaints('Spanish')}", "task_lm=distilroberta").err
    assert "a multilingual embedder is used" in said
    assert models_of("run") == ["distilbert/distilroberta-base", EMBEDDER]


@pytest.mark.parametrize("endings", ["😀😡", "ab"])
def test_characters_that_the_embedder_cannot_see_get_a_warning(cli, models, endings):
    rows = [(f"{text} {endings[label == 'positive']}", label) for text, label in SHORT_ROWS]
    said = cli("train", *models, f"data.train={write_csv(Path('rows.csv'), rows)}", "budget.steps=0").err
    assert ("cannot see some characters in 100% of the texts" in said) == ("😀" in said) == (endings != "ab")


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
