"""The real llama.cpp, and small tokenizers of the kinds that it knows."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-debug"), reason="llama.cpp is not on the PATH")

TEXT = "It's 2024:  the naïve cats weren't there,\n\nand 12345 of the other cats sat (on the mat)... 猫 THE END"
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
_SPECIAL = ["<unk>", "<s>", "</s>", "<|turn|>", "<|end|>"]
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def tokenizer(kind):
    """Trained on TEXT without any cuts, so that merges cross the places where a wrong pre-tokenizer would not cut."""
    if kind in ("llama2", "gemma"):
        inner = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
        prefix = [normalizers.Prepend("▁")] if kind == "llama2" else []
        inner.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
        raw = [f"<0x{byte:02X}>" for byte in range(256)]
        trainer = trainers.BpeTrainer(vocab_size=330, special_tokens=_SPECIAL + raw, show_progress=False)
        inner.train_from_iterator([TEXT.replace("猫", "")], trainer)
        definition = json.loads(inner.to_str())
        definition["added_tokens"] = definition["added_tokens"][: len(_SPECIAL)]
        inner = Tokenizer.from_str(json.dumps(definition))
    else:
        inner = Tokenizer(models.BPE(ignore_merges=kind == "llama3"))
        inner.pre_tokenizer = plain = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        inner.decoder, words = decoders.ByteLevel(), pre_tokenizers.ByteLevel(add_prefix_space=False)
        options = {"special_tokens": _SPECIAL, "initial_alphabet": plain.alphabet(), "show_progress": False}
        inner.train_from_iterator([TEXT, *TEXT.split()], trainers.BpeTrainer(vocab_size=330, **options))
        steps = {
            "gpt2": [words],
            "smollm": [pre_tokenizers.Digits(individual_digits=True), words],
            "llama3": [pre_tokenizers.Split(Regex(_WORDS % r"\p{N}{1,3}"), "isolated"), plain],
            "qwen2": [pre_tokenizers.Split(Regex(_WORDS % r"\p{N}"), "isolated"), plain],
            "unknown": [pre_tokenizers.Punctuation(), words],
        }
        inner.pre_tokenizer = pre_tokenizers.Sequence(steps[kind])
    if kind in ("llama2", "llama3", "gemma"):
        inner.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=TEMPLATE, **special)


def run(program, *arguments):
    """Results come from the files that it writes. A thread prints for llama.cpp, which may exit before that has."""
    done = subprocess.run([program, *map(str, arguments)], capture_output=True, stdin=subprocess.DEVNULL, timeout=120)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]


def predict(path, text):
    """The tokens that llama.cpp makes of a text, and its logits after the last."""
    folder = path.parent / "logits"
    run("llama-debug", "-m", path, "-p", text, "-t", 1, "-c", 256, "--save-logits", "--logits-output-dir", folder)
    stem = folder / f"llamacpp-{path.stem}"
    tokens, logits = np.fromfile(f"{stem}-tokens.bin", np.int32), np.fromfile(f"{stem}.bin", np.float32)
    return tokens.tolist(), torch.from_numpy(logits)


def chat(path, question, limit):
    """The tokens of one turn, up to the one that stopped the answer, or `limit` tokens into that."""
    session = path.with_suffix(".session")
    options = "--jinja", "--single-turn", "--temp", 0, "-n", limit, "-t", 1
    run("llama-completion", "-m", path, "-p", question, *options, "--prompt-cache", session, "--prompt-cache-all")
    _magic, _version, count = np.fromfile(session, np.int32, 3)
    return np.fromfile(session, np.int32, count, offset=12).tolist()
