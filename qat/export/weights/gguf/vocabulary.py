"""A tokenizer in GGUF's terms. llama.cpp has its own code for each kind, so the kind is read off its definition."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

import gguf

from qat.errors import QatError

_SPACE = "▁"  # as SentencePiece writes it
_CONTRACTIONS, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?", r"+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# llama.cpp's name for each way to cut a text into words before bytes are merged.
_PRE_TOKENIZERS = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
    (_CONTRACTIONS + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]" + _SPACES, "bytes"): "llama-bpe",
    (_CONTRACTIONS + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]" + _SPACES, "bytes"): "qwen2",
    (_CONTRACTIONS + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]" + _SPACES, "bytes"): "qwen35",
}


def add_vocabulary(writer: gguf.GGUFWriter, tokenizer: Any, size: int, stops: list[int]) -> None:
    """
    Args:
        size: The rows of the embedding, which may be more than there are tokens.
        stops: The tokens at which the model's own settings end an answer.
    """
    backend = getattr(tokenizer, "backend_tokenizer", None)
    definition = {} if backend is None else json.loads(backend.to_str())
    model = definition.get("model", {})
    if model.get("type") != "BPE":
        raise _refusal(tokenizer, f"is of the kind {model.get('type', 'without a tokenizer.json')}, not BPE")
    added = {token["id"]: token for token in definition["added_tokens"]}
    texts = {number: text for text, number in model["vocab"].items()} | {n: t["content"] for n, t in added.items()}
    if beyond := [texts[number] for number in texts if number >= size]:
        raise _refusal(tokenizer, f"has tokens such as {beyond[0]!r} beyond the {size} rows of the embedding")
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    steps = [*_steps(definition["normalizer"]), *_steps(definition["pre_tokenizer"])]

    def kind_of(number: int) -> gguf.TokenType:
        if number not in texts:
            return gguf.TokenType.UNUSED
        if model["byte_fallback"] and re.fullmatch("<0x[0-9A-F]{2}>", texts[number]):
            return gguf.TokenType.BYTE
        if number in added:
            return gguf.TokenType.CONTROL if added[number]["special"] else gguf.TokenType.USER_DEFINED
        return gguf.TokenType.NORMAL

    tokens = [texts.get(number, f"[PAD{number}]") for number in range(size)]
    if model["byte_fallback"]:
        _add_sentencepiece(writer, tokenizer, tokens, merges, steps)
        # llama.cpp looks for added tokens in the text as it is written.
        tokens = [text.replace(_SPACE, " ") if number in added else text for number, text in enumerate(tokens)]
    else:
        cuts = tuple(_cut(step) for step in steps if step["type"] != "NFC")
        if cuts not in _PRE_TOKENIZERS:
            raise _refusal(tokenizer, f"cuts text into words by {list(cuts)}, for which no name is known")
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_PRE_TOKENIZERS[cuts])
        writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_token_list(tokens)
    writer.add_token_types([kind_of(number) for number in range(size)])
    _add_special_tokens(writer, tokenizer, stops)


def _add_sentencepiece(
    writer: gguf.GGUFWriter, tokenizer: Any, tokens: list[str], merges: list[list[str]], steps: list[dict[str, Any]]
) -> None:
    """llama.cpp joins the pair whose result has the highest score, so the order of the merges gives the scores."""
    prefixes = False
    for step in steps:
        splits_spaces = step["type"] == "Split" and step["pattern"] == {"String": " "}  # none is left by then
        if step.get("split") or not (step["type"] in ("Prepend", "Replace", "Metaspace") or splits_spaces):
            raise _refusal(tokenizer, f"has the step {step}, which SentencePiece lacks")
        prefixes |= step["type"] == "Prepend" or step.get("prepend_scheme", "never") != "never"
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
    writer.add_add_space_prefix(prefixes)


def _add_special_tokens(writer: gguf.GGUFWriter, tokenizer: Any, stops: list[int]) -> None:
    for role in ("bos", "eos", "unk", "pad"):
        if (number := getattr(tokenizer, f"{role}_token_id")) is not None:
            getattr(writer, f"add_{role}_token_id")(number)
    others = [number for number in stops if number != tokenizer.eos_token_id]
    for add, number in zip((writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False):
        add(number)
    empty = tokenizer("")["input_ids"]
    starts = empty[:1] == [tokenizer.bos_token_id]
    writer.add_add_bos_token(starts)
    writer.add_add_eos_token(empty[starts:] == [tokenizer.eos_token_id])
    if isinstance(template := tokenizer.chat_template, dict):
        writer.add_chat_template([{"name": name, "template": text} for name, text in template.items()])
    elif template:
        writer.add_chat_template(template)


def _steps(part: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if part is not None and part["type"] == "Sequence":
        for inner in part.get("normalizers") or part.get("pretokenizers") or ():
            yield from _steps(inner)
    elif part is not None:
        yield part


def _cut(step: dict[str, Any]) -> str:
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return "words" if step["use_regex"] else "bytes"
    if step["type"] == "Digits" and step["individual_digits"]:
        return "digits"
    is_regex = step["type"] == "Split" and step["behavior"] == "Isolated" and "Regex" in step["pattern"]
    return step["pattern"]["Regex"] if is_regex else json.dumps(step)


def _refusal(tokenizer: Any, reason: str) -> QatError:
    return QatError(f"llama.cpp would not read text as this {type(tokenizer).__name__} does: it {reason}.")
