"""Conversations as tokens under the model's chat template, with labels on the answers alone."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from jinja2 import TemplateError
from torch import Tensor

from qat.errors import ConfigError
from qat.tasks.language import NO_TARGET

COLUMN = "messages"

_ROLES = ("system", "developer", "user", "assistant", "tool")
_BEGIN, _END = "\U0010fffc", "\U0010fffd"  # private characters, which mark an answer on its way through a template


class Conversation(NamedTuple):
    tokens: list[int]
    labels: list[int]


def read_messages(value: Any, where: str) -> list[dict[str, Any]]:
    """From a list of messages or, as a cell of a CSV file holds one, from its JSON."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise ConfigError(f"{where}: the messages are no valid JSON ({error.msg}): {value!r:.60}") from None
    messages = []
    for message in value if isinstance(value, list) else [None]:
        if not isinstance(message, Mapping) or str(message.get("role")).strip().lower() not in _ROLES:
            raise ConfigError(
                f'{where}: a conversation is a list of {{"role": ..., "content": ...}}, with the roles '
                f"{', '.join(_ROLES)}. This one has {value if message is None else message!r:.80}"
            )
        content = message.get("content")
        if isinstance(content, list) and all(isinstance(part, Mapping) and part.get("text") for part in content):
            content = "".join(part["text"] for part in content)
        if not (isinstance(content, str) or message.get("tool_calls")):
            raise ConfigError(f"{where}: the content of a message is text, not {content!r:.60}")
        # Parquet gives each message the keys of all.
        given = {key: item for key, item in message.items() if item is not None}
        messages.append({**given, "role": message["role"].strip().lower(), "content": content or ""})
    return messages


def encode(tokenizer: Any, messages: list[dict[str, Any]], where: str, tools: Any = None) -> Conversation:
    if not tokenizer.chat_template:
        raise ConfigError(
            f"{where} is a conversation, but the tokenizer of {tokenizer.name_or_path} has no chat template. "
            "Choose an instruction-tuned model, or give its tokenizer as data.tokenizer."
        )
    try:
        if re.search(r"\{%-?\s*generation\s*-?%\}", tokenizer.get_chat_template(tools=tools)):
            found = tokenizer.apply_chat_template(messages, tools, return_dict=True, return_assistant_tokens_mask=True)
            tokens, is_answer = found["input_ids"], found["assistant_masks"]
        else:
            tokens, is_answer = _by_markers(tokenizer, messages, where, tools)
    except TemplateError as error:
        raise ConfigError(f"{where}: the chat template refuses this conversation: {error}") from None
    return Conversation(tokens, [token if kept else NO_TARGET for token, kept in zip(tokens, is_answer, strict=True)])


def _by_markers(tokenizer: Any, messages: list[dict[str, Any]], where: str, tools: Any) -> tuple[list[int], list[bool]]:
    """For a template that does not say where answers are. Each takes in the token that ends its turn."""

    def marked(message: dict[str, Any]) -> dict[str, Any]:
        text = message["content"]  # templates may strip it, so the markers go inside its white space
        is_answer = message["role"] == "assistant" and text.strip()
        return {**message, "content": text.replace(is_answer, _BEGIN + is_answer + _END, 1)} if is_answer else message

    text, shown = (
        tokenizer.apply_chat_template(each, tools, tokenize=False) for each in (messages, list(map(marked, messages)))
    )
    parts = re.split(f"{_BEGIN}(.*?){_END}", shown, flags=re.DOTALL)
    if "".join(parts) != text or any(message.get("tool_calls") for message in messages):
        raise ConfigError(
            f"{where}: the chat template rewrites an answer, as for reasoning or a call of a tool, so its tokens "
            "cannot be found. Give data.tokenizer a template that puts answers in {% generation %} blocks."
        )
    found = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    tokens, offsets = found["input_ids"], found["offset_mapping"]
    special = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
    is_answer, end = [False] * len(tokens), 0
    for number, part in enumerate(parts):
        start, end = end, end + len(part)
        for place, (first, last) in enumerate(offsets) if number % 2 else ():
            if first >= end and (text[end:first].strip() or tokens[place] in special):
                is_answer[place] = not text[end:first].strip()
                break
            is_answer[place] |= last > start and (first < end or not text[first:last].strip())
    return tokens, is_answer


def as_rows(conversations: list[Conversation], length: int) -> Tensor:
    """[conversation, tokens or labels, position], cut or padded to `length`."""
    rows = torch.tensor([0, NO_TARGET]).view(1, 2, 1).repeat(len(conversations), 1, length)
    for row, conversation in zip(rows, conversations, strict=True):
        row[:, : len(conversation.tokens)] = torch.tensor(conversation)[:, :length]
    return rows


def collate(rows: list[Tensor]) -> dict[str, Tensor]:
    """No token attends to those after it, so padding needs no mask, and all after the last answer can go."""
    batch = torch.stack(rows)
    length = int((batch[:, 1] != NO_TARGET).any(0).nonzero().max()) + 1
    return {"input_ids": batch[:, 0, :length].contiguous(), "labels": batch[:, 1, :length].contiguous()}
