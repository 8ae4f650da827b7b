"""What the requests of OpenAI's chat and text completions have in common."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, ClassVar, Literal, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PrivateAttr,
    ValidationError,
    model_validator,
)
from typing_extensions import Self

from modelkiln._util.text import decode, some
from modelkiln.manifest.chat import NoneIfEmpty, ResponseFormat
from modelkiln.manifest.sampling import Sampling
from modelkiln.runtime.chat.arguments.schema import Schema, SchemaError
from modelkiln.runtime.chat.dialogue import Dialogue
from modelkiln.runtime.chat.messages import ConversationError
from modelkiln.runtime.chat.prompter import OverlongError
from modelkiln.runtime.chat.token_bytes import TokenBytes
from modelkiln.runtime.engine.grammar import Grammar
from modelkiln.runtime.engine.grammar_compiler import GrammarCompiler
from modelkiln.runtime.engine.request import PromptLengthError, require_room
from modelkiln.runtime.engine.sampling import Sampler
from modelkiln.runtime.serve.errors import ApiError
from modelkiln.runtime.serve.replies import Choice, Reply, reply_head
from modelkiln.runtime.serve.response_format import answer_schema
from modelkiln.runtime.serve.unsupported import refuse_unsupported

MOST_CHOICES = 64
MOST_LOGPROBS = 20
_Body = TypeVar("_Body", bound=BaseModel)


def unknown_model(name: object, known: list[str]) -> ApiError:
    message = f"There is no model {str(name)[:200]!r}. This server has only {some(known, 20)}."
    return ApiError(404, message, "model_not_found", "model")


@dataclass(frozen=True)
class ServedModel:
    """What turns a request into tokens, and tokens into a reply."""

    name: str
    version: str
    dialogue: Dialogue
    max_model_len: int
    vocab_size: int

    def adapter_named(self, model: object) -> str | None:
        """The adapter that a request's `model` chooses. Without adapters, any name will do."""
        if not (adapters := self.dialogue.adapters) or model in (None, "", self.name):
            return None
        if isinstance(model, str) and model in adapters:
            return model
        raise unknown_model(model, [self.name, *adapters])

    @cached_property
    def token_bytes(self) -> TokenBytes:
        return TokenBytes(self.dialogue.tokenizer)

    @cached_property
    def grammars(self) -> GrammarCompiler:
        return GrammarCompiler(self.dialogue, self.vocab_size)


def parse_body(kind: type[_Body], body: bytes) -> _Body:
    try:
        return kind.model_validate_json(decode(body))
    except UnicodeError:
        raise ApiError(400, "The body is not text. Send JSON in UTF-8.") from None
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        param = ".".join(map(str, first["loc"])) or None
        message = f"{param or 'The body'}: {first['msg']}. Correct it, and send it again."
        raise ApiError(400, message, "invalid_value", param) from None


def overflow(max_model_len: int, error: Exception, param: str) -> ApiError:
    # Clients such as LiteLLM know an overflow by OpenAI's wording.
    message = f"This model's maximum context length is {max_model_len} tokens. {error}"
    return ApiError(400, message, "context_length_exceeded", param)


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _as_pairs(value: object) -> object:
    return list(value.items()) if isinstance(value, dict) else value


def _one_unless_given(value: object) -> object:
    return 1 if value is None else value


class StreamOptions(BaseModel):
    include_usage: bool | None = False
    continuous_usage_stats: Literal[False] | None = None


class Completion(Sampling):
    """What both kinds of request have: every sampling parameter, and OpenAI's own."""

    model_config = ConfigDict(extra="allow")
    prompt_key: ClassVar[str]
    id_prefix: ClassVar[str]

    n: Annotated[int, Field(ge=1, le=MOST_CHOICES), BeforeValidator(_one_unless_given)] = 1
    temperature: float | None = Field(None, ge=0, le=2)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    min_tokens: int | None = Field(None, ge=0)
    repeat_penalty: float | None = Field(None, ge=0.01, le=100)
    logit_bias: Annotated[
        list[tuple[NonNegativeInt, Annotated[float, Field(ge=-100, le=100)]]] | None,
        Field(max_length=1024),
        BeforeValidator(_as_pairs),
    ] = None
    seed: int | None = None
    stop: Annotated[
        list[Annotated[str, Field(max_length=256)]] | None,
        Field(max_length=16),
        BeforeValidator(_as_list),
    ] = None
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    response_format: Annotated[ResponseFormat | None, NoneIfEmpty] = None
    _warnings: list[str] = PrivateAttr([])
    _adapter: str | None = PrivateAttr(None)

    @classmethod
    def parse(cls, body: bytes) -> Self:
        asked = parse_body(cls, body)
        refuse_unsupported(asked.model_extra or {})
        return asked

    @model_validator(mode="after")
    def _in_transformers_names(self) -> Self:
        """Take other servers' names for parameters as transformers' own."""
        self.max_new_tokens = self.max_completion_tokens or self.max_tokens or self.max_new_tokens
        self.repetition_penalty = self.repetition_penalty or self.repeat_penalty
        if self.min_new_tokens is None:
            self.min_new_tokens = self.min_tokens
        return self

    def _named_tokens(self) -> dict[str, list[int]]:
        """The token ids that the request gives, by parameter."""
        return {
            "suppress_tokens": self.suppress_tokens or [],
            "begin_suppress_tokens": self.begin_suppress_tokens or [],
            "bad_words_ids": [max(run) for run in self.bad_words_ids or ()],
            "sequence_bias": [max(run) for run, _ in self.sequence_bias or ()],
            "logit_bias": [token for token, _ in self.logit_bias or ()],
        }

    def _require_tokens(self, vocab_size: int) -> None:
        for key, tokens in self._named_tokens().items():
            if max(tokens, default=0) >= vocab_size:
                message = f"{key}: this model's tokens are 0 to {vocab_size - 1}. Name only those."
                raise ApiError(400, message, "invalid_value", key)

    def prepare(self, model: ServedModel) -> Reply:
        """The reply, yet to be made, with its requests for the engine. This may take seconds."""
        self._adapter = model.adapter_named((self.model_extra or {}).get("model"))
        self._require_tokens(model.vocab_size)
        try:
            choices = self._choices(model)
        except (OverlongError, PromptLengthError) as error:
            raise overflow(model.max_model_len, error, self.prompt_key) from None
        except ConversationError as error:
            raise ApiError(400, str(error), "invalid_value", self.prompt_key) from None
        except SchemaError as error:
            raise ApiError(400, str(error), "invalid_json_schema") from None
        for choice in choices:
            choice.request.adapter = self._adapter
        head = reply_head(self._kind(), self.id_prefix, self._adapter or model.name, model.version)
        if self._warnings:
            head["warnings"] = self._warnings
        usage = bool(self.stream_options and self.stream_options.include_usage)
        return Reply(head, choices, self.n, bool(self.stream), usage)

    def _answer_schema(self) -> Schema | None:
        return answer_schema(self.response_format)

    def _samplers(
        self,
        model: ServedModel,
        prompt: list[int],
        new_grammar: Callable[[], Grammar] | None,
        suppressed: Sequence[int] = (),
    ) -> list[Sampler]:
        """A sampler for each of a prompt's `n` answers. The first is that of a single answer."""
        if not prompt:
            raise ConversationError("The prompt is empty. Give it some text.")
        require_room(prompt, model.max_model_len)
        params = self.over(model.dialogue.sampling)
        biases = [([token], bias) for token, bias in self.logit_bias or ()]
        params.sequence_bias = [*(params.sequence_bias or ()), *biases]
        seeds = [None if self.seed is None else self.seed + (n << 48) for n in range(self.n)]
        params.suppress_tokens = [*(params.suppress_tokens or ()), *suppressed]
        return [
            Sampler(params, prompt, model.dialogue.stop_ids, seed, new_grammar and new_grammar())
            for seed in seeds
        ]

    def _max_tokens(self, model: ServedModel) -> int | None:
        return self.max_new_tokens or model.dialogue.sampling.max_new_tokens

    @abstractmethod
    def _kind(self) -> str:
        """The reply's `object`."""

    @abstractmethod
    def _choices(self, model: ServedModel) -> list[Choice]: ...
