"""Turns a conversation or a bare text into the tokens of a prompt."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from operator import add
from typing import TYPE_CHECKING, Any

from modelkiln._util.sandbox import TemplateError
from modelkiln.errors import InputError
from modelkiln.runtime.chat.chat_template import ChatTemplate
from modelkiln.runtime.chat.conv_template import ConvTemplate
from modelkiln.runtime.chat.image_processor import ImageProcessor, Tile
from modelkiln.runtime.chat.markers import Markers, Mask
from modelkiln.runtime.chat.messages import (
    ConversationError,
    Message,
    calling,
    exchange,
    probe,
    probe_tool,
)
from modelkiln.runtime.chat.picture import image_parts, pictures_of, with_placeholders

if TYPE_CHECKING:
    from tokenizers import Tokenizer

THINKING_SWITCH = "enable_thinking"
_CHARACTERS_A_TOKEN = 16
"""More than most texts have. One with more for each token of the context is tried in part."""


class OverlongError(ConversationError):
    """A text has so many more tokens than the context that they were not all counted."""


def load_tokenizer(content: str) -> "Tokenizer":
    from tokenizers import Tokenizer  # converting imports this module, and needs none

    try:
        tokenizer = Tokenizer.from_str(content)
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"tokenizer.json does not load: {error}. Fetch it again.") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def start_tokens(tokenizer: "Tokenizer") -> list[int]:
    """The tokens that a tokenizer's post-processor puts before any text."""
    encoding = tokenizer.encode("a")
    return list(encoding.ids[: [*encoding.special_tokens_mask, 0].index(0)])


class Prompter:
    """Follows the model's chat template if there is one, and else MLC's `conv_template`."""

    def __init__(
        self,
        conv_template: dict[str, Any],
        tokenizer: "Tokenizer",
        chat_template: ChatTemplate | None = None,
    ) -> None:
        self.template, self.tokenizer, self.chat_template = conv_template, tokenizer, chat_template
        self._format = chat_template or ConvTemplate(conv_template)
        self.tool_format = chat_template.tool_format if chat_template else None
        self.prefix: list[int] = list(conv_template.get("system_prefix_token_ids") or [])
        self.image_processor: ImageProcessor | None = None
        self.adapters: dict[str, Prompter] = {}
        """The prompter of each adapter, which may have a system message of its own."""

    def of_adapter(self, name: str | None) -> "Prompter":
        return self.adapters[name] if name else self

    @property
    def has_turns(self) -> bool:
        """Whether prompts have roles. If not, the messages' text is the whole prompt."""
        return bool(self.chat_template) or any(self.template["roles"].values())

    @property
    def variables(self) -> frozenset[str]:
        """The variables of the chat template that a request may set."""
        return self._format.variables

    @property
    def markers(self) -> Collection[int]:
        """The tokens that set turns and calls apart, and that no text becomes."""
        return self._markers.tokens.keys()

    def mentions(self, tag: str) -> bool:
        """Whether the prompt format has this tag, such as `<think>`, in any of its cases."""
        return self._format.mentions(tag)

    def encode(self, content: str, most: int | None = None) -> list[int]:
        """A text's tokens. One that has far more than `most` is refused without reading it all."""
        try:
            content.encode()
        except UnicodeEncodeError:
            raise ConversationError("The text is not Unicode. Send it as UTF-8.") from None
        length = (most or len(content)) * _CHARACTERS_A_TOKEN
        while most and length < len(content):
            if len(self.encode(content[:length])) > 2 * most:
                raise OverlongError(
                    f"The prompt has more than {2 * most} tokens, and this model's context has "
                    f"{most}. Shorten it."
                )
            length *= 2
        # Unlike `encode`, this lets a server's other threads run.
        return list(self.tokenizer.encode_batch_fast([content], add_special_tokens=False)[0].ids)

    def bare_prompt(self, content: str, most: int | None = None) -> list[int]:
        return (self.prefix or start_tokens(self.tokenizer)) + self.encode(content, most)

    def prompt(self, question: str) -> list[int]:
        return self.chat_prompt(exchange(None, [question]))

    def chat_prompt(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any] | None = None,
        most: int | None = None,
        tools: list[dict[str, Any]] | None = None,
    ) -> list[int]:
        """The tokens after which the model answers. `variables` and `tools` go to its template."""
        return self.prompt_with_tiles(messages, variables, most, tools)[0]

    def prompt_with_tiles(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any] | None = None,
        most: int | None = None,
        tools: list[dict[str, Any]] | None = None,
    ) -> tuple[list[int], list[Tile]]:
        """The tokens of `chat_prompt`, and the tiles of the messages' images among them."""
        if not messages:
            raise ConversationError("There are no messages. Give at least one.")
        variables = variables or {}
        self._require_read(variables)
        if tools:
            variables = {**variables, "tools": tools}
        try:
            if images := image_parts(messages):
                return self._with_images(messages, images, variables, most)
            tokens = self._tokens(self._format.adapted(messages), variables, most)
        except TemplateError as error:
            raise ConversationError(
                f"The model's chat template refuses these messages: {str(error).rstrip('.')}. "
                "Change them."
            ) from None
        except RecursionError:
            raise ConversationError("The messages are nested too deeply. Flatten them.") from None
        return tokens if self.chat_template else self.prefix + tokens, []

    def _with_images(
        self,
        messages: Sequence[Message],
        images: list[dict[str, Any]],
        variables: Mapping[str, Any],
        most: int | None,
    ) -> tuple[list[int], list[Tile]]:
        if not (processor := self.image_processor):
            raise ConversationError("This model takes no images. Leave them out.")
        adapted = self._format.adapted(list(map(with_placeholders, messages)))
        self.encode(self._format.prompt(adapted, variables), most)
        mask = Mask([token.content for token in self._markers.tokens.values()])
        masked = mask.apply(adapted), {name: mask.apply(value) for name, value in variables.items()}
        first, *rest = self._format.prompt(*masked).split(processor.placeholder)
        if len(rest) != len(images):
            raise ConversationError(
                "The model's chat template has no place for an image there. Put each in a user's "
                "message."
            )
        pictures = pictures_of(images)
        text = first + "".join(map(add, map(processor.text, pictures), rest))
        present = [n for n, token in self._markers.tokens.items() if token.content in text]
        texts, meant = self._markers.split(text, present)
        tokens = self._markers.encode(map(mask.remove, texts), meant)
        return tokens, processor.tiles(tokens, self.encode(processor.token)[-1], pictures)

    def _require_read(self, variables: Mapping[str, Any]) -> None:
        for name, value in variables.items():
            asks_nothing = name == THINKING_SWITCH and value is self._format.thinks
            if name not in self.variables and not asks_nothing:
                raise ConversationError(
                    f"The prompt format of this model has no variable {name[:100]!r} that a "
                    "request can set. Leave it out."
                )

    def _tokens(
        self, messages: list[Message], variables: Mapping[str, Any], most: int | None
    ) -> list[int]:
        text = self._format.prompt(messages, variables)
        tokens = self.encode(text, most)
        if not self.has_turns:
            return tokens
        markers = self._markers.tokens
        found = {number: count for number, count in Counter(tokens).items() if number in markers}
        if not found:
            return tokens
        mask = Mask([markers[number].content for number in found])
        masked = (
            mask.apply(messages),
            {name: mask.apply(value) for name, value in variables.items()},
        )
        if masked != (messages, variables):
            text = self._format.prompt(*masked)
        texts, meant = self._markers.split(text, found)
        if Counter(found) <= Counter(meant):
            return tokens
        return self._markers.encode(map(mask.remove, texts), meant)

    @cached_property
    def _markers(self) -> Markers:
        return Markers(self.tokenizer, self._prompts_of_each_role())

    def _prompts_of_each_role(self) -> Iterator[str]:
        for role in ("system", "developer", "assistant", "tool", "user"):
            with suppress(ConversationError, TemplateError):
                yield self._format.prompt(self._format.adapted(probe(role)), {})
        if own := self.image_processor:
            yield own.placeholder + own.before + own.token + own.after
        if self.tool_format:
            yield self.tool_format.texts
            question, _, result = probe("tool")
            with suppress(TemplateError):
                messages = self._format.adapted([question, calling([("f", {})]), result])
                yield self._format.prompt(messages, {"tools": [probe_tool("f")]})
