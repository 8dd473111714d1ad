"""Tiny random models with real tokenizers, saved as folders in the hub's layout."""

import csv
from collections import Counter
from pathlib import Path

import torch
import transformers as hf
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

import promptopt

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared" / "data"
with (Path(promptopt.__file__).parent / "data" / "sample.csv").open(encoding="utf-8") as file:
    ROWS = [(row["text"], row["label"]) for row in csv.DictReader(file)]
SHORT_ROWS = [(" ".join(text.split()[:4]), label) for text, label in ROWS[:60]]
CORPUS = [text for text, _ in ROWS] + ["so terrible great bad good positive negative It was"] * 50
POSITIONS = 96
MASKED = ["roberta", "bert", "distilbert", "modernbert"]
CAUSAL = ["gpt2", "llama", "qwen2", "qwen3", "gemma", "gemma3"]
# These have no fast path.
OTHERS = ["albert", "neox"]
CHAT_TEMPLATE = (
    "{% for m in messages %}<|endoftext|>{{ m.role }}\n{{ m.content }}<|endoftext|>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant\n{% endif %}"
)


def _byte_level(specials):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=700, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(CORPUS, trainer)
    return backend


def _tokenizer(family):
    family = {"modernbert": "roberta", "fnet": "bert", "bart": "roberta", "t5gemma": "t5"}.get(family, family)
    if family in ("bert", "distilbert", "albert", "judge", "nli", "deberta"):
        words = Counter(word for text in CORPUS for word in text.lower().split() if word.isalpha())
        letters = [chr(code) for code in range(33, 127) if not chr(code).isupper()]
        pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
        pieces = dict.fromkeys([*pieces, *(word for word, _ in words.most_common(300))])
        backend = Tokenizer(models.WordPiece({piece: i for i, piece in enumerate(pieces)}, unk_token="[UNK]"))
        backend.normalizer = normalizers.BertNormalizer()
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        backend.decoder = decoders.WordPiece()
        backend.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
        names = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
        names["mask_token"] = "[MASK]"
    elif family == "t5":
        backend = Tokenizer(models.Unigram())
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        specials = ["<pad>", "</s>", "<unk>"]
        trainer = trainers.UnigramTrainer(
            vocab_size=400,
            special_tokens=specials,
            unk_token="<unk>",
            initial_alphabet=list("</>"),
            show_progress=False,
        )
        backend.train_from_iterator(CORPUS, trainer)
        backend.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", 1)])
        names = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>", "model_max_length": POSITIONS}
    elif family == "roberta":
        mask = AddedToken("<mask>", lstrip=True, special=True)
        backend = _byte_level(["<s>", "<pad>", "</s>", mask])
        backend.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
        names = {"cls_token": "<s>", "pad_token": "<pad>", "sep_token": "</s>", "mask_token": mask}
    else:
        backend = _byte_level(["<|endoftext|>"])
        if family == "llama":
            backend.post_processor = processors.TemplateProcessing("<|endoftext|> $A", None, [("<|endoftext|>", 0)])
        names = {"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>"}
        names["chat_template"] = CHAT_TEMPLATE if family in ("chat", "long_instruct") else None
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, **names)


def _model(family, vocabulary, layers):
    # Large weights make every token matter, so that a wrong mask or position shows.
    common = {"vocab_size": vocabulary, "initializer_range": 0.3, "bos_token_id": 0, "eos_token_id": 0}
    common |= {"hidden_size": 16, "num_hidden_layers": layers, "num_attention_heads": 4}
    sizes = {**common, "intermediate_size": 32, "max_position_embeddings": POSITIONS}
    match family:
        case "roberta":
            return hf.RobertaForMaskedLM(hf.RobertaConfig(**sizes | {"max_position_embeddings": POSITIONS + 2}))
        case "bert":
            return hf.BertForMaskedLM(hf.BertConfig(**sizes))
        case "distilbert":
            return hf.DistilBertForMaskedLM(hf.DistilBertConfig(**sizes, hidden_dim=32))
        case "albert":
            return hf.AlbertForMaskedLM(hf.AlbertConfig(**sizes, embedding_size=8))
        case "gpt2":
            return hf.GPT2LMHeadModel(hf.GPT2Config(**common, n_positions=POSITIONS))
        case "llama" | "chat":
            return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_key_value_heads=2))
        case "long_instruct":
            return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes | {"max_position_embeddings": 512}))
        case "long_gpt2":
            return hf.GPT2LMHeadModel(hf.GPT2Config(**common, n_positions=512))
        case "modernbert":
            tokens = {"pad_token_id": 1, "cls_token_id": 0, "sep_token_id": 2}
            return hf.ModernBertForMaskedLM(hf.ModernBertConfig(**sizes, **tokens, local_attention=8))
        case "qwen3":
            return hf.Qwen3ForCausalLM(hf.Qwen3Config(**sizes, num_key_value_heads=2, head_dim=8))
        case "gemma":
            return hf.GemmaForCausalLM(hf.GemmaConfig(**sizes, num_key_value_heads=1, head_dim=8))
        case "gemma3":
            kinds = {"layer_types": ["sliding_attention", "full_attention"][:layers], "sliding_window": 32}
            return hf.Gemma3ForCausalLM(hf.Gemma3TextConfig(**sizes, **kinds, num_key_value_heads=1, head_dim=8))
        case "qwen2":
            return hf.Qwen2ForCausalLM(hf.Qwen2Config(**sizes, num_key_value_heads=2))
        case "t5":
            shape = {"d_model": 16, "d_kv": 4, "d_ff": 32, "num_layers": layers, "num_heads": 4}
            return hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=vocabulary, decoder_start_token_id=0, **shape))
        case "judge":
            labels = {"id2label": dict(enumerate(["NEGATIVE", "NEUTRAL", "POSITIVE"]))}
            return hf.BertForSequenceClassification(hf.BertConfig(**sizes, **labels))
        case "nli":
            labels = {"id2label": dict(enumerate(["contradiction", "neutral", "ENTAILMENT"]))}
            return hf.BertForSequenceClassification(hf.BertConfig(**sizes, **labels))
        case "deberta":
            labels = {"id2label": dict(enumerate(["contradiction", "neutral", "entailment"]))}
            relative = {"relative_attention": True, "position_buckets": 64, "pos_att_type": "p2c|c2p"}
            config = hf.DebertaV2Config(**sizes, **labels, **relative, share_att_key=True, pooler_hidden_size=16)
            return hf.DebertaV2ForSequenceClassification(config)
        case "neox":
            return hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(**sizes, rotary_pct=0.5))
        case "mamba":
            return hf.MambaForCausalLM(hf.MambaConfig(**common, state_size=4))
        case "rwkv":
            return hf.RwkvForCausalLM(hf.RwkvConfig(**common, context_length=POSITIONS))
        case "openai-gpt":
            return hf.OpenAIGPTLMHeadModel(hf.OpenAIGPTConfig(**common, n_positions=POSITIONS))
        case "xlnet":
            return hf.XLNetLMHeadModel(hf.XLNetConfig(**common, d_head=4, d_inner=32))
        case "fnet":
            return hf.FNetForMaskedLM(hf.FNetConfig(**sizes))
        case "bart":
            shape = {"d_model": 16, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "init_std": 0.3}
            shape |= {"encoder_layers": layers, "decoder_layers": layers, "max_position_embeddings": POSITIONS}
            return hf.BartForConditionalGeneration(hf.BartConfig(vocab_size=vocabulary, **shape))
        case "t5gemma":
            half = sizes | {"num_key_value_heads": 2, "head_dim": 4, "bos_token_id": 2, "eos_token_id": 1}
            config = hf.T5GemmaConfig(encoder=half, decoder=half, vocab_size=vocabulary, initializer_range=0.3)
            return hf.T5GemmaForConditionalGeneration(config)


def save_model(family, folder, layers=2):
    tokenizer = _tokenizer(family)
    torch.manual_seed(0)
    model = _model(family, len(tokenizer), layers)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def write_csv(path, rows, header=("text", "label")):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


# The last word gives the label away.
MARKED = [(f"{' '.join(text.split()[:3])} {'great' if label == 'positive' else 'bad'}", label) for text, label in ROWS]
