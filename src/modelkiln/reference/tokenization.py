"""Holds a delivered folder's tokenizer and prompts to transformers' reading of the source."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import transformers

from modelkiln._util import text
from modelkiln.reference.agreement import disagreement
from modelkiln.reference.pretrained import Pretrained
from modelkiln.runtime.chat.chat_template import ChatTemplate
from modelkiln.runtime.chat.dialogue import Dialogue
from modelkiln.runtime.chat.messages import CALL_ID, ConversationError, Message, exchange
from modelkiln.runtime.chat.tool_messages import with_calls_in_content
from modelkiln.source.base import PROCESSOR_TEMPLATE
from modelkiln.source.prompts.derive import shared_length
from modelkiln.source.prompts.proof import CONVERSATIONS

_CALL = {"id": CALL_ID, "type": "function", "function": {"name": "add", "arguments": {"é": "<1>"}}}
_CONVERSATIONS: list[list[Message]] = [
    *(exchange(system, texts) for system, texts in CONVERSATIONS),
    exchange(None, [" Hi ", "Hello.\n"]) + exchange("In French.", ["Go on."]),
    [
        {"role": "user", "content": "Add them."},
        {"role": "assistant", "content": "", "tool_calls": [_CALL]},
        {"role": "tool", "content": "2", "tool_call_id": CALL_ID},
    ],
]


def _readings(saved: Pretrained) -> Iterator[Any]:
    """The source's tokenizer as transformers loads it: by its class, and from its file alone.

    transformers 5 replaces how a byte-level tokenizer.json splits words with its class's way. The
    file is what the model was trained with, so it counts too.
    """
    own = None
    with suppress(Exception):  # such as a class that only the model's own code has
        own = transformers.AutoTokenizer.from_pretrained(saved.model, trust_remote_code=False)
    if own is not None:
        yield own
    if (saved.model / "tokenizer.json").exists():
        plain = transformers.PreTrainedTokenizerFast.from_pretrained(saved.model)
        # The R1 distills of Llama 3 name Llama 2's class, which cannot read their file at all.
        by_bytes = type(plain.backend_tokenizer.decoder).__name__ == "ByteLevel"
        if by_bytes or type(own).__name__ != "LlamaTokenizer":
            yield plain


def _difference(tokenizer: Any, ours: list[int], theirs: list[int]) -> str:
    start = shared_length(ours, theirs)
    shown = [tokenizer.convert_ids_to_tokens(ids[start : start + 4]) for ids in (ours, theirs)]
    return f"gives {shown[0]} where transformers has {shown[1]}"


def matching_tokenizer(saved: Pretrained, dialogue: Dialogue, content: str) -> Any:
    """transformers' tokenizer that gives the folder's ids, on a text and around special tokens."""
    stops = map(dialogue.tokenizer.id_to_token, dialogue.stop_ids + dialogue.prefix)
    sample = content + "".join(f"{token}A {token} b\n{token}\n" for token in stops)
    ours, cause = dialogue.encode(sample), "cannot be loaded by transformers"
    for number, tokenizer in enumerate(_readings(saved)):
        theirs = tokenizer(sample, add_special_tokens=False).input_ids
        if theirs == ours:
            return tokenizer
        cause = cause if number else _difference(tokenizer, ours, theirs)
    raise disagreement(f"its tokenizer {cause}")


def start_tokens(tokenizer: Any) -> list[int]:
    """The tokens that transformers puts before a bare text."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    return list(encoded.input_ids[: [*encoded.special_tokens_mask, 0].index(0)])


def require_prompts(
    saved: Pretrained, tokenizer: Any, dialogue: Dialogue, planned: ChatTemplate
) -> None:
    """Check that the folder's prompts have transformers' tokens, and that it refuses alike."""
    if not tokenizer.chat_template:  # only transformers' processors read this file
        tokenizer.chat_template = text.read_json(saved.model / PROCESSOR_TEMPLATE)["chat_template"]

    def own_tokens(messages: list[Message]) -> list[int] | None:
        given = planned.with_system_message(planned.adapted(messages))
        if (form := planned.tool_format) and form.calls_in_content:
            given = [with_calls_in_content(message, form) for message in given]
        with suppress(Exception):  # a template can raise anything
            return list(
                tokenizer.apply_chat_template(
                    given, add_generation_prompt=True, return_dict=False, **planned.switches
                )
            )
        return None

    for messages in _CONVERSATIONS:
        theirs, ours = own_tokens(messages), None
        with suppress(ConversationError):
            ours = dialogue.chat_prompt(messages)
        if ours != theirs and ours != own_tokens(messages):  # the clock may have moved on
            raise disagreement(f"its prompt {_difference(tokenizer, ours or [], theirs or [])}")
