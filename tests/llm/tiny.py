"""Random two-layer models, a word-level tokenizer and a text with a pattern to learn."""

import random

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import qat

WORDS = ["<unk>", "<s>", "</s>", "é", *(f"w{number}" for number in range(60))]


def build(kind="llama", **options):
    common = {"vocab_size": len(WORDS), "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.1}
    if kind == "gpt2":
        sizes = {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 32}
    else:
        sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 32}
        sizes |= {"ffn_dim": 64, "word_embed_proj_dim": 32} if kind == "opt" else {"intermediate_size": 64}
        sizes |= {"num_key_value_heads": 1} if kind in ("llama", "qwen2") else {}
    config = transformers.AutoConfig.for_model(kind, **{**common, **sizes, **options})
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(std=0.1)
    return model


def tokens(seed=0):
    return torch.randint(len(WORDS), (3, 16), generator=torch.Generator().manual_seed(seed))


def calibrated(model, config, *overrides):
    inputs = {"input_ids": tokens(), "use_cache": False}
    qat.prepare(model, qat.get_config(config, overrides=overrides), inputs)
    return qat.calibrate(model, [inputs]).eval()


def logits(model, seed=1):
    with torch.no_grad():
        return model(input_ids=tokens(seed), use_cache=False).logits


def save_tokenizer(folder, starts=False):
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if starts:
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
    return str(folder)


def save_model(folder, kind="llama"):
    build(kind).save_pretrained(folder)
    return save_tokenizer(folder)


def counting_text(lines, seed=0):
    """Lines of ten words that count upwards from a random one."""
    starts = random.Random(seed).choices(range(50), k=lines)
    return "".join(" ".join(f"w{start + step}" for step in range(10)) + "\n" for start in starts)
