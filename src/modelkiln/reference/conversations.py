"""Conversations as a model's own chat template writes them, to calibrate on or to measure with.

Those that ship are model-written for this project, and have tool calls and answers in JSON.
"""

import json
from collections.abc import Iterator
from pathlib import Path

from modelkiln._util import text
from modelkiln._util.sandbox import TemplateError, TooSlowError
from modelkiln.runtime.chat.chat_template import ChatTemplate
from modelkiln.source.prompts.derive import DATE
from modelkiln.source.prompts.tools import with_tools
from modelkiln.source.vocabulary import Vocabulary

_SHIPPED = Path(__file__).with_name("data") / "conversations.jsonl"


def _written(vocabulary: Vocabulary, file: Path) -> Iterator[str]:
    settings = vocabulary.settings
    own = ChatTemplate(settings.chat_template, settings.template_tokens)
    own = with_tools(own, vocabulary)[0]
    for chat in map(json.loads, text.read_text(file, "conversations").splitlines()):
        if own.tool_format or "tools" not in chat:
            variables = {"tools": chat.get("tools"), "add_generation_prompt": False}
            try:
                yield own.prompt(own.adapted(chat["messages"]), variables, DATE)
            except TooSlowError:
                return
            except TemplateError:
                continue


def tokens(vocabulary: Vocabulary, file: Path = _SHIPPED) -> list[int]:
    """The conversations that the model's template takes, end to end."""
    written = _written(vocabulary, file) if vocabulary.settings.chat_template else ()
    each = (vocabulary.loaded.encode(chat, add_special_tokens=False).ids for chat in written)
    return [token for ids in each for token in ids]
